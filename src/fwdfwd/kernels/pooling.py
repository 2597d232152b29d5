"""Max-pool, bias, ReLU and the means over a grid in one pass, and their gradient in another.

Images have shape (rows, height, width, channels).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fwdfwd.kernels.bfloat16 import decode_float, encode_float
from fwdfwd.kernels.jit import Array, compile_function, compile_kernel

INACTIVE = -1


class PoolingResult(NamedTuple):
    """The outputs of `pool_activations`.

    Attributes:
        activations: The pooled images.
        summary: The mean of `activations` in each cell, (rows, grid height, grid width, channels).
        max_indices: For each activation, the index of the maximum in its window, or `INACTIVE`.
    """

    activations: Tensor
    summary: Tensor
    max_indices: Tensor


def pool_activations(
    preactivations: Tensor, bias: Tensor, window_size: int, cell_shape: tuple[int, int]
) -> PoolingResult:
    """Compute relu(max_pool(`preactivations`) + `bias`), and its mean in each cell of a grid.

    Args:
        preactivations: Shape (rows, height, width, channels).
        bias: Shape (channels,).
        window_size: The side and the stride of a pooling window.
        cell_shape: The height and width of a cell, in pooled pixels.
    """
    row_count = len(preactivations)
    pooled_shape = [-(-side // window_size) for side in preactivations.shape[1:3]]
    grid_shape = [-(-side // size) for side, size in zip(pooled_shape, cell_shape, strict=True)]
    activations = preactivations.new_empty(row_count, *pooled_shape, len(bias))
    summary = bias.new_zeros(row_count, *grid_shape, len(bias))
    max_indices = torch.empty(activations.shape, dtype=torch.int32)
    result = PoolingResult(activations, summary, max_indices)
    _pool_images(row_count, preactivations, bias, window_size, *cell_shape, *result)
    return result


def backpropagate_pooling(
    summary_gradient: Tensor,
    max_indices: Tensor,
    window_size: int,
    cell_shape: tuple[int, int],
    preactivation_gradient: Tensor,
) -> Tensor:
    """Compute the gradients for the inputs of `pool_activations`.

    Args:
        summary_gradient: The gradient for its `summary`.
        max_indices: From its result.
        window_size: As passed to it.
        cell_shape: As passed to it.
        preactivation_gradient: An output, of shape (rows, height, width, channels).

    Returns:
        The gradient for the bias, (channels,).
    """
    row_count, _, _, channel_count = preactivation_gradient.shape
    bias_gradients = summary_gradient.new_zeros(row_count, channel_count)
    outputs = preactivation_gradient, bias_gradients
    _unpool_gradient(row_count, summary_gradient, max_indices, window_size, *cell_shape, *outputs)
    return bias_gradients.sum(0)


@compile_function
def _compute_pixel_weight(
    y: int, x: int, height: int, width: int, cell_height: int, cell_width: int
) -> float:
    """Return a pixel's weight in the mean of its cell. The last cells may be smaller."""
    clipped_height = min(cell_height, height - y // cell_height * cell_height)
    clipped_width = min(cell_width, width - x // cell_width * cell_width)
    return 1 / (clipped_height * clipped_width)


@compile_kernel
def _pool_images(
    preactivations: Array,
    bias: Array,
    window_size: int,
    cell_height: int,
    cell_width: int,
    activations: Array,
    summary: Array,
    max_indices: Array,
    row_start: int,
    row_stop: int,
) -> None:
    _, height, width, channel_count = activations.shape
    maxima = np.empty_like(bias)
    for row in range(row_start, row_stop):
        for y, x in np.ndindex(height, width):
            indices = max_indices[row, y, x]
            outputs = activations[row, y, x]
            means = summary[row, y // cell_height, x // cell_width]
            for channel in range(channel_count):
                maxima[channel] = -bias[channel]  # This initial value applies the ReLU.
                indices[channel] = INACTIVE
            for i in range(min(window_size, preactivations.shape[1] - y * window_size)):
                for j in range(min(window_size, preactivations.shape[2] - x * window_size)):
                    values = preactivations[row, y * window_size + i, x * window_size + j]
                    index = np.int32(i * window_size + j)
                    for channel in range(channel_count):
                        value = decode_float(values[channel])
                        max_value = maxima[channel]
                        max_index = indices[channel]
                        indices[channel] = max_index if value <= max_value else index
                        maxima[channel] = max_value if value <= max_value else value
            pixel_weight = bias.dtype.type(
                _compute_pixel_weight(y, x, height, width, cell_height, cell_width)
            )
            for channel in range(channel_count):
                outputs[channel] = encode_float(maxima[channel] + bias[channel], outputs)
                means[channel] += pixel_weight * (maxima[channel] + bias[channel])


@compile_kernel
def _unpool_gradient(
    summary_gradient: Array,
    max_indices: Array,
    window_size: int,
    cell_height: int,
    cell_width: int,
    preactivation_gradient: Array,
    bias_gradients: Array,
    row_start: int,
    row_stop: int,
) -> None:
    _, height, width, channel_count = max_indices.shape
    zero = bias_gradients.dtype.type(0)
    for row in range(row_start, row_stop):
        bias_gradient = bias_gradients[row]
        for y, x in np.ndindex(height, width):
            indices = max_indices[row, y, x]
            cell_gradient = summary_gradient[row, y // cell_height, x // cell_width]
            pixel_weight = bias_gradients.dtype.type(
                _compute_pixel_weight(y, x, height, width, cell_height, cell_width)
            )
            for i in range(min(window_size, preactivation_gradient.shape[1] - y * window_size)):
                for j in range(min(window_size, preactivation_gradient.shape[2] - x * window_size)):
                    outputs = preactivation_gradient[row, y * window_size + i, x * window_size + j]
                    index = np.int32(i * window_size + j)
                    for channel in range(channel_count):
                        gradient = cell_gradient[channel] * (
                            pixel_weight if indices[channel] == index else zero
                        )
                        outputs[channel] = encode_float(gradient, outputs)
                        bias_gradient[channel] += gradient
