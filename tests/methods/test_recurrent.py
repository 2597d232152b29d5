import pytest
import torch
from helpers import make_batch, make_blobs, make_method, train_small

from fwdfwd import SettingsError, nn


def compute_reference_goodness(network, x, label):
    """Return each layer's mean goodness, with every product computed at every step."""
    layers = network.layers
    one_hot = torch.eye(network.output_size)[[label] * len(x)]
    states = network.activities(x)
    goodness = [[] for _ in layers]
    for step in range(len(layers) - 1 + network.time_steps):
        previous = [state.detach() for state in (x, *states, one_hot)]
        for index, layer in enumerate(layers):
            below = layer.normalise(previous[index])
            above = nn.unit_rms(previous[index + 2])
            update = (below @ layer.weight + above @ layer.feedback + layer.bias).relu()
            states[index] = 0.3 * previous[index + 1] + 0.7 * update
            if step >= len(layers) - 1 - index:
                goodness[index].append(update.square().mean(1))
    return torch.stack([torch.stack(by_step).mean(0) for by_step in goodness])


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_goodness_follows_hintons_update_with_no_gradient_through_time(depth):
    network = make_method("recurrent", widths=[9, 8, 7][:depth]).network
    x, _ = make_batch()
    expected = torch.stack([compute_reference_goodness(network, x, label) for label in range(3)], 2)
    actual = network.compute_layer_scores(x)
    parameters = list(network.layers.parameters())
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(g.sum(), parameters) for g in (actual, expected))
    )


def test_the_first_layer_learns_the_label_from_above():
    run = train_small(recipe="recurrent", widths=[32, 32, 32], epochs=8, learning_rate=0.01)
    assert run.summary.inference == "goodness"
    assert max(layer.error for layer in run.summary.layers) < 5


def test_layerwise_training_and_early_exit_are_rejected():
    with pytest.raises(SettingsError, match="set order=together"):
        train_small(recipe="recurrent", order="layerwise")
    run = train_small(make_blobs(600), recipe="recurrent", validation=0.4)
    with pytest.raises(SettingsError, match="none can exit early"):
        run.predict(make_blobs()[0], early_exit=True)
