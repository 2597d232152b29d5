"""A wide sparse matrix, such as a bag of words, as the input to an embedding."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.data.preprocessing.weighting import compute_bayes_weights, normalise_rows
from fwdfwd.errors import DataError
from fwdfwd.kernels.sparse_rows import SparseRows


class SparseColumns(Encoder):
    """Applies tanh at each column's scale, weights the columns like terms, and normalises rows."""

    scales: Tensor
    weights: Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.register_buffer("scales", torch.ones(column_count))
        self.register_buffer("weights", torch.ones(column_count))

    @classmethod
    def fit(cls, train: Split) -> Self:
        """Return an encoder fitted on `train`, whose inputs are a CSR array."""
        column_count = train.x.shape[1]
        rows = SparseRows.from_scipy(train.x)
        nonzero_counts = np.bincount(rows.columns, minlength=column_count)
        scales = np.bincount(rows.columns, rows.values.abs(), column_count) / nonzero_counts.clip(1)
        weights = compute_bayes_weights(rows, train.strata, nonzero_counts)
        # A nearly dense column gets a small Bayes weight, but its values may be informative.
        weights = np.maximum(weights, nonzero_counts > 0.9 * len(train))
        encoder = cls(column_count)
        is_used = nonzero_counts > 0
        for buffer, values in (encoder.scales, scales), (encoder.weights, weights):
            default = np.median(values[is_used])  # For a column that a stream uses only later.
            buffer.copy_(torch.from_numpy(np.where(is_used, values, default)))
        return encoder

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.output_size,)

    @property
    def output_size(self) -> int:
        return len(self.scales)

    def check_split(self, split: Split, name: str) -> None:
        if split.form != "numbers" or split.x.shape[1:] != self.shape:
            raise DataError(
                f"{name} must be a matrix of {self.output_size:,} columns, as in training."
            )

    def forward(self, x: Any) -> SparseRows:
        """Encode a dense or sparse matrix (rows, columns) as sparse rows of L2 norm 1."""
        from scipy.sparse import csr_array

        rows = SparseRows.from_scipy(csr_array(x))
        values = (2 * rows.values / self.scales[rows.columns]).tanh().float()
        return normalise_rows(rows, values * self.weights[rows.columns])
