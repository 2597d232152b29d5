"""Training rows as tensors, by index: from a device, from disk, or from a random data set."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.mapped import Array, concatenate_chunks, is_mapped
from fwdfwd.data.rows import Frame, Subset, move_rows, view_rows
from fwdfwd.kernels.sparse_rows import Rows

# Rows on disk are read in blocks, and shuffled within a window of blocks.
BLOCK_BYTES = 512 << 10
WINDOW_BYTES = 256 << 20
CPU = torch.device("cpu")


@dataclass(frozen=True)
class InMemoryRows:
    """The rows of `source` (rows, ...) at `source_indices`, or all of them if that is None."""

    source: Rows
    source_indices: Tensor | None = None

    def __len__(self) -> int:
        return len(self.source if self.source_indices is None else self.source_indices)

    def __getitem__(self, indices: Tensor) -> Rows:
        if self.source_indices is not None:
            indices = self.source_indices[indices]
        if isinstance(self.source, Tensor):
            return self.source.index_select(0, indices)
        return self.source[indices]

    @property
    def row_size(self) -> int:
        """The mean number of values that a row stores."""
        values = self.source if isinstance(self.source, Tensor) else self.source.values
        return max(1, values.numel() // len(self.source))

    @property
    def row_bytes(self) -> int:
        """The size of a dense row in bytes, or 0 for sparse rows."""
        return self.source[0].nbytes if isinstance(self.source, Tensor) else 0

    def select_first(self, row_count: int) -> Self:
        """Return the first `row_count` rows, without copying them."""
        indices = self.source_indices
        if indices is None:
            indices = torch.arange(len(self), device=self.source.device)
        return type(self)(self.source, indices[:row_count])

    def to(self, device: torch.device) -> Self:
        """Return a selection that gives tensors on `device`."""
        indices = None if self.source_indices is None else self.source_indices.to(device)
        return type(self)(move_rows(self.source, device), indices)

    def map_rows(
        self, transform: Callable[[Rows], Tensor], output_size: int, chunk_rows: int
    ) -> "Selection":
        """Apply `transform` to `chunk_rows` rows at a time. Store float32 (rows, output_size)."""
        outputs = torch.empty(len(self), output_size, device=self.source.device)
        for indices in torch.arange(len(self), device=outputs.device).split(chunk_rows):
            outputs[indices] = transform(self[indices])
        return InMemoryRows(outputs)

    def shuffle_indices(
        self, chunk_rows: int, generator: torch.Generator, resampled: Tensor | None
    ) -> Iterable[Tensor]:
        """Return the indices of an epoch, in a random order.

        Args:
            chunk_rows: The length of each returned tensor but the last.
            generator: Determines the order.
            resampled: Indices of shape (rows,) to use, which may repeat, or None for each row once.
        """
        return _permute_indices(len(self), generator, resampled).split(chunk_rows)


@dataclass(frozen=True)
class MemoryMappedRows:
    """The rows of a large memory map, or of a `Frame` with one, which `encode` makes tensors of.

    Its methods are those of `InMemoryRows`.
    """

    x: Any
    encode: Callable[[Any], Rows] = torch.from_numpy
    device: torch.device = CPU

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, indices: Tensor) -> Rows:
        return move_rows(self.encode(self.x[indices.numpy()]), self.device)

    @property
    def row_size(self) -> int:
        return math.prod(self.x.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self._numbers[:1].nbytes

    def select_first(self, row_count: int) -> Self:
        return replace(self, x=view_rows(self.x, np.arange(row_count)))

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def map_rows(
        self, transform: Callable[[Rows], Tensor], output_size: int, chunk_rows: int
    ) -> "Selection":
        index_chunks = torch.arange(len(self)).split(chunk_rows)
        chunks = (transform(self[indices]).cpu().numpy() for indices in index_chunks)
        outputs = concatenate_chunks(chunks, (len(self), output_size), np.float32, on_disk=True)
        if is_mapped(outputs):
            return MemoryMappedRows(outputs, device=self.device)
        return InMemoryRows(torch.from_numpy(outputs)).to(self.device)

    def shuffle_indices(
        self, chunk_rows: int, generator: torch.Generator, resampled: Tensor | None
    ) -> Iterable[Tensor]:
        """Shuffle within each window. A thread prefetches the next window from disk."""
        cpu_generator = torch.Generator().manual_seed(generator.initial_seed() + 1)
        windows = self._iterate_windows(cpu_generator)
        if resampled is not None:
            windows = map(resampled.sort().values.__getitem__, windows)
        remainder = torch.empty(0, dtype=torch.int64)
        with ThreadPoolExecutor(1) as executor:
            for window, next_window in pairwise(chain([remainder], windows, [remainder])):
                prefetch = executor.submit(self._prefetch_rows, next_window)
                permutation = torch.randperm(len(window), generator=cpu_generator)
                order = torch.cat([remainder, window[permutation]])
                *full_chunks, remainder = order.split(chunk_rows)
                yield from full_chunks
                prefetch.result()
        yield remainder

    def _iterate_windows(self, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield each window's indices: a block from every segment, so even sorted rows mix."""
        block_rows = max(1, BLOCK_BYTES // self.row_bytes)
        window_count = -(-len(self) * self.row_bytes // WINDOW_BYTES)
        segment_count = -(-len(self) // (block_rows * window_count))
        permutations = torch.rand(segment_count, window_count, generator=generator).argsort(1)
        for block_indices in permutations.T + torch.arange(segment_count) * window_count:
            indices = (block_indices[:, None] * block_rows + torch.arange(block_rows)).flatten()
            yield indices[indices < len(self)]

    def _prefetch_rows(self, indices: Tensor) -> None:
        """Read one value from each page of the rows at `indices`, in the file's order."""
        array = self._numbers
        rows = indices.numpy()[:: 1 + mmap.PAGESIZE // 2 // self.row_bytes]
        if isinstance(array, Subset):
            rows = array.indices[rows]
            array = array.array
        array.reshape(len(array), -1)[rows, :: mmap.PAGESIZE // array.itemsize]

    @property
    def _numbers(self) -> Any:
        return self.x.numbers if isinstance(self.x, Frame) else self.x


class RowReader(Protocol):
    """A source whose rows can be read again."""

    @property
    def needs_rereading(self) -> bool:
        """Whether the rows are random, so that each epoch must read them again."""

    def read_rows(self, indices: Array) -> Array:
        """Return the inputs at `indices`. They may depend on the global random generators."""


@dataclass(frozen=True)
class RereadRows:
    """The rows at `source_indices` in `reader`, which gives a new random draw on every access.

    Its methods are those of `InMemoryRows`. It has no `map_rows`, which would freeze one draw.
    """

    reader: RowReader
    source_indices: Array
    row_size: int
    encode: Callable[[Any], Rows] = torch.from_numpy
    device: torch.device = CPU

    def __len__(self) -> int:
        return len(self.source_indices)

    def __getitem__(self, indices: Tensor) -> Rows:
        inputs = self.reader.read_rows(self.source_indices[indices.cpu().numpy()])
        return move_rows(self.encode(inputs), self.device)

    def select_first(self, row_count: int) -> Self:
        return replace(self, source_indices=self.source_indices[:row_count])

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def shuffle_indices(
        self, chunk_rows: int, generator: torch.Generator, resampled: Tensor | None
    ) -> Iterable[Tensor]:
        return _permute_indices(len(self), generator, resampled).split(chunk_rows)


Selection = InMemoryRows | MemoryMappedRows | RereadRows


def _permute_indices(count: int, generator: torch.Generator, resampled: Tensor | None) -> Tensor:
    order = torch.randperm(count, generator=generator, device=generator.device)
    return order if resampled is None else resampled.to(generator.device)[order]
