"""The L2 norms of rows, and rows scaled by them, in one pass and with no float32 copy."""

import numpy as np
import torch
from torch import Tensor

from fwdfwd.kernels.bfloat16 import decode_float, encode_float
from fwdfwd.kernels.jit import Array, compile_kernel


def compute_lengths(inputs: Tensor) -> Tensor:
    """Return the float32 norm of each row of `inputs` (rows, width), with shape (rows,)."""
    norms = torch.empty(len(inputs), dtype=torch.float32)
    _normalise_rows(len(inputs), inputs, norms, inputs[:0], 0.0, 0.0)
    return norms


def scale_rows(inputs: Tensor, target_norm: float, min_norm: float) -> Tensor:
    """Multiply each row of `inputs` (rows, width) by `target_norm` / max(its norm, `min_norm`)."""
    outputs = torch.empty_like(inputs)
    norms = torch.empty(len(inputs), dtype=torch.float32)
    _normalise_rows(len(inputs), inputs, norms, outputs, target_norm, min_norm)
    return outputs


@compile_kernel
def _normalise_rows(
    inputs: Array,
    norms: Array,
    outputs: Array,
    target_norm: float,
    min_norm: float,
    row_start: int,
    row_stop: int,
) -> None:
    """Fill `norms`, and `outputs` unless it is empty."""
    for row in range(row_start, row_stop):
        total = np.float32(0)
        for j in range(inputs.shape[1]):
            total += decode_float(inputs[row, j]) * decode_float(inputs[row, j])
        norms[row] = np.sqrt(total)
        factor = np.float32(target_norm / (min_norm if norms[row] < min_norm else norms[row]))
        for j in range(inputs.shape[1] if len(outputs) else 0):
            outputs[row, j] = encode_float(factor * decode_float(inputs[row, j]), outputs)
