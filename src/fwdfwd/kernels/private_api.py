"""Every private PyTorch function that a kernel calls, each with a public fallback.

The functions are looked up once, so a PyTorch release that removes one costs only speed.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

# PyTorch also passes a context pointer, which C's calling convention lets the callback omit.
_ParallelCallback = ctypes.CFUNCTYPE(None, c_int64, c_int64)


def _find_parallel_for() -> Any:
    """Return `torch_parallel_for`, or None. The symbol is stable, but its library's path is not."""
    library_paths = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd][oyl]*")
    try:
        function = ctypes.CDLL(str(next(library_paths))).torch_parallel_for
    except (StopIteration, OSError, AttributeError):
        return None
    function.argtypes = [c_int64, c_int64, c_int64, _ParallelCallback, c_void_p]
    return function


_parallel_for = _find_parallel_for()
# The public optimizer functions run the same kernels, after 10 to 40 µs of argument checks. That
# is up to a fifth of a small network's step.
_fused_adamw = getattr(torch, "_fused_adamw_", None)
_fused_sgd = getattr(torch, "_fused_sgd_", None)
_int_mm = getattr(torch, "_int_mm", None)
_onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def run_in_parallel(run_tasks: Callable[[int, int], None], task_count: int) -> None:
    """Call `run_tasks(start, stop)` on PyTorch's threads, for ranges that cover `task_count` tasks.

    The fallback runs every task on the calling thread.
    """
    if not _parallel_for:
        run_tasks(0, task_count)
    elif status := _parallel_for(0, task_count, 1, _ParallelCallback(run_tasks), None):
        raise RuntimeError(f"torch_parallel_for failed with status {status}.")


def apply_fused_adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    step_count: Tensor,
    **options: Any,
) -> None:
    """Update `parameters` and their moments in place.

    Args:
        parameters: Contiguous tensors.
        gradients: One for each parameter, of its shape and dtype.
        means: The first moments.
        squares: The second moments.
        step_count: A scalar that counts the updates, including this one.
        options: `lr`, `beta1`, `beta2`, `weight_decay` and `eps`.
    """
    tensors = parameters, gradients, means, squares
    options |= {"amsgrad": False, "maximize": False}
    if _fused_adamw:
        _fused_adamw(*tensors, [], [step_count] * len(parameters), **options)
        return
    counters = [step_count - 1 for _ in parameters]  # `adam` increments each of them.
    adam(*tensors, [], counters, fused=True, decoupled_weight_decay=True, **options)


def apply_fused_sgd(
    parameters: list[Tensor], gradients: list[Tensor], means: list[Any], **options: Any
) -> None:
    """Update `parameters` and their momentum buffers `means` in place.

    The `options` are `lr`, `momentum`, `dampening` and `weight_decay`.
    """
    options |= {"nesterov": False, "maximize": False}
    if _fused_sgd:
        _fused_sgd(parameters, gradients, means, is_first_step=False, **options)
    else:
        sgd(parameters, gradients, means, fused=True, **options)


def multiply_integers(left: Tensor, right: Tensor) -> Tensor:
    """Return the int32 product of two int8 matrices."""
    return _int_mm(left, right) if _int_mm else left.int() @ right.int()


def multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Return the product of two float32 matrices, through oneDNN in place of MKL.

    The fallback is PyTorch's default product, which may round differently.
    """
    if _onednn_linear:
        return _onednn_linear(left, right.T, None, "none", [], "")
    return left @ right
