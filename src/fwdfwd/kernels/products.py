"""Matrix products by the fastest kernel. The choice depends only on the operands and the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.core.device import has_amx, prefers_onednn
from fwdfwd.kernels.private_api import multiply_with_onednn
from fwdfwd.kernels.sparse_rows import OuterProduct, Rows, SparseRows

# Skipping zeros is faster from this many multiplications, and up to this fraction of non-zeros.
SPARSE_LIMITS = {torch.float32: (1 << 25, 0.42), torch.bfloat16: (1 << 27, 0.33)}
MIN_SPARSE_COLUMNS = 256
MIN_ONEDNN_MULTIPLICATIONS = 1 << 24
INTEGER_DTYPES = {2: torch.int16, 4: torch.int32}  # By size in bytes.


def multiply_matrices(left: Rows, right: Tensor) -> Tensor:
    """Return `left` @ `right` in the dtype of `left`, outside autograd."""
    if isinstance(left, SparseRows):
        return left @ right.detach()  # PyTorch takes a slower path for a trainable weight.
    right = right.to(left.dtype)
    if left.is_cpu:
        column_count = right.shape[1]
        multiply_count = left.numel() * column_count
        if column_count >= MIN_SPARSE_COLUMNS and _is_sparse_enough(left, multiply_count):
            from fwdfwd.kernels.sparse import multiply_sparse

            return multiply_sparse(left, right)
        is_large = multiply_count >= MIN_ONEDNN_MULTIPLICATIONS
        if is_large and left.dtype == torch.float32 and prefers_onednn():
            return multiply_with_onednn(left, right)
    return left @ right


def compute_weight_gradient(inputs: Rows, output_gradient: Tensor) -> Tensor | OuterProduct:
    """Return inputsᵀ @ `output_gradient`, the gradient for the weight in `inputs` @ weight."""
    if isinstance(inputs, SparseRows):
        return OuterProduct(inputs, output_gradient)
    return multiply_matrices(inputs.T, output_gradient)


def apply_linear(inputs: Rows, weight: Tensor, cast_weight: Tensor | None = None) -> Tensor:
    """Return `inputs` @ `weight` in the dtype of `inputs`, with fast gradients too.

    Args:
        inputs: Shape (..., input_size).
        weight: Shape (input_size, output_size).
        cast_weight: A copy of `weight` in another dtype, which saves a cast if the dtypes match.
    """
    if isinstance(inputs, SparseRows):
        return inputs @ weight if torch.is_grad_enabled() else multiply_matrices(inputs, weight)
    if inputs.ndim != 2 or torch.compiler.is_compiling():
        return inputs @ weight.to(inputs.dtype)
    if cast_weight is None or cast_weight.dtype != inputs.dtype:
        cast_weight = None
    if torch.is_grad_enabled():
        return _Linear.apply(inputs, weight, cast_weight)
    return multiply_matrices(inputs, weight if cast_weight is None else cast_weight)


def _is_sparse_enough(matrix: Tensor, multiply_count: int) -> bool:
    min_count, max_density = SPARSE_LIMITS.get(matrix.dtype, (torch.inf, 0))
    if multiply_count < min_count or (matrix.dtype == torch.bfloat16 and has_amx()):
        return False
    rows = matrix.detach() if matrix.is_contiguous() else matrix.detach().T
    sample = rows[:: max(1, len(rows) // 8)].view(INTEGER_DTYPES[matrix.element_size()]).numpy()
    # NumPy counts ten times as fast as PyTorch.
    return bool(np.count_nonzero(sample) <= max_density * sample.size)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, cast_weight: Tensor | None) -> Tensor:
        weight = weight.to(inputs.dtype) if cast_weight is None else cast_weight
        ctx.save_for_backward(inputs, weight)
        return multiply_matrices(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # A higher derivative needs differentiable operations.
            return gradient @ weight.T, inputs.T @ gradient, None
        needs_inputs, needs_weight, _ = ctx.needs_input_grad
        return (
            multiply_matrices(gradient, weight.T) if needs_inputs else None,
            multiply_matrices(inputs.T, gradient) if needs_weight else None,
            None,
        )
