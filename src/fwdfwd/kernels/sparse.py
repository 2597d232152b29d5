"""A matrix product that skips the zeros of its left operand, in float32 or bfloat16.

Forward-Forward drives most ReLU activations to zero, and they are the left operand of both of a
layer's products. Library sparse products expect far sparser input, and stream the right operand
from memory. This one works as a dense product does: it copies a panel of the right operand into
the cache, and sums in registers. Each sum is in float32, and in one order for any thread count.

A panel has `panel_depth` rows and `TILE_SIZE` columns. The left operand is first packed into:

- `values`: its non-zeros, grouped by panel and row.
- `offsets`: for each non-zero, the offset of the row that it multiplies within the panel.
- `bounds`: the start and stop of each group, with shape (panels, rows, 2).
"""

import numpy as np
import torch
from torch import Tensor

from fwdfwd.kernels.bfloat16 import decode_float, encode_float
from fwdfwd.kernels.jit import Array, compile_function, compile_kernel
from fwdfwd.kernels.simd import (
    TILE_SIZE,
    accumulate_rows,
    compute_non_zero_mask,
    copy_items,
    count_trailing_zeros,
)

# A smaller panel would stay in the L1 cache, but give a sparse row little work at a time. Offsets
# in it must fit in int16.
PANEL_BYTES = 64 << 10
MIN_ROWS_PER_THREAD = 128  # Each thread copies every panel.
CACHE_LINE_BYTES = 64


