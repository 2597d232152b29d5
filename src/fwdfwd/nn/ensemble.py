"""A layer for tables: several narrow members side by side, with a learned scale for each input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.nn.layers import Dense

BIAS_DEVIATION = 0.3
HEAD_DEVIATION = 0.1
RAMP_SCALE = 0.1  # Ramps start small, so that a column acts linearly until the data needs more.
# Factors on the learning rate and the weight decay. Decay shrinks the scale of a useless input.
OPTIMIZER_FACTORS = {"weight": (2.0, 1.5), "source_scale": (4.0, 1.0), "input_scale": (4.0, 1.0)}


class EnsembleLayer(Dense):
    """Each member is a group of units with a linear head. The scores are the heads' mean.

    The input has the previous layer's activations, the features, and in the first layer their
    ramps. The output has the activations and the features, so that every layer sees the table.

    Args:
        hidden_size: The previous layer's width, or 0.
        feature_count: The number of features, without the ramps.
        ramp_columns: For each ramp, the index of the feature that it encodes.
        width: The number of units of all members together.
        member_count: The number of members, which divides `width`.
        classes: The number of scores for each row.
        options: The other arguments of `Dense`.
    """

    sources: Tensor

    def __init__(
        self,
        hidden_size: int,
        feature_count: int,
        ramp_columns: Tensor,
        width: int,
        member_count: int,
        classes: int,
        **options: Any,
    ) -> None:
        source_count = hidden_size + feature_count
        super().__init__(source_count + len(ramp_columns), width, **options)
        generator = options.get("generator")
        self.hidden_size = hidden_size
        self.feature_count = feature_count
        self.member_count = member_count
        sources = torch.cat([torch.arange(source_count), hidden_size + ramp_columns])
        self.register_buffer("sources", sources, persistent=False)
        self.bias.data.normal_(std=BIAS_DEVIATION, generator=generator)
        # A column shares one factor with its ramps, so that all of them can vanish together.
        self.source_scale = nn.Parameter(torch.ones(source_count))
        self.input_scale = nn.Parameter(torch.ones(len(sources)))
        self.input_scale.data[source_count:] = RAMP_SCALE
        # From zero, every unit would first learn to vote for the most frequent class.
        head = torch.randn(member_count, classes, width // member_count, generator=generator)
        self.head = nn.Parameter(HEAD_DEVIATION * head)
        self.head_bias = nn.Parameter(torch.zeros(member_count, classes, 1))

    @property
    def output_size(self) -> int:
        return self.width + self.feature_count

    def compute_scales(self) -> Tensor:
        """Return the factor on each input, of shape (inputs,)."""
        return self.input_scale * self.source_scale.index_select(0, self.sources)

    def project(self, inputs: Any) -> Tensor:
        """Return the activations followed by the features, (rows, output_size)."""
        preactivations = self.multiply_weight(inputs * self.compute_scales().to(inputs.dtype))
        return self.join_outputs(super().activate(preactivations), inputs)

    def activate(self, preactivations: Tensor) -> Tensor:
        """Normalise the activations in the result of `project`, and keep its features."""
        activations, features = preactivations.split([self.width, self.feature_count], 1)
        return torch.cat([self.normalise(activations), features], 1)

    def join_outputs(self, activations: Tensor, inputs: Tensor) -> Tensor:
        """Append the features in `inputs` to `activations` (rows, width)."""
        return torch.cat([activations, inputs.narrow(1, self.hidden_size, self.feature_count)], 1)

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        weight = self.head.transpose(0, 1).flatten(1) / self.member_count
        bias = self.head_bias.mean((0, 2))
        dtype = preactivations.dtype
        return F.linear(self.summarise(preactivations), weight.to(dtype), bias.to(dtype))

    def summarise(self, activations: Tensor) -> Tensor:
        return activations[:, : self.width]

    def split_units(self, activations: Tensor) -> Tensor:
        return self.summarise(activations)

    def get_optimizer_factors(self, name: str) -> tuple[float, float]:
        return OPTIMIZER_FACTORS.get(name, (1.0, 1.0))
