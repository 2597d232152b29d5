"""A 3×3 convolution and its weight's gradient, by Winograd's F(2×2, 3×3) (Lavin and Gray 2016).

Each 2×2 tile of the output is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A, for the 4×4 patch x around it. That takes
16 products where the direct sum takes 36, and the gradient reuses the transformed patches.
"""

import numpy as np
import torch
from torch import Tensor

from fwdfwd.kernels.bfloat16 import decode_float, encode_float
from fwdfwd.kernels.jit import Array, compile_kernel

_G = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
FILTER_TRANSFORM = torch.kron(_G, _G)
# Each row of Bᵀ and of A has at most two terms. These list their indices in the padded patch, and
# then their signs.
INPUT_TRANSFORM = np.array([[0, 2, 1, -1], [1, 2, 1, 1], [2, 1, 1, -1], [1, 3, 1, -1]])
GRADIENT_TRANSFORM = np.array([[1, 2, 1, 0], [1, 2, 1, 1], [1, 2, 1, -1], [1, 2, 0, -1]])


def transform_filters(weight: Tensor) -> Tensor:
    """Transform `weight` (9 × channels, units) to (16, channels, units)."""
    return (FILTER_TRANSFORM.to(weight) @ weight.view(9, -1)).view(16, -1, weight.shape[1])


def assemble_weight_gradient(filter_gradient: Tensor) -> Tensor:
    """Map `filter_gradient` (16, channels, units) to the weight's, (9 × channels, units)."""
    gradient = FILTER_TRANSFORM.T.to(filter_gradient) @ filter_gradient.flatten(1)
    return gradient.view(-1, filter_gradient.shape[2])


def transform_tiles(images: Tensor, transform: Array) -> Tensor:
    """Transform the patch around each 2×2 tile.

    Args:
        images: Shape (rows, height, width, channels).
        transform: `INPUT_TRANSFORM` for inputs, or `GRADIENT_TRANSFORM` for the output's gradient.

    Returns:
        Shape (16, tiles, channels).
    """
    row_count, height, width, channel_count = images.shape
    tiles = images.new_empty(16, row_count, -(-height // 2), -(-width // 2), channel_count)
    _transform_patches(row_count, images, transform, _make_zero(images), tiles)
    return tiles.flatten(1, 3)


def assemble_outputs(tiles: Tensor, height: int, width: int) -> Tensor:
    """Map `tiles` (16, tiles, units), the transformed products, to (rows, height, width, units)."""
    tiles = tiles.unflatten(1, (-1, -(-height // 2), -(-width // 2)))
    images = tiles.new_empty(tiles.shape[1], height, width, tiles.shape[4])
    _invert_transform(len(images), tiles, _make_zero(tiles), images)
    return images


def _make_zero(operand: Tensor) -> Tensor:
    """Return one zero, whose dtype tells a kernel the precision in which to compute."""
    return torch.zeros(1, dtype=torch.promote_types(operand.dtype, torch.float32))


@compile_kernel
def _transform_patches(
    images: Array, transform: Array, zero: Array, tiles: Array, row_start: int, row_stop: int
) -> None:
    """Transform vertically into a padded line, and then horizontally."""
    _, height, width, channel_count = images.shape
    grid_height, grid_width = tiles.shape[2:4]
    line = np.zeros((2 * grid_width + 2, channel_count), zero.dtype)
    signs = transform[:, 2:].astype(zero.dtype)
    for row in range(row_start, row_stop):
        for y in range(grid_height):
            for i in range(4):
                first_y = 2 * y - 1 + transform[i, 0]
                second_y = 2 * y - 1 + transform[i, 1]
                first_sign = signs[i, 0] if 0 <= first_y < height else zero[0]
                second_sign = signs[i, 1] if 0 <= second_y < height else zero[0]
                first_line = images[row, min(max(first_y, 0), height - 1)].ravel()
                second_line = images[row, min(second_y, height - 1)].ravel()
                interior = line[1:].ravel()
                for k in range(width * channel_count):
                    first_term = first_sign * decode_float(first_line[k])
                    interior[k] = first_term + second_sign * decode_float(second_line[k])
                for j in range(4):
                    first_sign = signs[j, 0]
                    second_sign = signs[j, 1]
                    outputs = tiles[4 * i + j, row, y]
                    for x in range(grid_width):
                        first = line[2 * x + transform[j, 0]]
                        second = line[2 * x + transform[j, 1]]
                        for channel in range(channel_count):
                            value = first_sign * first[channel] + second_sign * second[channel]
                            outputs[x, channel] = encode_float(value, outputs)


@compile_kernel
def _invert_transform(
    tiles: Array, zero: Array, images: Array, row_start: int, row_stop: int
) -> None:
    """Apply Aᵀ vertically into four lines, and then A horizontally."""
    _, height, width, channel_count = images.shape
    grid_width = tiles.shape[3]
    lines = np.empty((4, grid_width, channel_count), zero.dtype)
    signs = np.array([1, -1], zero.dtype)
    for row in range(row_start, row_stop):
        for y in range(height):
            i = y % 2
            sign = signs[i]
            for j in range(4):
                line = lines[j].ravel()
                top = tiles[4 * i + j, row, y // 2].ravel()
                middle = tiles[4 * i + j + 4, row, y // 2].ravel()
                bottom = tiles[4 * i + j + 8, row, y // 2].ravel()
                for k in range(grid_width * channel_count):
                    line[k] = decode_float(top[k]) + sign * (
                        decode_float(middle[k]) + decode_float(bottom[k])
                    )
            for x in range(width):
                j = x % 2
                sign = signs[j]
                outputs = images[row, y, x]
                left = lines[j, x // 2]
                centre = lines[j + 1, x // 2]
                right = lines[j + 2, x // 2]
                for channel in range(channel_count):
                    value = left[channel] + sign * (centre[channel] + right[channel])
                    outputs[channel] = encode_float(value, outputs)
