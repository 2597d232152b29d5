"""Goodness, and the normalisations that hide it from the next layer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Goodness = Callable[[Tensor], Tensor]
Normalisation = Callable[[Any], Tensor]

MIN_LENGTH = 1e-12
MIN_KERNEL_SIZE = 1 << 17  # Loading Numba would cost a small network more than it saves.


def mean_square(activations: Tensor) -> Tensor:
    """Reduce `activations` (..., width) to their mean square (...), in float32 at least."""
    return _compute_lengths(activations).square() / activations.shape[-1]


def unit_length(inputs: Tensor) -> Tensor:
    """Scale each row of `inputs` (..., width) to length 1. A row of zeros is unchanged."""
    return _scale_rows(inputs, 1.0)


def unit_rms(inputs: Tensor) -> Tensor:
    """Scale each row of `inputs` (..., width) to an RMS of 1. A row of zeros is unchanged."""
    return _scale_rows(inputs, inputs.shape[-1] ** 0.5)


def standardise_rows(inputs: Tensor) -> Tensor:
    """Give each row mean 0 and variance 1: layer normalisation without parameters."""
    return F.layer_norm(inputs, inputs.shape[-1:], eps=1e-12)


def identity(inputs: Tensor) -> Tensor:
    """Keep each row's magnitude, as the first layer must for a table."""
    return inputs


NORMALISATIONS: dict[str, Normalisation] = {
    "rms": unit_rms,
    "length": unit_length,
    "standard": standardise_rows,
    "none": identity,
}


def _scale_rows(inputs: Tensor, length: float) -> Tensor:
    if _can_use_kernel(inputs):
        from fwdfwd.kernels.lengths import scale_rows

        return scale_rows(inputs, length, MIN_LENGTH)
    if inputs.is_cuda and not torch.compiler.is_compiling():
        # One fused kernel in place of five, and its factor is not rounded to bfloat16.
        width = inputs.shape[-1]
        normalised = F.rms_norm(inputs, [width], eps=MIN_LENGTH**2 / width)
        return normalised if length == width**0.5 else normalised * (length / width**0.5)
    factors = length / _compute_lengths(inputs).clamp_min(MIN_LENGTH)
    return inputs * factors.to(inputs.dtype)[..., None]


def _can_use_kernel(inputs: Tensor) -> bool:
    if torch.compiler.is_compiling() or inputs.requires_grad or inputs.dtype != torch.bfloat16:
        return False
    is_large = inputs.ndim == 2 and inputs.numel() >= MIN_KERNEL_SIZE
    return is_large and inputs.is_cpu and inputs.is_contiguous()


def _compute_lengths(inputs: Tensor) -> Tensor:
    if _can_use_kernel(inputs):
        from fwdfwd.kernels.lengths import compute_lengths

        return compute_lengths(inputs)
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    return torch.linalg.vector_norm(inputs, dim=-1, dtype=dtype)
