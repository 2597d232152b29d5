"""Compiles loops with Numba, and runs them on PyTorch's thread pool.

Numba's `prange` would start a second thread pool, which ignores `torch.set_num_threads` and
depends on the system's libraries, and its loops take longer to compile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numba
import torch
from numpy.typing import NDArray

from fwdfwd.kernels.numba_cache import enable_disk_cache
from fwdfwd.kernels.private_api import run_in_parallel

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def compile_function(function: Function) -> Function:
    """Compile a function of NumPy arrays on its first call, and cache the result on disk."""
    dispatcher = numba.njit(nogil=True, fastmath=FAST_MATH, error_model="numpy")(function)
    enable_disk_cache(dispatcher)
    return dispatcher


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a loop over independent tasks, to run in parallel.

    Args:
        function: Called as `function(*arguments, task_start, task_stop)`. A tensor arrives as an
            array, and a bfloat16 tensor as uint16, for `decode_float` and `encode_float`.

    Returns:
        A function of `(task_count, *arguments)`.
    """
    dispatcher = compile_function(function)

    def run_kernel(task_count: int, *arguments: object) -> None:
        converted = [_to_array(a) if isinstance(a, torch.Tensor) else a for a in arguments]
        run_tasks = partial(dispatcher, *converted)
        # Compile here. The callback then runs no Python code, in which a Ctrl-C would be lost.
        run_tasks(0, 0)
        run_in_parallel(run_tasks, task_count)

    return run_kernel


def _to_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
