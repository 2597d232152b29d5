"""Convolutional layers. Their inputs and outputs are flat rows, as a dense layer's are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.errors import SettingsError
from fwdfwd.kernels.convolution import convolve
from fwdfwd.nn.layers import Dense


class Conv(Dense):
    """A 3×3 convolution, a max-pool and an activation.

    The weight has shape (3 · 3 · channels, width). The output has the layout `output`, with
    channels last. The summary is each channel's mean over each cell of a grid.

    Args:
        picture: The layout of an input row.
        width: The number of output channels.
        pooling: The side of the max-pool's window.
        shortcut: Whether to add the input before the activation, if the shapes match.
        grid: The maximum number of cells along each side of the summary.
        options: The keyword arguments of `Dense`.
    """

    def __init__(
        self,
        picture: ImageShape,
        width: int,
        pooling: int = 1,
        shortcut: bool = False,
        grid: int = 4,
        **options: Any,
    ) -> None:
        super().__init__(9 * picture.channels, width, **options)
        self.picture = picture
        self.pooling = pooling
        output_height = -(-picture.height // pooling)
        output_width = -(-picture.width // pooling)
        self.output = ImageShape(output_height, output_width, width)
        self.shortcut = shortcut and self.output == picture
        self.cell = -(-output_height // grid), -(-output_width // grid)
        row_count = -(-output_height // self.cell[0])
        column_count = -(-output_width // self.cell[1])
        self.summary = ImageShape(row_count, column_count, width)

    @property
    def output_size(self) -> int:
        return self.output.size

    @property
    def summary_size(self) -> int:
        return self.summary.size

    @property
    def multiply_count(self) -> int:
        return self.weight.numel() * self.picture.height * self.picture.width

    def project(self, inputs: Any) -> Tensor:
        inputs = self.normalise(inputs)
        filters = self.weight.to(inputs.dtype).T.contiguous().view(self.width, 3, 3, -1)
        planes = convolve(self.picture.to_planes(inputs), filters.permute(0, 3, 1, 2))
        if self.pooling > 1:
            planes = F.max_pool2d(planes, self.pooling, ceil_mode=True)
        preactivations = self.output.flatten(planes)
        return preactivations + inputs if self.shortcut else preactivations

    def activate(self, preactivations: Tensor) -> Tensor:
        return super().activate(preactivations.unflatten(1, (-1, self.width))).flatten(1)

    def summarise(self, activations: Tensor) -> Tensor:
        planes = self.output.to_planes(activations)
        return self.summary.flatten(F.avg_pool2d(planes, self.cell, ceil_mode=True))

    def extra_repr(self) -> str:
        shapes = self.picture, self.output
        return " to ".join("×".join(map(str, shape[:3])) for shape in shapes)


class LabelConv(Conv):
    """Scores label c as goodness(activation(summary + label_bias[c])), as `LabelDense` does."""

    def __init__(self, picture: ImageShape, width: int, classes: int, **options: Any) -> None:
        super().__init__(picture, width, **options)
        biases = torch.randn(classes, self.summary_size, generator=options.get("generator"))
        self.label_bias = nn.Parameter(biases / 2)

    @property
    def is_built_in(self) -> bool:
        return type(self) is LabelConv

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        summary = self.summarise(self.activate(preactivations))
        return self.compute_label_goodness(summary, self.label_bias)


class LinearConv(LabelConv):
    """Has no activation after the label's bias. With the mean square, it is a linear classifier."""

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        summary = self.summarise(self.activate(preactivations)).to(self.label_bias.dtype)
        return self.compute_goodness(summary[:, None] + self.label_bias)


class CompetingConv(Conv):
    """Channel competition: a label's score is the goodness of its own group of channels."""

    def __init__(self, picture: ImageShape, width: int, classes: int, **options: Any) -> None:
        if width < classes:
            raise SettingsError(
                f"Each of the {classes} classes needs a channel, but a layer has only {width}."
            )
        super().__init__(picture, width, **options)
        self.classes = classes

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        grouped_count = self.width - self.width % self.classes  # The rest belong to no label.
        planes = self.output.to_planes(self.activate(preactivations))[:, :grouped_count]
        return self.compute_goodness(planes.unflatten(1, (self.classes, -1)).flatten(2))
