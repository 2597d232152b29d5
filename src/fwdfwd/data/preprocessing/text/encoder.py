"""The base class of the text encoders, and functions on hashed terms."""

import hashlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.data.progress import ProgressLogger
from fwdfwd.errors import DataError

Terms = tuple[Array, Array]
"""The concatenated uint64 hashes of some texts' terms, and the number of terms in each text."""

CHUNK_CHARACTERS = 1 << 20


class TermEncoder(Encoder):
    """Maps an array of texts to rows of numbers.

    Attributes:
        vocabulary: The hashes of the known terms, of shape (terms,), sorted as uint64.
        table: A weight or a vector for each term, of shape (terms,) or (terms, dimensions).
    """

    vocabulary: Tensor
    table: Tensor

    def __init__(self, vocabulary: Tensor, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("vocabulary", vocabulary)
        self.register_buffer("table", table)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.table.shape)

    def check_split(self, split: Split, name: str) -> None:
        split.require_form("text", name)

    def find_indices(self, hashes: Array) -> Array:
        """Return the index of each of `hashes` in the vocabulary, or −1 for an unknown one."""
        from fwdfwd.kernels.terms import find_term_indices

        indices = np.empty(len(hashes), np.int32)
        vocabulary = self.vocabulary.numpy().view(np.uint64)
        find_term_indices(vocabulary, *self._bucket_index, hashes, indices)
        return indices

    @cached_property
    def _bucket_index(self) -> tuple[Array, int]:
        """The first vocabulary index for each prefix of a hash, and the prefix length in bits."""
        bit_count = len(self.vocabulary).bit_length()
        prefixes = self.vocabulary.numpy().view(np.uint64) >> np.uint64(64 - bit_count)
        counts = np.bincount(prefixes.astype(np.int64) + 1, minlength=1 << bit_count)
        return counts.cumsum(dtype=np.int32), bit_count


def iterate_text_chunks(texts: Array, description: str) -> Iterator[Array]:
    """Yield about `CHUNK_CHARACTERS` of `texts` at a time, and log progress as `description`."""
    chunk_indices = np.cumsum([len(text) + 1 for text in texts]) // CHUNK_CHARACTERS
    progress_logger = ProgressLogger(description, len(texts))
    for chunk in np.split(texts, np.flatnonzero(np.diff(chunk_indices)) + 1):
        yield chunk
        progress_logger.advance(len(chunk))


def drop_unknown_terms(indices: Array, counts: Array) -> tuple[Tensor, Tensor]:
    """Remove each −1 from the concatenated term `indices` of some texts.

    Args:
        indices: Vocabulary indices, of shape (counts.sum(),).
        counts: The number of terms in each text, of shape (texts,).

    Returns:
        The remaining indices, and the remaining counts.
    """
    is_known = indices >= 0
    cumulative_unknown = np.searchsorted(np.flatnonzero(~is_known), counts.cumsum())
    known_counts = counts - np.diff(cumulative_unknown, prepend=0)
    return torch.from_numpy(indices[is_known]), torch.from_numpy(known_counts)


def build_vocabulary(hash_chunks: list[Array], max_terms: int) -> tuple[Tensor, Array]:
    """Return at most `max_terms` of the most frequent hashes, sorted, and their counts.

    Hashes with equal counts are all kept or all dropped.
    """
    hashes = np.concatenate(hash_chunks)
    if not len(hashes):
        raise DataError("The training texts hold no words to learn from.")
    hashes.sort()  # In place: this is the largest array of a run, and `np.unique` would copy it.
    starts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]])
    counts = np.diff(starts, append=len(hashes))
    cutoff = np.partition(counts, -max_terms - 1)[-max_terms - 1] if len(counts) > max_terms else 0
    is_kept = counts > cutoff
    if not is_kept.any():
        raise DataError(
            f"The most frequent terms tie, and outnumber vocabulary={max_terms}. Raise it."
        )
    return torch.from_numpy(hashes[starts[is_kept]].view(np.int64)), counts[is_kept]


def hash_words(words: list[str]) -> Array:
    """Return a uint64 hash of each of `words`. Runs store these hashes."""
    digests = (hashlib.blake2b(word.encode(errors="replace"), digest_size=8) for word in words)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")
