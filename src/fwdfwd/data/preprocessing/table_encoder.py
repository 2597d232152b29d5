"""Encoding of a table's typed columns as numbers."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.mapped import iterate_chunks
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.data.preprocessing.text.encoder import hash_words
from fwdfwd.data.rows import Frame
from fwdfwd.data.schema import Column
from fwdfwd.kernels.sparse_rows import Rows, SparseRows

PERIODS = 365.2425 * 86400, 7 * 86400, 86400  # A year, a week and a day, in seconds.
MAX_CATEGORIES = 500  # In one column.
MAX_TERMS = 3000  # In all text columns together.
MIN_DOCUMENT_FREQUENCY = 3
# Both are relative to numeric columns of unit scale.
INDICATOR_VALUE = 1.5
TEXT_NORM = 4.0


class OneHotEncoder(nn.Module):
    """Encodes a column of categories. An unknown one gives a row of zeros.

    Attributes:
        vocabulary: The hashes of the known categories, most frequent first.
    """

    vocabulary: Tensor

    def __init__(self, vocabulary: Tensor) -> None:
        super().__init__()
        self.register_buffer("vocabulary", vocabulary)

    @classmethod
    def fit(cls, cells: Array) -> Self:
        """Return an encoder of the most frequent strings in `cells` (rows,)."""
        counts = sorted(Counter(cells.tolist()).items(), key=lambda item: (-item[1], item[0]))
        hashes = hash_words([category for category, _ in counts[:MAX_CATEGORIES]])
        return cls(torch.from_numpy(hashes.view(np.int64).copy()))

    def forward(self, cells: Array) -> SparseRows:
        """Map strings (rows,) to sparse rows (rows, len(vocabulary))."""
        index_by_hash = {key: index for index, key in enumerate(self.vocabulary.tolist())}
        distinct = list(set(cells.tolist()))
        hashes = hash_words(distinct).view(np.int64).tolist()
        index_by_cell = {
            cell: index_by_hash.get(key, -1) for cell, key in zip(distinct, hashes, strict=True)
        }
        indices = torch.from_numpy(np.fromiter(map(index_by_cell.get, cells), np.int32, len(cells)))
        is_known = indices >= 0
        columns = indices[is_known]
        values = torch.full([len(columns)], INDICATOR_VALUE)
        return SparseRows.from_counts(columns, values, is_known.long())


class TableEncoder(Encoder):
    """Encodes a `Frame`.

    The outputs are, in order: the numbers and dates, which `Features` scales; the sine and cosine
    of each date's phase in each of `PERIODS`; an indicator for each numeric column that had missing
    values in training; and the categories or terms of each word column.

    Args:
        columns: The table's input columns.
        sizes: The number of missing-value indicators, and then each word column's vocabulary size.

    Attributes:
        scaled: The number of numeric columns.
        gaps: The indices of the numeric columns that have a missing-value indicator.
        words: An encoder for each word column.
    """

    gaps: Tensor

    def __init__(self, columns: Sequence[Column], sizes: Sequence[int]) -> None:
        super().__init__()
        numeric_kinds = [column.kind for column in columns if column.kind in ("number", "date")]
        word_kinds = [column.kind for column in columns if column.kind in ("category", "text")]
        self.columns = tuple(columns)
        self.numeric_count = len(numeric_kinds)
        self.date_indices = [index for index, kind in enumerate(numeric_kinds) if kind == "date"]
        self.is_text = [kind == "text" for kind in word_kinds]
        self.register_buffer("gaps", torch.zeros(sizes[0], dtype=torch.int64))
        self.words = nn.ModuleList()
        for is_text, size in zip(self.is_text, sizes[1:], strict=True):
            vocabulary = torch.zeros(size, dtype=torch.int64)
            if is_text:
                self.words.append(_create_text_encoder(vocabulary, torch.zeros(size)))
            else:
                self.words.append(OneHotEncoder(vocabulary))

    @classmethod
    def fit(cls, train: Split) -> Self:
        """Return an encoder fitted on `train`, whose inputs are a `Frame`."""
        frame: Frame = train.x
        masks = (np.isnan(chunk).any(0) for chunk in iterate_chunks(frame.numbers))
        incomplete_indices = np.flatnonzero(reduce(or_, masks))
        encoder = cls(frame.columns, [len(incomplete_indices), *[0] * frame.words.shape[1]])
        encoder.gaps.copy_(torch.from_numpy(incomplete_indices))
        for index, cells in enumerate(frame.words.T):
            if encoder.is_text[index]:
                max_terms = MAX_TERMS // sum(encoder.is_text)
                encoder.words[index] = _fit_text_encoder(Split(cells, train.y), max_terms)
            else:
                encoder.words[index] = OneHotEncoder.fit(cells)
        return encoder

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.gaps), *(len(encoder.get_buffer("vocabulary")) for encoder in self.words)

    @property
    def output_size(self) -> int:
        return self.numeric_count + self.prescaled_count

    @property
    def prescaled_count(self) -> int:
        return 2 * len(PERIODS) * len(self.date_indices) + sum(self.shape)

    def check_split(self, split: Split, name: str) -> None:
        split.require_form("a table with named columns", name)

    def forward(self, frame: Frame) -> Rows:
        """Return (rows, output_size), which is sparse if the table has word columns."""
        dense = self.expand_numbers(torch.from_numpy(np.require(frame.numbers, requirements="W")))
        if not self.words:
            return dense
        parts = [(SparseRows.from_dense(dense), dense.shape[1])]
        for encoder, is_text, cells, size in zip(
            self.words, self.is_text, frame.words.T, self.shape[1:], strict=True
        ):
            rows = encoder(cells)
            parts.append((rows.with_values(rows.values * TEXT_NORM) if is_text else rows, size))
        return SparseRows.concatenate_columns(parts)

    def expand_numbers(self, numbers: Tensor) -> Tensor:
        """Append the date phases and missing-value indicators to `numbers` (rows, scaled)."""
        parts = [numbers]
        if self.date_indices:
            for period in PERIODS:
                angles = numbers[:, self.date_indices] % period * (2 * math.pi / period)
                parts += [angles.sin().nan_to_num(), angles.cos().nan_to_num()]
        if len(self.gaps):
            parts.append(INDICATOR_VALUE * numbers[:, self.gaps].isnan().to(numbers.dtype))
        return torch.cat(parts, 1) if len(parts) > 1 else numbers


def _create_text_encoder(vocabulary: Tensor, weights: Tensor) -> nn.Module:
    from fwdfwd.data.preprocessing.text.ngrams import Ngrams  # Numba is slow to import.

    return Ngrams(vocabulary, weights, ngrams=2, subwords=0)


def _fit_text_encoder(texts: Split, max_terms: int) -> nn.Module:
    """Keep the terms that are most informative of the class, since a dense layer cannot take all.

    Without labels, it keeps the terms of intermediate document frequency.
    """
    from fwdfwd.data.preprocessing.text.ngrams import Ngrams

    weighting = "idf" if texts.y is None else "bayes"
    full, rows = Ngrams.fit(texts, ngrams=2, subwords=0, weighting=weighting, max_terms=1 << 29)
    frequencies = rows.columns.bincount(minlength=len(full.table))
    scores = (frequencies * full.table.square()).where(frequencies >= MIN_DOCUMENT_FREQUENCY, 0)
    term_count = min(max_terms, 1 + int(scores.count_nonzero()))
    indices = scores.argsort(descending=True, stable=True)[:term_count].sort().values
    return _create_text_encoder(full.vocabulary[indices], full.table[indices])
