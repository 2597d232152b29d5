"""Activations by name. A layer also takes any callable."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Callable[[Tensor], Tensor]


def student_t(z: Tensor, nu: float = 1.0) -> Tensor:
    """Return Student's negative log density, (ν+1)/2 · log(1 + z²/ν), without its constant."""
    return (nu + 1) / 2 * torch.log1p(z.square() / nu)


ACTIVATIONS: dict[str, Activation] = {
    "relu": torch.relu,
    "leaky-relu": F.leaky_relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "elu": F.elu,
    "selu": F.selu,
    "celu": F.celu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "student-t": student_t,
}


def compute_goodness_limit(activation: Activation, device: torch.device) -> float:
    """Return the supremum of the mean squared activation, or infinity if it is unbounded."""
    limit = float(activation(torch.tensor([-1e4, 1e4], device=device)).detach().square().max())
    return limit if limit < 100 else math.inf