def multiply_sparse(left: Tensor, right: Tensor) -> Tensor:
    """Return `left` @ `right`, of shape (rows, columns).

    Args:
        left: Shape (rows, inner_size). It may be a transposed view.
        right: Shape (inner_size, columns), with the dtype of `left`.
    """
    if left.shape[1] != len(right):  # The loops check no bounds.
        raise RuntimeError(f"Cannot multiply shapes {tuple(left.shape)} and {tuple(right.shape)}.")
    row_count, inner_size = left.shape
    panel_depth = PANEL_BYTES // (TILE_SIZE * right.element_size())
    values = torch.empty(row_count * inner_size, dtype=torch.float32)
    offsets = torch.empty(row_count * inner_size, dtype=torch.int16)
    bounds = torch.empty(-(-inner_size // panel_depth), row_count, 2, dtype=torch.int64)
    packed = values, offsets, bounds, panel_depth
    is_transposed = not left.is_contiguous()
    source = left.T.contiguous() if is_transposed else left
    _pack_non_zeros(-(-row_count // TILE_SIZE), source, is_transposed, *packed)
    product = left.new_empty(row_count, right.shape[1])
    tile_count = -(-right.shape[1] // TILE_SIZE)
    # Threads divide the rows, as in the steps before and after, so data stays in a core's cache.
    chunk_count = max(1, min(torch.get_num_threads(), row_count // MIN_ROWS_PER_THREAD))
    _multiply_packed(tile_count * chunk_count, *packed, right.contiguous(), product, chunk_count)
    return product


@compile_kernel
def _pack_non_zeros(
    left: Array,
    is_transposed: bool,
    values: Array,
    offsets: Array,
    bounds: Array,
    panel_depth: int,
    block_start: int,
    block_stop: int,
) -> None:
    """Fill `values`, `offsets` and `bounds`. Each task is a block of `TILE_SIZE` rows."""
    row_count = bounds.shape[1]
    inner_size = len(values) // row_count
    for block in range(block_start, block_stop):
        row_start = block * TILE_SIZE
        row_stop = min(row_count, row_start + TILE_SIZE)
        cursor = row_start * inner_size
        for panel in range(len(bounds)):
            inner_range = panel * panel_depth, min(inner_size, (panel + 1) * panel_depth)
            row_bounds = bounds[panel, row_start:row_stop]
            arguments = left, row_start, inner_range, values, offsets, row_bounds, cursor
            cursor = _pack_columns(*arguments) if is_transposed else _pack_rows(*arguments)


@compile_function
def _pack_rows(
    left: Array,
    row_start: int,
    inner_range: tuple[int, int],
    values: Array,
    offsets: Array,
    bounds: Array,
    cursor: int,
) -> int:
    """Pack one block for one panel, from index `cursor` on, and return the next free index."""
    inner_start, inner_stop = inner_range
    left_pointer = left.ctypes
    for row in range(row_start, row_start + len(bounds)):
        bounds[row - row_start, 0] = cursor
        for tile_start in range(inner_start, inner_stop, TILE_SIZE):
            left_offset = row * left.shape[1] + tile_start
            mask = compute_non_zero_mask(left_pointer, left_offset, inner_stop - tile_start)
            while mask:  # Unsigned indices skip Numba's check for negative indices.
                k = tile_start + count_trailing_zeros(mask)
                mask &= mask - 1
                values[np.uint64(cursor)] = decode_float(left[row, np.uint64(k)])
                offsets[np.uint64(cursor)] = (k - inner_start) * TILE_SIZE
                cursor += 1
        bounds[row - row_start, 1] = cursor
    return cursor


@compile_function
def _pack_columns(
    left: Array,
    row_start: int,
    inner_range: tuple[int, int],
    values: Array,
    offsets: Array,
    bounds: Array,
    cursor: int,
) -> int:
    """Like `_pack_rows` for a transposed `left`. Counting first lets it read in memory order."""
    inner_start, inner_stop = inner_range
    left_pointer = left.ctypes
    counts = np.zeros(len(bounds), np.int32)
    for k in range(inner_start, inner_stop):
        for j in range(len(bounds)):
            value = np.float32(decode_float(left[k, np.uint64(row_start + j)]))
            counts[j] += value.view(np.int32) != 0
    for j in range(len(bounds)):
        bounds[j, 0] = cursor
        bounds[j, 1] = cursor
        cursor += counts[j]
    for k in range(inner_start, inner_stop):
        mask = compute_non_zero_mask(left_pointer, k * left.shape[1] + row_start, len(bounds))
        while mask:
            row = np.uint64(count_trailing_zeros(mask))
            mask &= mask - 1
            index = np.uint64(bounds[row, 1])
            values[index] = decode_float(left[k, np.uint64(row_start) + row])
            offsets[index] = (k - inner_start) * TILE_SIZE
            bounds[row, 1] += 1
    return cursor


@compile_kernel
def _multiply_packed(
    values: Array,
    offsets: Array,
    bounds: Array,
    panel_depth: int,
    right: Array,
    product: Array,
    chunk_count: int,
    task_start: int,
    task_stop: int,
) -> None:
    """Each task is one tile of columns, for one chunk of rows."""
    row_count, column_count = product.shape
    tile_count = -(-column_count // TILE_SIZE)
    sums = np.empty(row_count * TILE_SIZE, np.float32)
    buffer = np.zeros((panel_depth + 1) * TILE_SIZE, right.dtype)
    aligned_start = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // buffer.itemsize
    # Each `ctypes` changes a reference count, so none is taken in the loops.
    panel_pointer = buffer[aligned_start:].ctypes
    right_pointer = right.ctypes
    sums_pointer = sums.ctypes
    offsets_pointer = offsets.ctypes
    values_pointer = values.ctypes
    for task in range(task_start, task_stop):
        chunk = task // tile_count
        column = task % tile_count * TILE_SIZE
        tile_width = min(TILE_SIZE, column_count - column)
        row_start = chunk * row_count // chunk_count
        row_stop = (chunk + 1) * row_count // chunk_count
        for panel in range(len(bounds)):
            inner_start = panel * panel_depth
            for k in range(inner_start, min(len(right), inner_start + panel_depth)):
                right_offset = k * column_count + column
                panel_offset = (k - inner_start) * TILE_SIZE
                copy_items(right_pointer, right_offset, panel_pointer, panel_offset, tile_width)
            for row in range(row_start, row_stop):
                accumulate_rows(
                    sums_pointer,
                    row * TILE_SIZE,
                    panel == 0,
                    panel_pointer,
                    offsets_pointer,
                    values_pointer,
                    bounds[panel, row, 0],
                    bounds[panel, row, 1],
                )
                if panel == len(bounds) - 1:
                    for j in range(tile_width):
                        total = sums[np.uint64(row * TILE_SIZE + j)]
                        product[row, np.uint64(column + j)] = encode_float(total, product)
