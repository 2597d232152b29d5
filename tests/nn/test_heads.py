import pytest
import torch
from torch import nn

from fwdfwd.nn import LocalSequential


def get_head_channels(block, example):
    model = LocalSequential(block, num_classes=3, example_input=example)
    modules = model.layers[0].head.modules()
    return [module.out_channels for module in modules if isinstance(module, nn.Conv2d)]


@pytest.mark.parametrize(
    ("conv_count", "side", "expected"),
    [(3, 32, [16, 32, 64]), (2, 32, [8]), (2, 16, [16, 32]), (1, 4, [])],
)
def test_the_default_head_is_a_pyramid_if_that_costs_at_most_half_of_the_block(
    conv_count, side, expected
):
    # Each level of the pyramid costs half as much as one of the block's convolutions.
    block = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(conv_count)))
    assert get_head_channels(block, torch.zeros(2, 8, side, side)) == expected
