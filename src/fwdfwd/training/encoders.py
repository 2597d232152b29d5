"""Builds and fits the encoder of a table, a sparse matrix, texts or a corpus."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

from fwdfwd.data.cache import Arrays, get_or_compute
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.data.preprocessing.table_encoder import TableEncoder
from fwdfwd.data.preprocessing.tokenizers import TOKENIZERS
from fwdfwd.data.preprocessing.wide import SparseColumns
from fwdfwd.data.rows import Frame
from fwdfwd.data.schema import Schema
from fwdfwd.data.settings import DataSettings
from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.methods.shared.causal_layers import CausalSettings

CACHE_REVISION = 1  # Increment it when the same settings and texts give another encoder.


def build_empty_encoder(
    settings: DataSettings, shape: tuple[int, ...], schema: Schema
) -> Encoder | None:
    """Return an encoder of `shape` to load a stored state into, or None if none is needed."""
    if isinstance(settings, CausalSettings) and settings.tokenizer:
        return TOKENIZERS[settings.tokenizer](*shape)
    if schema.columns:
        return TableEncoder(schema.columns, shape)
    if settings.vectors in (None, "columns"):
        return SparseColumns(*shape) if settings.vectors else None
    from fwdfwd.data.preprocessing.text import ngrams, word_vectors  # Numba is slow to import.

    state = torch.empty(shape[0], dtype=torch.int64), torch.empty(shape)
    if settings.is_sparse:
        return ngrams.Ngrams(*state, settings.ngrams, int(settings.subwords))
    return word_vectors.WordVectors(*state, stemmed=not settings.has_vector_file)


def fit_encoder(
    settings: DataSettings, train: Split, unlabelled: Split | None
) -> tuple[Encoder | None, Rows | None]:
    """Fit any encoder that `train` needs. Also return its encoded rows, if fitting made them."""
    if isinstance(settings, CausalSettings) and settings.tokenizer:
        return TOKENIZERS[settings.tokenizer].fit(train.x, settings.vocabulary), None
    if isinstance(train.x, Frame):
        return TableEncoder.fit(train), None
    if settings.vectors in (None, "columns"):
        return SparseColumns.fit(train) if settings.vectors else None, None
    from fwdfwd.data.preprocessing.text import ngrams, word_vectors

    max_terms = settings.vocabulary
    if settings.is_sparse:
        subwords = int(settings.subwords)
        return ngrams.Ngrams.fit(train, settings.ngrams, subwords, settings.weighting, max_terms)
    texts = np.concatenate([split.x for split in (train, unlabelled) if split])
    if settings.has_vector_file:
        return word_vectors.WordVectors.from_file(str(settings.vectors), texts, max_terms), None
    options = settings.dimensions, settings.window, settings.word2vec_epochs
    return word_vectors.WordVectors.from_texts(texts, max_terms, *options), None


def fit_cached_encoder(
    settings: DataSettings, train: Split, unlabelled: Split | None
) -> tuple[Encoder | None, Rows | None]:
    """Like `fit_encoder`, but a text encoder is read from the disk cache if it is there."""
    if train.kind != "text":
        return fit_encoder(settings, train, unlabelled)
    encoded_rows = None

    def fit_state() -> Arrays:
        nonlocal encoded_rows
        encoder, encoded_rows = fit_encoder(settings, train, unlabelled)
        assert encoder
        return {name: tensor.numpy() for name, tensor in encoder.state_dict().items()}

    state = get_or_compute(
        "text features", _compute_cache_key(settings, train, unlabelled), fit_state
    )
    encoder = build_empty_encoder(settings, state["table"].shape, Schema())
    assert encoder
    encoder.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    return encoder, encoded_rows


def _compute_cache_key(settings: DataSettings, train: Split, unlabelled: Split | None) -> str:
    """Return a digest of all that an encoder depends on, which excludes the run's seed."""
    values = settings.model_dump(include=settings.get_encoder_keys())
    if settings.has_vector_file:
        with Path(str(settings.vectors)).open("rb") as file:
            values["vectors"] = hashlib.file_digest(file, "sha256").hexdigest()
    fingerprints = [split.fingerprint for split in (train, unlabelled) if split]
    description = json.dumps([CACHE_REVISION, values, fingerprints], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()
