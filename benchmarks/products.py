"""Records a job's matrix products, to time its dense arithmetic without any other work."""

from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from measuring import Job, time_interleaved
from torch.utils._python_dispatch import TorchDispatchMode

from fwdfwd.kernels import products

MATMUL_OPERATORS = {"mm", "bmm", "addmm", "addmm_", "baddbmm_"}


class MatmulSpec(NamedTuple):
    left_shape: tuple[int, ...]
    right_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class MatmulRecorder(TorchDispatchMode):
    """Records each matrix product, and each convolution as the equivalent im2col product."""

    def __init__(self) -> None:
        super().__init__()
        self.specs: list[MatmulSpec] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if name in MATMUL_OPERATORS:
            left, right = args[-2:]
            self.specs.append(MatmulSpec(left.shape, right.shape, left.dtype, left.device))
        elif name == "convolution":
            filter_shape = args[1].shape
            patch_size = filter_shape[1:].numel()
            left_shape = (result[:, 0].numel(), patch_size)
            right_shape = (patch_size, filter_shape[0])
            self.specs.append(MatmulSpec(left_shape, right_shape, result.dtype, result.device))
        return result


def extract_matmuls(job: Job) -> Job:
    """Run `job` once, and return a job that repeats its products with the fastest dense kernels."""
    # The recorder cannot see the products in the sparse and oneDNN kernels.
    disable_kernels = patch.multiple(
        products, SPARSE_LIMITS={}, MIN_ONEDNN_MULTIPLICATIONS=torch.inf
    )
    with disable_kernels, MatmulRecorder() as recorder:
        job()
    kernels = {spec: _select_fastest_kernel(spec) for spec in set(recorder.specs)}
    matmuls = [kernels[spec] for spec in recorder.specs]

    def run_matmuls() -> None:
        for matmul in matmuls:
            matmul()

    return run_matmuls


def _select_fastest_kernel(spec: MatmulSpec) -> Job:
    left = torch.rand(spec.left_shape, device=spec.device).to(spec.dtype)
    right = torch.rand(spec.right_shape, device=spec.device).to(spec.dtype)
    candidates = [
        partial(torch.matmul, left, right),
        partial(torch.matmul, left, right.mT.contiguous().mT),
    ]
    if (
        left.is_cpu
        and left.ndim == 2
        and left.numel()
        and spec.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    ):
        candidates.append(
            partial(torch.ops.mkldnn._linear_pointwise, left, right.T, None, "none", [], "")
        )
    seconds = time_interleaved(candidates, 3)
    return candidates[seconds.index(min(seconds))]
