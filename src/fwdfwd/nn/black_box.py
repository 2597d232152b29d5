"""A function between two layers that need not be differentiable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fwdfwd.errors import SettingsError
from fwdfwd.nn.goodness import NORMALISATIONS, Normalisation
from fwdfwd.nn.layers import resolve_name


class BlackBoxTransform(nn.Module):
    """A layer's normalisation, preceded by a function that need not be differentiable.

    Args:
        box: Takes a float32 copy of the previous layer's output, and returns an array or a tensor
            of the same shape.
        normalise: A name or a callable, applied to that result.
    """

    def __init__(
        self, box: Callable[[Tensor], Any], normalise: str | Normalisation = "rms"
    ) -> None:
        super().__init__()
        self.box = box
        self.normalise = resolve_name(normalise, NORMALISATIONS)
        self.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            outputs = torch.as_tensor(self.box(inputs.detach().to(torch.float32, copy=True)))
        if outputs.shape != inputs.shape:
            raise SettingsError(
                f"between must keep the shape {tuple(inputs.shape)}, got {tuple(outputs.shape)}."
            )
        return self.normalise(outputs.to(inputs))
