"""Negative samples: wrong labels, which are never a row's own, or mixtures of two rows."""

import torch
from torch import Tensor

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.nn.goodness import unit_length

BLUR = (
    1 / 14
)  # As a fraction of a side. At 28 pixels, this is eight of Hinton's blurs with [¼, ½, ¼].


def random_negatives(
    labels: Tensor, classes: int, generator: torch.Generator | None = None
) -> Tensor:
    """Draw each wrong label uniformly."""
    shift = torch.randint(1, classes, labels.shape, generator=generator, device=labels.device)
    return (labels + shift) % classes


def hard_negatives(
    labels: Tensor, logits: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Draw each wrong label from softmax(logits), with the true class masked."""
    # Gumbel-max sampling, which works even if the other classes' probabilities underflow.
    gumbel = -torch.empty_like(logits).exponential_(generator=generator).log()
    return (logits + gumbel).scatter(1, labels[:, None], -torch.inf).argmax(1)


def hybrid_negatives(
    x: Tensor, picture: ImageShape, generator: torch.Generator | None = None
) -> Tensor:
    """Mix each image with the previous one, through a mask of large random blobs."""

    def make_blur_matrix(side: int) -> Tensor:
        positions = torch.arange(side, device=x.device) / (BLUR * side)
        return (positions[:, None] - positions).square().mul(-0.5).exp().hardshrink(1e-6)

    noise = torch.randn(len(x), picture.height, picture.width, generator=generator, device=x.device)
    mask = make_blur_matrix(picture.height) @ noise @ make_blur_matrix(picture.width) > 0
    images = picture.to_planes(x)
    return picture.flatten(images.where(mask[:, None], images.roll(1, 0)))


def self_contrast(x: Tensor) -> Tensor:
    """Add each row to the previous one. The sum keeps the row's length, to hide that it is one."""
    return unit_length(x + x.roll(1, 0)) * x.norm(dim=1, keepdim=True)
