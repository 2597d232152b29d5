"""Stock models as lists of blocks. Run this file, or pass it to the command:

fwdfwd train --recipe blocks --plugin examples/models.py --set blocks=resnet18
"""

import torch
from torch import nn

import fwdfwd


class ResidualBlock(nn.Module):
    def __init__(self, input_channels, channels, stride):
        super().__init__()
        self.residual = nn.Sequential(
            nn.Conv2d(input_channels, channels, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )
        self.shortcut = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(input_channels, channels, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(channels))

    def forward(self, inputs):
        return torch.relu(self.residual(inputs) + self.shortcut(inputs))


class PatchEmbedding(nn.Module):
    def __init__(self, input_shape, width, patch_size):
        super().__init__()
        channels, rows, columns = input_shape
        self.projection = nn.Conv2d(channels, width, patch_size, patch_size)
        token_count = (rows // patch_size) * (columns // patch_size)
        self.positions = nn.Parameter(0.2 * torch.randn(token_count, width))

    def forward(self, images):
        return self.projection(images).flatten(2).transpose(1, 2) + self.positions


def resnet18(input_shape, width=32, block_count=4):
    """ResNet-18 for small images, as 4 or 8 blocks. Its usual width is 64."""
    units = [ResidualBlock(width, width, 1), ResidualBlock(width, width, 1)]
    for channels in 2 * width, 4 * width, 8 * width:
        units += [ResidualBlock(channels // 2, channels, 2), ResidualBlock(channels, channels, 1)]
    stem = nn.Conv2d(input_shape[0], width, 3, padding=1, bias=False)
    units[0] = nn.Sequential(stem, nn.BatchNorm2d(width), nn.ReLU(inplace=True), units[0])
    size = len(units) // block_count
    return [nn.Sequential(*units[start : start + size]) for start in range(0, len(units), size)]


def transformer(input_shape, width=128, patch_size=4):
    """Four stock encoder layers. The first block also embeds the patches."""
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(4)]
    blocks[0] = nn.Sequential(PatchEmbedding(input_shape, width, patch_size), blocks[0])
    return blocks


if __name__ == "__main__":
    run = fwdfwd.train("digits", blocks=resnet18((1, 8, 8), width=8), epochs=5)
    print(f"Test error: {run.summary.test_error:.2f}%")
