"""Image augmentation, and the inference of an image's layout."""

import numpy as np
import pytest
import torch
from helpers import make_blobs, make_stripes, train_small

from fwdfwd import SettingsError
from fwdfwd.core import rng
from fwdfwd.core.image_shape import ImageShape
from fwdfwd.data.preprocessing.augmentation import Augmentation


def augment_images(x, **options):
    augment = Augmentation(ImageShape.infer(x.shape[1:]), **options)
    return augment(x, rng.make_generator(0, "test")).view(x.shape)


@pytest.mark.parametrize(
    "options", [{"warp": 0.1}, {"shift": 0.3}, {"flip": True}, {"cutout": 0.5}]
)
def test_transform_is_independent_per_image_and_shared_by_channels(options):
    images = torch.from_numpy(make_blobs(1, (7, 9))[0]).repeat(20, 1, 1)
    assert len(augment_images(images, **options).unique(dim=0)) > 1
    assert len(images.unique(dim=0)) == 1
    for axis in 1, 3:
        coloured = augment_images(torch.stack([images] * 3, axis), **options)
        torch.testing.assert_close(coloured.select(axis, 2), augment_images(images, **options))


def test_warp_near_zero_is_the_identity():
    images = torch.from_numpy(make_blobs(5, (7, 9))[0])
    torch.testing.assert_close(augment_images(images, warp=1e-7), images, atol=1e-4, rtol=0)


def test_shift_and_flip_reach_every_position_in_range():
    images = torch.zeros(600, 10, 20, dtype=torch.uint8)
    images[:, 5, 4] = 255
    positions = {
        tuple(dot[1:]) for dot in augment_images(images, shift=0.1, flip=True).nonzero().tolist()
    }
    assert positions == {(y, x) for y in (4, 5, 6) for x in (*range(2, 7), *range(13, 18))}


def test_cutout_spans_a_fraction_of_each_side():
    images = torch.rand(200, 10, 20, generator=rng.make_generator(0, "images"))
    is_cut = augment_images(images, cutout=0.4) != images
    assert (is_cut.any(2).sum(1).max(), is_cut.any(1).sum(1).max()) == (4, 8)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 5, 7), (5, 7, 1, False)),
        ((3, 5, 7), (5, 7, 3, True)),
        ((5, 7, 3), (5, 7, 3, False)),
        ((8, 8, 13), (8, 8, 13, False)),
        ((200, 16, 16), (16, 16, 200, True)),
    ],
)
def test_channel_axis_is_inferred_from_the_shape(shape, expected):
    assert ImageShape.infer(shape) == expected


def test_ambiguous_shape_requires_channel_axis():
    data = make_blobs(60, (6, 8, 10))
    with pytest.raises(SettingsError, match=r"6 channels or 10\. Set channel_axis"):
        train_small(data, recipe="conv")
    for axis, channels in ("first", 6), ("last", 10):
        run = train_small(data, recipe="conv", channel_axis=axis, epochs=1, widths=[4], min_steps=0)
        assert run.model.network.layers[0].picture.channels == channels


def test_auto_flip_is_enabled_only_if_mirroring_preserves_the_class():
    x, y = make_stripes(600)
    symmetric = x[y < 2], y[y < 2]
    shuffled = x, np.random.default_rng(0).permutation(y)
    mirrored = np.concatenate([x, x[y == 2, :, ::-1]]), np.concatenate([y, y[y == 2] + 1])
    runs = [
        train_small(data, recipe="conv", epochs=1, widths=[4], min_steps=0)
        for data in (symmetric, mirrored, shuffled)
    ]
    assert [run.settings.flip for run in runs] == [True, False, False]
