"""The closed-form gradients of a ReLU `LabelConv` on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fwdfwd.kernels import pooling, winograd
from fwdfwd.kernels.label_goodness import compute_label_gradients
from fwdfwd.methods.sequential import LayerResult
from fwdfwd.nn.conv import LabelConv

# With fewer channels, Winograd's transforms cost more than the products that they save.
MIN_WINOGRAD_CHANNELS = 32
CHUNK_VALUES = 1 << 20


class DirectConvolution:
    """Convolves chunks of images, and accumulates the gradient of the weight over them."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.total = torch.zeros_like(weight)

    def convolve(self, images: Tensor) -> Tensor:
        """Map `images` (rows, height, width, channels) to (rows, height, width, units)."""
        padded = F.pad(images, (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5)
        self.patches = patches.reshape(-1, len(self.weight))
        return (self.patches @ self.weight).view(*images.shape[:3], -1)

    def accumulate_gradient(self, output_gradient: Tensor) -> None:
        """Add the term for the chunk that was convolved last."""
        self.total.addmm_(self.patches.T, output_gradient.flatten(0, 2))

    def get_gradient(self) -> Tensor:
        return self.total


class WinogradConvolution(DirectConvolution):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(winograd.transform_filters(weight))

    def convolve(self, images: Tensor) -> Tensor:
        self.patches = winograd.transform_tiles(images, winograd.INPUT_TRANSFORM)
        return winograd.assemble_outputs(self.patches @ self.weight, *images.shape[1:3])

    def accumulate_gradient(self, output_gradient: Tensor) -> None:
        self.total.baddbmm_(
            self.patches.mT, winograd.transform_tiles(output_gradient, winograd.GRADIENT_TRANSFORM)
        )

    def get_gradient(self) -> Tensor:
        return winograd.assemble_weight_gradient(self.total)


def compute_conv_gradients(
    layer: LabelConv, inputs: Tensor, targets: Tensor, sharpness: float
) -> LayerResult:
    """Run the forward and the backward pass a few rows at a time, while they are in the cache.

    Args:
        layer: A built-in ReLU layer.
        inputs: Flat images, (rows, size).
        targets: Probabilities, (rows, classes).
        sharpness: The factor from goodness to logits.
    """
    shape = layer.picture
    window = layer.pooling, layer.cell
    images = shape.to_planes(layer.normalise(inputs)).movedim(1, 3).contiguous()
    uses_winograd = shape.channels >= MIN_WINOGRAD_CHANNELS
    convolution_class = WinogradConvolution if uses_winograd else DirectConvolution
    convolution = convolution_class(layer.weight.to(inputs.dtype))
    outputs = inputs.new_empty(len(inputs), layer.output_size)
    loss = targets.new_zeros(())
    bias_gradient = torch.zeros_like(layer.bias)
    label_gradient = torch.zeros_like(layer.label_bias)
    chunk_rows = max(1, CHUNK_VALUES // (shape.height * shape.width * layer.width))
    chunk_count = -(-len(inputs) // chunk_rows)
    chunks = (tensor.chunk(chunk_count) for tensor in (images, targets, outputs))
    for chunk_images, chunk_targets, chunk_outputs in zip(*chunks, strict=True):
        preactivations = convolution.convolve(chunk_images)
        if layer.shortcut:
            preactivations.add_(chunk_images)
        activations, summary, max_indices = pooling.pool_activations(
            preactivations, layer.bias, *window
        )
        chunk_outputs.copy_(activations.flatten(1))
        losses, summary_gradient, chunk_label_gradient = compute_label_gradients(
            summary.flatten(1), layer.label_bias, chunk_targets, sharpness, len(inputs)
        )
        summary_gradient = summary_gradient.view_as(summary)
        # This overwrites the pre-activations with their gradient.
        bias_gradient += pooling.backpropagate_pooling(
            summary_gradient, max_indices, *window, preactivations
        )
        convolution.accumulate_gradient(preactivations)
        loss += losses.sum() / len(inputs)
        label_gradient += chunk_label_gradient
    return LayerResult(loss, (convolution.get_gradient(), bias_gradient, label_gradient), outputs)
