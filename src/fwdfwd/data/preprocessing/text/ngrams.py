"""Texts as sparse rows of weighted n-grams: the input to an embedding that the network learns."""

from collections.abc import Iterable
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.preprocessing.text.encoder import (
    TermEncoder,
    Terms,
    build_vocabulary,
    drop_unknown_terms,
    iterate_text_chunks,
)
from fwdfwd.data.preprocessing.text.tokens import Tokens
from fwdfwd.data.preprocessing.weighting import compute_bayes_weights, normalise_rows
from fwdfwd.data.schema import FIELD_SEPARATOR
from fwdfwd.kernels.sparse_rows import SparseRows


class Ngrams(TermEncoder):
    """A text's row has the weight of each distinct known term in it, scaled to an L2 norm of 1.

    Attributes:
        ngrams: The maximum number of tokens in a term.
        subwords: The length of the character n-grams within words, or 0 for none.
    """

    def __init__(self, vocabulary: Tensor, table: Tensor, ngrams: int, subwords: int) -> None:
        super().__init__(vocabulary, table)
        self.ngrams = ngrams
        self.subwords = subwords

    @classmethod
    def fit(
        cls, train: Split, ngrams: int, subwords: int, weighting: str, max_terms: int
    ) -> tuple[Self, SparseRows]:
        """Fit a vocabulary of at most `max_terms`, with `weighting` "bayes", "idf" or "none".

        Returns:
            The encoder, and the encoded rows of `train`, which are a by-product of fitting.
        """
        chunks = list(_iterate_terms(train.x, ngrams, subwords))
        vocabulary, frequencies = build_vocabulary([hashes for hashes, _ in chunks], max_terms)
        encoder = cls(vocabulary, torch.ones(len(vocabulary)), ngrams, subwords)
        # Popping frees each chunk's hashes as soon as they are converted.
        rows = encoder._build_binary_rows(chunks.pop(0) for _ in range(len(chunks)))
        if weighting == "idf":
            weights = 1 + np.log((1 + len(train)) / (1 + frequencies))
            encoder.table.copy_(torch.from_numpy(weights))
        elif weighting == "bayes":
            weights = compute_bayes_weights(rows, train.strata, frequencies)
            encoder.table.copy_(torch.from_numpy(weights))
        return encoder, encoder._apply_weights(rows)

    @property
    def output_size(self) -> int:
        return len(self.vocabulary)

    def forward(self, texts: Array) -> SparseRows:
        """Map strings (rows,) to sparse rows (rows, output_size)."""
        chunks = _iterate_terms(texts, self.ngrams, self.subwords)
        return self._apply_weights(self._build_binary_rows(chunks))

    def _build_binary_rows(self, chunks: Iterable[Terms]) -> SparseRows:
        parts = [drop_unknown_terms(self.find_indices(hashes), counts) for hashes, counts in chunks]
        columns, counts = map(torch.cat, zip(*parts, strict=True))
        return SparseRows.from_counts(columns, torch.ones(1).expand(len(columns)), counts)

    def _apply_weights(self, rows: SparseRows) -> SparseRows:
        return normalise_rows(rows, self.table.index_select(0, rows.columns))


def _iterate_terms(texts: Array, ngrams: int, subwords: int) -> Iterable[Terms]:
    """A text of several fields has the terms of their concatenation, and each field's own."""
    for chunk in iterate_text_chunks(texts, "Finding n-grams"):
        if not any(FIELD_SEPARATOR in text for text in chunk):
            yield Tokens(chunk).extract_terms(ngrams, subwords)
            continue
        rows = [
            [text, *text.split(FIELD_SEPARATOR)] if FIELD_SEPARATOR in text else [text]
            for text in chunk
        ]
        hashes, counts = Tokens(chain.from_iterable(rows)).extract_terms(ngrams, subwords)
        field_indices = np.array([index for row in rows for index in range(len(row))], np.uint64)
        row_starts = np.flatnonzero(field_indices == 0)
        yield hashes + field_indices.repeat(counts), np.add.reduceat(counts, row_starts)
