"""Containers for a split's inputs. Like a NumPy array, each has a `shape` and is indexed by row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.mapped import Array as Array
from fwdfwd.data.mapped import concatenate_chunks, is_mapped, iterate_chunks
from fwdfwd.data.schema import Column
from fwdfwd.kernels.sparse_rows import Rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Frame:
    """A table's typed columns, in two matrices that each keep the order of `columns`.

    Attributes:
        numbers: Numbers, and dates in seconds, of shape (rows, numeric columns). NaN is missing.
            It may be a `Subset` if it is on disk.
        words: Categories and texts as strings, of shape (rows, word columns). "" is missing.
        columns: All columns.
    """

    numbers: Any
    words: Array
    columns: tuple[Column, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), len(self.columns)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.numbers[rows], self.words[rows], self.columns)

    @property
    def numeric_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind in ("number", "date")]

    @property
    def word_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind in ("category", "text")]

    def count_missing(self) -> list[int]:
        """Count the missing values of each of `columns`."""
        counts = np.zeros(len(self.columns), int)
        numeric_count = self.numbers.shape[1]
        for chunk in iterate_chunks(self):
            if np.isnan(chunk.numbers.sum()):
                counts[:numeric_count] += np.isnan(chunk.numbers).sum(0)
            for index, cells in enumerate(chunk.words.T, numeric_count):
                counts[index] += cells.tolist().count("")
        stored_columns = self.numeric_columns + self.word_columns
        counts_by_column = dict(zip(stored_columns, counts.tolist(), strict=True))
        return [counts_by_column[column] for column in self.columns]

    def format_row(self, row: int) -> dict[str, str]:
        """Format the row with index `row` for display, by column name."""
        cells = dict(zip(self.word_columns, self.words[row], strict=True))
        for column, value in zip(self.numeric_columns, self.numbers[row], strict=True):
            cells[column] = "" if np.isnan(value) else f"{value:.6g}"
            if column.kind == "date" and cells[column]:
                cells[column] = str(np.datetime64(int(value), "s")).removesuffix("T00:00:00")
        return {column.name: cells[column] for column in self.columns}


@dataclass(frozen=True)
class Subset:
    """A view of the rows of `array` at `indices`, so that holding out rows copies nothing."""

    array: Array
    indices: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.array.shape[1:]

    def __getitem__(self, rows: Array | slice) -> Array:
        return self.array[self.indices[rows]]


def is_on_disk(x: Any) -> bool:
    """Return whether the numbers of an array, a `Subset` or a `Frame` are a large memory map."""
    x = x.numbers if isinstance(x, Frame) else x
    return is_mapped(x.array if isinstance(x, Subset) else x)


def view_rows(x: Any, rows: Array) -> Any:
    """Select `rows` (indices or a mask) of an array, `Subset` or `Frame`, copying no numbers."""
    if isinstance(x, Frame):
        return Frame(view_rows(x.numbers, rows), x.words[rows], x.columns)
    if isinstance(x, Subset):
        return Subset(x.array, x.indices[rows])
    return Subset(x, np.arange(len(x))[rows])


def concatenate_rows(parts: Sequence[Any]) -> Any:
    """Concatenate inputs of one kind along the first axis, on disk if any of `parts` is."""
    first = parts[0]
    if isinstance(first, Frame):
        words = np.concatenate([part.words for part in parts])
        return Frame(concatenate_rows([part.numbers for part in parts]), words, first.columns)
    if is_sparse_matrix(first):
        from scipy.sparse import csr_array, vstack

        return vstack([csr_array(part) for part in parts])
    if not any(map(is_on_disk, parts)):
        arrays = [part.toarray() if is_sparse_matrix(part) else part[:] for part in parts]
        return np.concatenate(arrays)
    shape = sum(part.shape[0] for part in parts), *first.shape[1:]
    dtype = np.result_type(*(part[:1] for part in parts))
    chunks = (chunk for part in parts for chunk in iterate_chunks(part))
    return concatenate_chunks(chunks, shape, dtype, on_disk=True)


def move_rows(rows: Rows, device: torch.device) -> Rows:
    """Move dense or sparse `rows` to `device`. MPS has no float64, so it gets float32."""
    if device.type == "mps":
        rows = rows.float() if isinstance(rows, Tensor) else rows.with_values(rows.values.float())
    return rows.to(device)


def is_sparse_matrix(values: object) -> TypeGuard["csr_array"]:
    """Return whether `values` is a SciPy sparse matrix, without the slow import of SciPy."""
    return hasattr(values, "tocsr")
