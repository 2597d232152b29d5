"""A 3×3 convolution that is deterministic on CUDA, and never rounds float32 to TF32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve(images: Tensor, filters: Tensor) -> Tensor:
    """Convolve with a padding of 1.

    Args:
        images: Shape (rows, channels, height, width).
        filters: Shape (output channels, channels, 3, 3).

    Returns:
        Shape (rows, output channels, height, width).
    """
    if images.is_cuda and not torch.compiler.is_compiling():
        return _ExactConvolution.apply(images, filters)
    return F.conv2d(images, filters, padding=1)


@contextmanager
def use_exact_cudnn() -> Iterator[None]:
    """cuDNN's options are global to the process, so the caller's values are restored."""
    cudnn: Any = torch.backends.cudnn
    previous = cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision
    cudnn.deterministic = True
    cudnn.benchmark = False
    cudnn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision = previous


class _ExactConvolution(torch.autograd.Function):
    """The backward pass reads cuDNN's options again, so it needs its own context."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(images, filters)
        with use_exact_cudnn():
            return F.conv2d(images, filters, padding=1)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        images, filters = (tensor.to(output_gradient.dtype) for tensor in ctx.saved_tensors)
        with use_exact_cudnn():
            gradients = torch.ops.aten.convolution_backward(
                output_gradient,
                images,
                filters,
                bias_sizes=None,
                stride=[1, 1],
                padding=[1, 1],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=1,
                output_mask=[*ctx.needs_input_grad, False],
            )
        return gradients[:2]
