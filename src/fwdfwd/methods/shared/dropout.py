"""Dropout that depends only on the run's seed and the step."""

import torch
from torch import Tensor

from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.methods.step_state import StepState


def apply_dropout(inputs: Rows, rate: float, layer_index: int, state: StepState) -> Rows:
    """Zero the fraction `rate` of `inputs`, to the nearest 1/256, except in the first layer."""
    if not (rate and layer_index and isinstance(inputs, Tensor)):
        return inputs
    cutoff = min(255, round(256 * rate))
    random_bytes = _draw_bytes(inputs, state.get_generator(f"dropout {layer_index}"))
    mask = random_bytes.to(inputs.dtype).ge_(cutoff)
    return inputs * mask.mul_(256 / (256 - cutoff))


def _draw_bytes(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return uniform random bytes with the shape and device of `like`."""
    if not like.is_cpu:  # MPS in PyTorch 2.11 cannot draw the full int64 range.
        return torch.randint(
            256, like.shape, generator=generator, dtype=torch.uint8, device=like.device
        )
    # On a CPU, one draw for each value would cost as much as the layer. An int64 gives eight.
    words = torch.empty(-(-like.numel() // 8), dtype=torch.int64)
    words.random_(-(2**63), None, generator=generator)
    return words.view(torch.uint8)[: like.numel()].view(like.shape)
