"""Rows with few non-zeros, and their products, whose cost depends only on the non-zeros."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SparseRows:
    """A matrix in CSR format. PyTorch's own CSR tensors cannot be indexed by row.

    Attributes:
        columns: The column of each non-zero, with shape (non_zeros,).
        values: The value of each non-zero, with shape (non_zeros,).
        offsets: Shape (rows + 1,). Row i has the non-zeros from `offsets[i]` to `offsets[i + 1]`.
    """

    columns: Tensor
    values: Tensor
    offsets: Tensor

    @classmethod
    def from_counts(cls, columns: Tensor, values: Tensor, counts: Tensor) -> Self:
        """Create rows from `counts`, the number of non-zeros in each, with shape (rows,)."""
        return cls(columns, values, F.pad(counts.cumsum(0), (1, 0)))

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """Convert a SciPy CSR `matrix`. Its values are shared, if they are writable."""
        arrays = (matrix.indices, np.int32), (matrix.data, matrix.dtype), (matrix.indptr, np.int64)
        return cls(*(torch.from_numpy(np.require(a, dtype, ["C", "W"])) for a, dtype in arrays))

    @classmethod
    def from_dense(cls, matrix: Tensor) -> Self:
        """Convert `matrix` (rows, width), keeping its zeros as explicit values."""
        row_count, width = matrix.shape
        columns = torch.arange(width, dtype=torch.int32).repeat(row_count)
        return cls(columns, matrix.flatten(), torch.arange(row_count + 1) * width)

    @classmethod
    def concatenate_columns(cls, blocks: Sequence[tuple["SparseRows", int]]) -> Self:
        """Concatenate `blocks` of (rows, width), with equal row counts, in the first's dtype."""
        first, _ = blocks[0]
        block_counts = [rows.offsets.diff() for rows, _ in blocks]
        value_count = sum(len(rows.values) for rows, _ in blocks)
        result = cls.from_counts(
            first.columns.new_empty(value_count),
            first.values.new_empty(value_count),
            torch.stack(block_counts).sum(0),
        )
        starts = result.offsets[:-1]
        column_offset = 0
        for (rows, width), counts in zip(blocks, block_counts, strict=True):
            shifts = rows.repeat_by_row(starts - rows.offsets[:-1])
            indices = shifts + torch.arange(len(rows.values))
            result.columns[indices] = rows.columns + column_offset
            result.values[indices] = rows.values.to(first.values.dtype)
            starts = starts + counts
            column_offset += width
        return result

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row_indices: Tensor) -> Self:
        stops = self.offsets[row_indices + 1]
        counts = stops - self.offsets[row_indices]
        indices = (stops - counts.cumsum(0)).repeat_interleave(counts)
        indices += torch.arange(len(indices), device=self.device)
        columns = self.columns.index_select(0, indices)
        return self.from_counts(columns, self.values.index_select(0, indices), counts)

    def __matmul__(self, weight: Tensor) -> Tensor:
        starts = self.offsets[:-1].to(self.columns.dtype)
        values = self.values.to(weight.dtype)
        return F.embedding_bag(self.columns, weight, starts, mode="sum", per_sample_weights=values)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device) -> Self:
        """Return these rows on `device`."""
        return type(self)(self.columns.to(device), self.values.to(device), self.offsets.to(device))

    def split(self, chunk_rows: int) -> list[Self]:
        """Return views of `chunk_rows` rows each. The last may have fewer."""
        bounds = pairwise([*self.offsets[:-1:chunk_rows].tolist(), len(self.values)])
        chunks = []
        for row, (start, stop) in zip(range(0, len(self), chunk_rows), bounds, strict=True):
            offsets = self.offsets[row : row + chunk_rows + 1] - start
            chunks.append(type(self)(self.columns[start:stop], self.values[start:stop], offsets))
        return chunks

    def to_dense(self, column_count: int) -> Tensor:
        """Return a tensor of shape (rows, `column_count`)."""
        row_indices = self.repeat_by_row(torch.arange(len(self), device=self.device))
        matrix = self.values.new_zeros(len(self), column_count)
        return matrix.index_put_((row_indices, self.columns), self.values)

    def with_values(self, values: Tensor) -> Self:
        """Return rows with the same columns, and `values` of shape (non_zeros,)."""
        return replace(self, values=values)

    def repeat_by_row(self, row_values: Tensor) -> Tensor:
        """Expand `row_values` (rows, ...) to (non_zeros, ...), by the row of each non-zero."""
        return row_values.repeat_interleave(self.offsets.diff(), 0, output_size=len(self.values))


Rows = Tensor | SparseRows


class OuterProduct(NamedTuple):
    """A sparse layer's weight gradient, `rows`ᵀ @ `output_gradient`, kept in factored form.

    Attributes:
        rows: The layer's inputs.
        output_gradient: Shape (rows, width).
    """

    rows: SparseRows
    output_gradient: Tensor

    def add_to(self, weight: Tensor, factor: float) -> None:
        """Add `factor` × this to `weight` (input_size, width), at the non-zeros' columns only."""
        rows = self.rows
        gradient = self.output_gradient * factor
        if weight.is_cpu:
            from fwdfwd.kernels.scatter import add_outer_product

            tensors = weight, rows.columns, rows.values, rows.offsets, gradient
            add_outer_product(*(tensor.detach().numpy() for tensor in tensors))
        else:  # `index_add_` would sum in a different order each time.
            updates = rows.repeat_by_row(gradient) * rows.values[:, None]
            weight.index_put_((rows.columns,), updates, accumulate=True)
