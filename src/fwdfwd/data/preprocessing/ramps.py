"""Piecewise-linear encoding of numeric columns (Gorishniy et al. 2022)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class Ramps(nn.Module):
    """Adds, for each quantile bin of a column, an input that rises from 0 to 1 across the bin.

    One weight can then place a step anywhere in a column's range, as a tree's split does. Each
    ramp is centred on its mean over the training rows.

    Args:
        bin_counts: The number of bins for each of the first columns.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor
    means: Tensor

    def __init__(self, bin_counts: Sequence[int]) -> None:
        super().__init__()
        self.bin_counts = list(bin_counts)
        self.register_buffer("columns", get_ramp_columns(bin_counts), persistent=False)
        for name in "starts", "slopes", "means":
            self.register_buffer(name, torch.zeros(sum(bin_counts)))

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (rows, columns) to (rows, columns + ramps)."""
        ramps = x.index_select(1, self.columns).sub_(self.starts).mul_(self.slopes)
        return torch.cat([x, ramps.clamp_(0, 1).sub_(self.means)], 1)

    def fit(self, sample: Tensor) -> None:
        """Place the bins by a `sample` (rows, columns). Surplus bins of a column stay constant."""
        offset = 0
        for column, bin_count in zip(sample.numpy().T, self.bin_counts, strict=False):
            edges = torch.from_numpy(find_bin_edges(column, bin_count))
            span = slice(offset, offset + len(edges) - 1)
            self.starts[span] = edges[:-1]
            self.slopes[span] = edges.diff().reciprocal().nan_to_num()
            offset += bin_count
        self.means.copy_(self(sample)[:, sample.shape[1] :].mean(0))


def get_ramp_columns(bin_counts: Sequence[int]) -> Tensor:
    """Return the index of the column that each ramp encodes."""
    return torch.repeat_interleave(torch.tensor(bin_counts, dtype=torch.int64))


def find_bin_edges(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return up to `bin_count` + 1 distinct quantiles of `values` (rows,), which has no NaN."""
    indices = np.linspace(0, len(values) - 1, bin_count + 1 if len(values) else 0).round()
    return np.unique(np.sort(values)[indices.astype(int)])
