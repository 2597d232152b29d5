"""Heads: small classifiers that turn a block's output into scores for its local loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

HeadFactory = Callable[[Tensor, int], nn.Module]
"""Builds a head from an example of its input, (rows, channels, ...), and the number of classes."""

HIDDEN_WIDTH = 256
MIN_NORMALISED_WIDTH = 8  # Normalising fewer features would discard much of their information.
MIN_CONVOLVED_SIDE = 5
MAX_CONV_CHANNELS = 256
MAX_HEAD_COST = 0.5  # As a fraction of the block's multiplications.
PYRAMID_DEPTH = 3
PYRAMID_GROWTH = 2
CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}  # By the rank of their input.
BATCH_NORMS = {3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


class GlobalAveragePool(nn.Module):
    """Reduces (rows, channels, ...) to (rows, channels)."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.mean(list(range(2, inputs.ndim))) if inputs.ndim > 2 else inputs


class ChannelsFirst(nn.Module):
    """Views a block's output as floating-point (rows, channels, ...), as the built-in heads need.

    Args:
        channel_axis: The axis of the output that holds its channels or features.
    """

    def __init__(self, channel_axis: int) -> None:
        super().__init__()
        self.channel_axis = channel_axis

    def forward(self, outputs: Tensor) -> Tensor:
        outputs = outputs if outputs.is_floating_point() else outputs.to(torch.float32)
        return outputs[:, None] if outputs.ndim == 1 else outputs.movedim(self.channel_axis, 1)


def make_linear_head(example: Tensor, class_count: int) -> nn.Module:
    """Average over all positions, normalise, and apply a linear classifier."""
    channels = example.shape[1]
    return nn.Sequential(
        GlobalAveragePool(), _make_norm(channels), nn.Linear(channels, class_count)
    )


def make_mlp_head(example: Tensor, class_count: int) -> nn.Module:
    """Average over all positions, normalise, and apply a classifier with one hidden layer."""
    channels = example.shape[1]
    return nn.Sequential(
        GlobalAveragePool(),
        _make_norm(channels),
        nn.Linear(channels, HIDDEN_WIDTH),
        nn.ReLU(),
        nn.Linear(HIDDEN_WIDTH, class_count),
    )


def make_conv_head(example: Tensor, class_count: int, depth: int = 1, growth: int = 1) -> nn.Module:
    """Apply strided convolutions, and then `make_mlp_head`.

    They stand in for the later blocks, so that a block keeps the features that those will need.

    Args:
        example: Shape (rows, channels, ...). Without positions, there are no convolutions.
        class_count: The number of scores.
        depth: The maximum number of convolutions. Each halves the sides, while they are 5 or more.
        growth: The factor by which each convolution multiplies the channels, up to 256.
    """
    modules: list[nn.Module] = []
    rank = example.ndim
    width = example.shape[1]
    for channels, width, _ in _plan_convolutions(example, depth, growth):
        modules.append(CONVOLUTIONS[rank](channels, width, 3, stride=2, padding=1, bias=False))
        modules += [BATCH_NORMS[rank](width), nn.ReLU(inplace=True)]
    return nn.Sequential(*modules, make_mlp_head(example.new_empty(1, width), class_count))


def select_head(example: Tensor, block_multiply_count: int) -> str:
    """Return the head for "auto": "pyramid" if it is cheap beside its block, otherwise "conv"."""
    kernel_size = 3 ** (example.ndim - 2)
    plan = _plan_convolutions(example, PYRAMID_DEPTH, PYRAMID_GROWTH)
    multiply_count = kernel_size * sum(math.prod(sizes) for sizes in plan)
    return "pyramid" if multiply_count <= MAX_HEAD_COST * block_multiply_count else "conv"


HEADS: dict[str, HeadFactory] = {
    "linear": make_linear_head,
    "mlp": make_mlp_head,
    "conv": make_conv_head,
    "pyramid": partial(make_conv_head, depth=PYRAMID_DEPTH, growth=PYRAMID_GROWTH),
}
HEAD_NAMES = "auto", *HEADS


def _plan_convolutions(example: Tensor, depth: int, growth: int) -> Iterator[tuple[int, int, int]]:
    """Yield each convolution's input channels, output channels and output positions."""
    channels, *sides = example.shape[1:]
    for _ in range(depth):
        if example.ndim not in CONVOLUTIONS or min(sides) < MIN_CONVOLVED_SIDE:
            return
        width = min(growth * channels, MAX_CONV_CHANNELS)
        sides = [(side + 1) // 2 for side in sides]
        yield channels, width, math.prod(sides)
        channels = width


def _make_norm(width: int) -> nn.Module:
    return nn.LayerNorm(width) if width >= MIN_NORMALISED_WIDTH else nn.Identity()
