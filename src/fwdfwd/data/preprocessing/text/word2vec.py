"""Train word vectors with gensim, or read them from a word2vec or GloVe file."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fwdfwd.data.dataset import Array, check_size
from fwdfwd.data.progress import ProgressLogger
from fwdfwd.errors import DataError, SettingsError

MAX_WORDS = 10_000  # gensim silently truncates a longer sentence.
# One worker and a fixed seed make the vectors identical in every process.
GENSIM_OPTIONS = {"alpha": 0.05, "sample": 1e-4, "min_count": 1, "workers": 1, "seed": 0}


def train_vectors(
    corpus: list[Array], frequencies: Array, dimensions: int, window: int, epochs: int
) -> Array:
    """Train CBOW on texts of indices into `frequencies`. Return vectors (words, dimensions)."""
    chunks = [text[i : i + MAX_WORDS] for text in corpus for i in range(0, len(text), MAX_WORDS)]
    # Data is often sorted by class, which would bias the vectors toward the last class.
    order = np.random.RandomState(0).permutation(len(chunks))
    words = np.array([str(index) for index in range(len(frequencies))], object)
    progress_logger = ProgressLogger("Training Word2Vec", epochs * len(chunks))

    class Sentences:  # gensim iterates once an epoch. Converting lazily keeps memory use low.
        def __iter__(self) -> Iterator[list[str]]:
            for index in order:
                yield words[chunks[index]].tolist()
                progress_logger.advance()

    model = _import_gensim().models.Word2Vec(
        vector_size=dimensions, window=window, **GENSIM_OPTIONS
    )
    model.build_vocab_from_freq(dict(zip(words, frequencies.tolist(), strict=True)))
    model.train(Sentences(), total_examples=len(chunks), epochs=epochs)
    return model.wv[words.tolist()]


def read_vectors(path: str) -> tuple[list[str], Array]:
    """Return the words and vectors (words, dimensions) of a text file, or a binary one if .bin."""
    gensim = _import_gensim()
    is_binary = ".bin" in Path(path.lower()).suffixes
    try:
        with gensim.utils.open(path, "rb") as file:  # This decompresses .gz and .bz2.
            header = re.fullmatch(rb"\s*(\d+)\s+(\d+)\s*", file.readline())
            # Without a limit, gensim would parse trailing blank lines as vectors.
            count = int(header[1]) if header else 1 + sum(not line.isspace() for line in file)
        check_size((count, int(header[2]) if header else 1), 4, "Its header")
        # word2vec.c truncates long words, sometimes inside a UTF-8 sequence.
        vectors = gensim.models.KeyedVectors.load_word2vec_format(
            path, binary=is_binary, no_header=not header, limit=count, unicode_errors="replace"
        )
    except Exception as error:  # gensim raises many types on a file in another format.
        raise DataError(
            f"{path} cannot be read as word vectors: {str(error)[:200]}. Use GloVe or word2vec "
            "text, word2vec's binary format with the suffix .bin, or fastText's .vec file."
        ) from None
    if not (vectors.vectors.size and np.isfinite(vectors.vectors).all()):
        raise DataError(f"{path} holds no vectors, or some with NaN or infinity.")
    words = [word for word in vectors.index_to_key if word is not None]  # Duplicates leave None.
    return words, vectors.vectors[: len(words)]


def _import_gensim() -> Any:
    try:
        return importlib.import_module("gensim")  # It is slow to import, and only fitting needs it.
    except ImportError:
        raise SettingsError("Word vectors need gensim: use Python 3.13 or earlier.") from None
