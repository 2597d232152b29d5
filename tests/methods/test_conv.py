import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import copy_state, make_blobs, make_reviews, make_stripes, states_equal, train_small

import fwdfwd
from fwdfwd import SettingsError, nn
from fwdfwd.config.validation import resolve_settings

CONV_SETTINGS = {"recipe": "conv", "widths": [8, 12], "epochs": 12, "learning_rate": 0.02}


@pytest.mark.parametrize("shape", [(8, 8), (7, 13, 3), (9, 9, 11), (40, 35)])
def test_any_size_and_channel_count_is_learned(shape):
    run = train_small(make_stripes(shape=shape), **CONV_SETTINGS)
    assert run.summary.test_error < 5
    assert len(run.summary.layers) == 2


@pytest.mark.parametrize(
    "overrides",
    [
        {"scores": "linear"},
        {"scores": "channels"},
        {"shortcuts": True, "widths": [8, 8, 8]},
        {"method": "backprop"},
        {"activation": "gelu", "optimizer": "adam"},
    ],
)
def test_each_variant_learns_and_loads(overrides):
    run = train_small(make_stripes(), **CONV_SETTINGS | overrides)
    x, _ = make_stripes(9, seed=1)
    assert run.summary.test_error < 5
    assert np.array_equal(fwdfwd.load(run.path, device="cpu").scores(x), run.scores(x))
    assert np.allclose(run.scores(x[4:5]), run.scores(x)[4:5], atol=1e-4)


def test_a_layer_is_an_ordinary_convolution_with_channels_first_or_last():
    images = torch.randn(4, 3, 5, 6)
    first = nn.Conv(nn.ImageShape(5, 6, 3, channels_first=True), 7, 2, normalise="none")
    last = nn.Conv(nn.ImageShape(5, 6, 3, channels_first=False), 7, 2, normalise="none")
    last.load_state_dict(first.state_dict())
    filters = first.weight.view(3, 3, 3, 7).permute(3, 2, 0, 1)
    expected = F.max_pool2d(F.conv2d(images, filters, padding=1), 2, ceil_mode=True).relu()
    for layer, x in (first, images), (last, images.movedim(1, 3)):
        torch.testing.assert_close(layer(x.flatten(1)), expected.movedim(1, 3).flatten(1))


def test_only_the_linear_scores_are_a_linear_classifier():
    def measure_curvature(layer_class):
        torch.manual_seed(0)
        layer = layer_class(nn.ImageShape(4, 4), 8, 2)
        z = torch.rand(2, 128)
        margins = layer.compute_scores(torch.cat([z, z.mean(0)[None]])).diff().detach()
        return float((margins[:2].mean() - margins[2]).abs())

    assert measure_curvature(nn.LinearConv) < 1e-6
    assert measure_curvature(nn.LabelConv) > 1e-4


@pytest.mark.parametrize("side", [2, 8, 28, 32, 64, 300])
@pytest.mark.parametrize("depth", [1, 2, 6, 16])
def test_automatic_pooling_ends_near_the_grid(side, depth):
    settings = resolve_settings({"layer": "conv", "widths": [8] * depth})
    for factor in settings.get_pooling_sizes(nn.ImageShape(side, side)):
        side = -(-side // factor)
    assert 2 <= side <= 4


def test_the_estimator_trains_the_same_network_as_train_and_names_its_features():
    x, y = make_stripes()
    model = fwdfwd.FFClassifier("conv", widths=[8, 12], epochs=2, device="cpu", random_state=0)
    run = fwdfwd.train(
        (x, y), test=make_stripes(9, seed=1), device="cpu", recipe="conv", widths=[8, 12], epochs=2
    )
    assert states_equal(copy_state(model.fit(x, y).model_), copy_state(run.model))
    assert model.transform(x[:3]).shape == (3, len(model.get_feature_names_out())) == (3, 16 * 20)


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (make_blobs(shape=(16,)), {}, "layer=conv needs images"),
        (make_reviews(), {}, "layer=conv needs images, and this is text"),
        (make_blobs(), {"components": 4}, "needs every pixel"),
        (make_blobs(), {"pooling": [2]}, "1 values for 2 layers"),
        (make_blobs(), {"method": "two-pass"}, "two-pass method does not support layer=conv"),
        (make_blobs(), {"scores": "channels", "widths": [2]}, "needs a channel"),
        (make_blobs(), {"recipe": "fast", "grid": 2}, "the layers are dense"),
    ],
)
def test_invalid_settings_are_rejected(data, overrides, message):
    with pytest.raises(SettingsError, match=message):
        train_small(data, **{"recipe": "conv"} | overrides)
