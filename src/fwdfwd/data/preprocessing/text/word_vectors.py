"""Texts as the mean of their words' vectors: the paper's Word2Vec, or pretrained ones."""

import unicodedata
from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from Stemmer import Stemmer
from torch import Tensor

from fwdfwd.data.dataset import Array
from fwdfwd.data.preprocessing.text.encoder import (
    TermEncoder,
    Terms,
    build_vocabulary,
    drop_unknown_terms,
    hash_words,
    iterate_text_chunks,
)
from fwdfwd.data.preprocessing.text.stop_words import STOP_WORDS
from fwdfwd.data.preprocessing.text.tokens import Tokens, normalize_text
from fwdfwd.data.preprocessing.text.word2vec import read_vectors, train_vectors
from fwdfwd.errors import DataError
from fwdfwd.kernels.sparse_rows import SparseRows


class WordVectors(TermEncoder):
    """A text's row is the mean vector of its known words, or zero if it has none.

    Attributes:
        stemmed: Whether the vocabulary holds stems, and not whole words.
    """

    def __init__(self, vocabulary: Tensor, table: Tensor, stemmed: bool) -> None:
        super().__init__(vocabulary, table)
        self.stemmed = stemmed

    @classmethod
    def from_texts(
        cls, texts: Array, max_terms: int, dimensions: int, window: int, epochs: int
    ) -> Self:
        """Train Word2Vec on the `max_terms` most frequent stems of `texts` (rows,)."""
        chunks = _iterate_words(texts, stemmed=True)
        hashes, counts = map(np.concatenate, zip(*chunks, strict=True))
        vocabulary, frequencies = build_vocabulary([hashes], max_terms)
        encoder = cls(vocabulary, torch.empty(len(vocabulary), dimensions), stemmed=True)
        indices, lengths = drop_unknown_terms(encoder.find_indices(hashes), counts)
        corpus = np.split(indices.numpy(), lengths.numpy().cumsum()[:-1])
        encoder.table.numpy()[:] = train_vectors(corpus, frequencies, dimensions, window, epochs)
        return encoder

    @classmethod
    def from_file(cls, path: str, texts: Array, max_terms: int) -> Self:
        """Keep the vectors in `path` for its first `max_terms` words, and for those of `texts`."""
        words, vectors = read_vectors(path)
        # Of words that differ only in case, the first is kept: files are sorted by frequency.
        word_hashes = hash_words([normalize_text(word) for word in words])
        vocabulary, first_indices = np.unique(word_hashes, return_index=True)
        used_hashes = [np.unique(hashes) for hashes, _ in _iterate_words(texts, stemmed=False)]
        is_used = np.isin(vocabulary, np.concatenate(used_hashes))
        if not is_used.any():
            raise DataError(f"{path} has a vector for none of the training texts' words.")
        is_kept = is_used | (first_indices < max_terms)
        table = torch.from_numpy(vectors[first_indices[is_kept]])
        return cls(torch.from_numpy(vocabulary[is_kept].view(np.int64)), table, stemmed=False)

    @property
    def output_size(self) -> int:
        return self.table.shape[1]

    def forward(self, texts: Array) -> Tensor:
        """Map strings (rows,) to mean vectors (rows, output_size)."""
        means = []
        for hashes, counts in _iterate_words(texts, self.stemmed):
            indices, lengths = drop_unknown_terms(self.find_indices(hashes), counts)
            weights = lengths.reciprocal().repeat_interleave(lengths)
            means.append(SparseRows.from_counts(indices, weights, lengths) @ self.table)
        return torch.cat(means)


def _iterate_words(texts: Array, stemmed: bool) -> Iterator[Terms]:
    """Yield the words of each chunk of `texts`, without stop words and punctuation."""
    stemmer = Stemmer("english", 0)
    for chunk in iterate_text_chunks(texts, "Finding words"):
        tokens = Tokens(chunk)
        _, first_indices, inverse = np.unique(tokens.hashes, return_index=True, return_inverse=True)
        words = tokens.get_strings(first_indices)
        is_word = np.array([_is_content_word(word) for word in words], bool)
        hashes = hash_words(stemmer.stemWords(words) if stemmed else words)
        indices, counts = drop_unknown_terms(np.where(is_word[inverse], inverse, -1), tokens.counts)
        yield hashes[indices.numpy()], counts.numpy()


def _is_content_word(token: str) -> bool:
    return token not in STOP_WORDS and unicodedata.category(token[0])[0] != "P"
