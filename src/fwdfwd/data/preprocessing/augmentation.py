"""Random transforms of training images, drawn independently for each image."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fwdfwd.core.image_shape import ImageShape

WARP_TRANSLATION_SCALE = 0.7  # Relative to a warp's rotation, shear and scaling.


class Augmentation(NamedTuple):
    """Applies shifts and flips, then a warp, and then a cutout. A value of 0 disables each.

    Attributes:
        image_shape: The layout of a row.
        warp: The standard deviation of the entries of a random affine transform.
        shift: The largest translation, as a fraction of each side.
        flip: Whether half of the images are mirrored horizontally.
        cutout: The size of an erased rectangle, as a fraction of each side.
    """

    image_shape: ImageShape
    warp: float = 0.0
    shift: float = 0.0
    flip: bool = False
    cutout: float = 0.0

    def __call__(self, raw: Tensor, generator: torch.Generator) -> Tensor:
        """Transform `raw` (rows, ...), and return flat rows in the same layout."""
        images = self.image_shape.to_planes(raw)
        if self.shift or self.flip:
            images = shift_and_flip(images, self.shift, self.flip, generator)
        if self.warp:
            images = warp_images(images, self.warp, generator)
        if self.cutout:
            images = apply_cutout(images, self.cutout, generator)
        return self.image_shape.flatten(images)


def shift_and_flip(images: Tensor, shift: float, flip: bool, generator: torch.Generator) -> Tensor:
    """Translate `images` (rows, channels, height, width) by whole pixels, replicating the edge.

    `shift` and `flip` are those of `Augmentation`.
    """
    row_count, channel_count, height, width = images.shape
    device = images.device

    def draw_source_indices(size: int) -> Tensor:
        limit = round(shift * size)
        offsets = torch.randint(
            -limit, limit + 1, (row_count, 1), generator=generator, device=device
        )
        return (torch.arange(size, device=device) + offsets).clamp_(0, size - 1)

    y_indices = draw_source_indices(height)
    x_indices = draw_source_indices(width)
    if flip:
        is_unflipped = torch.rand(row_count, 1, generator=generator, device=device) < 0.5
        x_indices = x_indices.where(is_unflipped, x_indices.flip(1))
    indices = (y_indices[:, :, None] * width + x_indices[:, None]).view(row_count, 1, -1)
    return images.flatten(2).gather(2, indices.expand(-1, channel_count, -1)).view(images.shape)


def warp_images(images: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Apply a random affine transform to each of `images` (rows, channels, height, width).

    It is the identity plus noise of standard deviation `strength`, in coordinates from −1 to 1.
    """
    row_count, _, height, width = images.shape
    device = images.device
    transforms = torch.randn(row_count, 2, 3, generator=generator, device=device) * strength
    transforms[..., 2] *= WARP_TRANSLATION_SCALE
    transforms += torch.eye(2, 3, device=device)
    # One matrix product for the whole batch, where `affine_grid` would compute one per image.
    identity = torch.eye(3, device=device)
    coordinates = F.affine_grid(identity[None, :2], [1, 1, height, width], align_corners=False)
    grid = transforms.view(-1, 3) @ F.pad(coordinates.view(-1, 2), (0, 1), value=1.0).T
    grid = grid.view(row_count, 2, height, width).movedim(1, -1)
    images = images.to(grid.dtype, memory_format=torch.contiguous_format)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def apply_cutout(images: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Fill a rectangle in each of `images` (rows, channels, height, width) with its mean colour.

    The rectangle spans `fraction` of each side, and is clipped at the edges.
    """
    row_count, _, height, width = images.shape
    device = images.device

    def draw_interval_mask(size: int) -> Tensor:
        centres = torch.rand(row_count, 1, generator=generator, device=device) * size
        return (torch.arange(size, device=device) + 0.5 - centres).abs() < fraction * size / 2

    mask = draw_interval_mask(height)[:, None, :, None] & draw_interval_mask(width)[:, None, None]
    return torch.where(mask, images.float().mean((2, 3), keepdim=True), images)
