"""The built-in methods' update rules and settings."""

import numpy as np
import pytest
import torch
from helpers import (
    LOCAL_METHOD_CASES,
    METHOD_NAMES,
    copy_state,
    make_batch,
    make_method,
    run_steps,
    states_equal,
    train_small,
)

from fwdfwd import DivergenceError, nn
from fwdfwd.methods.base import FLUSH_INTERVAL
from fwdfwd.methods.shared.dropout import apply_dropout
from fwdfwd.methods.step_state import Progress, StepState

FEEDFORWARD_CASES = [name for name in LOCAL_METHOD_CASES if name != "recurrent"]
EXTRA_SETTINGS = {"every-layer": {"adversarial": 0.2}, "two-pass": {"peer_normalisation": 0.1}}


def compare_after_changing_layer_2(step_count, **values):
    """Return whether each layer is unaffected by the initial weights of the second."""
    methods = [make_method(**values) for _ in range(2)]
    next(methods[1].network.layers[1].parameters()).data.normal_()
    for method in methods:
        run_steps(method, range(step_count))
    pairs = zip(*(method.network.layers for method in methods), strict=True)
    return [states_equal(copy_state(first), copy_state(second)) for first, second in pairs]


@pytest.mark.parametrize("name", FEEDFORWARD_CASES)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_changing_a_later_layer_does_not_affect_earlier_layers(name, activation):
    values = LOCAL_METHOD_CASES[name] | EXTRA_SETTINGS.get(name, {})
    assert compare_after_changing_layer_2(10, activation=activation, **values) == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("name", LOCAL_METHOD_CASES)
def test_a_layers_goodness_has_a_gradient_for_that_layer_alone(name):
    network = make_method(**LOCAL_METHOD_CASES[name]).network
    x, _ = make_batch()
    for index in range(3):
        if "goodness" in network.modes:
            goodness = network.compute_layer_scores(x)[index]
        else:
            goodness = network.activities(x)[index]
        network.zero_grad()
        goodness.square().sum().backward()
        indices = {
            int(key.split(".")[1])
            for key, parameter in network.named_parameters()
            if parameter.grad is not None and parameter.grad.any()
        }
        assert indices == {index}


@pytest.mark.parametrize("values", [{}, {"layer": "conv"}, {"blocks": "dense"}], ids=str)
def test_backprops_gradient_crosses_layers(values):
    assert not any(compare_after_changing_layer_2(3, method="backprop", **values))


@pytest.mark.parametrize("name", ["every-layer", "two-pass", "recurrent", "conv label"])
def test_both_sides_of_a_numpy_black_box_learn(name):
    method = make_method(
        **LOCAL_METHOD_CASES[name], widths=[64, 64], learning_rate=0.01, sharpness=4
    )
    method.network.layers[1].normalise = lambda h: nn.unit_rms(
        torch.from_numpy(np.round(np.sqrt(h.numpy()) * 2))
    )
    losses = run_steps(method, range(80))
    assert (losses[-1][:2] < 0.5 * losses[0][:2]).all()


@pytest.mark.parametrize("name", [name for name in FEEDFORWARD_CASES if name != "blocks"])
def test_layerwise_trains_one_layer_at_a_time(name):
    method = make_method(**LOCAL_METHOD_CASES[name], order="layerwise")
    for index, steps in enumerate([range(4), range(4, 7), range(7, 10)]):
        before = [copy_state(layer) for layer in method.network.layers]
        run_steps(method, steps, step_count=10)
        after = [copy_state(layer) for layer in method.network.layers]
        assert [i for i in range(3) if not states_equal(before[i], after[i])] == [index]


def test_the_readout_has_its_own_learning_rate():
    method = make_method("two-pass", readout_learning_rate=0)
    readout = copy_state(method.network.readout)
    layers = copy_state(method.network.layers)
    run_steps(method, range(3))
    assert states_equal(readout, copy_state(method.network.readout))
    assert not states_equal(layers, copy_state(method.network.layers))


def test_a_two_pass_step_follows_hintons_update_rule():
    """δ⁺ = (1 − p⁺)h⁺ + 0.03(mean(m) − m), and δ⁻ = −p⁻h⁻."""
    values = {"optimizer": "sgd", "learning_rate": 0.005, "weight_decay": 0.002, "threshold": 1}
    method = make_method(
        "two-pass", classes=2, sharpness="width", peer_normalisation=0.06, **values
    )
    x, y = make_batch(classes=2)
    network = method.network
    weight = network.layers[0].weight.detach().clone()
    ascent = -0.001 * weight
    for labels, target in (y, 1), (1 - y, 0):
        inputs = nn.unit_rms(network.embed(x, labels))
        activations = (inputs @ weight).relu()
        probabilities = torch.sigmoid(activations.square().sum(1, keepdim=True) - 16)
        delta = (target - probabilities) * activations
        if target:
            means = 0.9 * 0.5 + 0.1 * activations.mean(0)
            delta += 0.03 * (means.mean() - means)
        ascent += inputs.T @ delta / len(x)
    method.run_step(make_batch(classes=2), Progress(0, 9))
    expected = 0.01 * 0.1 * ascent
    torch.testing.assert_close(network.layers[0].weight - weight, expected, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_tiny_moments_are_flushed_periodically(name):
    method = make_method(name)
    moments = [moment for key, moment in method.named_buffers() if ".mean_" in key]
    for step, expected in (FLUSH_INTERVAL - 2, True), (FLUSH_INTERVAL - 1, False):
        for moment in moments:
            moment.fill_(1e-35)
        method.start_step(Progress(step, 1000))
        method.finish_step(Progress(step, 1000))
        assert {bool(moment.any()) for moment in moments} == {expected}


@pytest.mark.parametrize("activation", nn.ACTIVATIONS)
@pytest.mark.parametrize("name", METHOD_NAMES)
def test_every_activation_learns(name, activation):
    method = make_method(name, activation=activation, widths=[32, 32], learning_rate=0.01)
    run_steps(method, range(100 if name == "recurrent" else 30))
    x, y = make_batch(seed=99, rows=60)
    assert (method.network(x).argmax(1) == y).float().mean() > 0.95


@pytest.mark.filterwarnings("ignore:.*bfloat16")
@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name != "ensemble"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_bfloat16_learns_with_float32_weights(method, activation, short_readout):
    options = {"precision": "bfloat16", "epochs": 4, "learning_rate": 0.01}
    run = train_small(method=method, activation=activation, **options)
    assert run.summary.test_error < 5
    assert {p.dtype for p in run.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("values", [{"threshold": 1}, {"threshold_schedule": {"to": 4}}])
def test_an_unreachable_threshold_warns_and_training_continues(values):
    with pytest.warns(UserWarning, match=r"threshold reaches [12] .* tanh stays below 1"):
        assert train_small(method="two-pass", activation="tanh", **values).summary.epochs == 2


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("decay", [0, 0.1])
def test_divergence_is_an_error(method, decay, short_readout):
    with pytest.raises(DivergenceError, match=r"diverged in epoch \d.*learning_rate"):
        train_small(method=method, learning_rate=1e9, weight_decay=decay)


def test_dropout_zeroes_its_rate_keeps_the_mean_and_depends_on_the_step():
    x = torch.ones(301, 333)
    state = StepState(0, x.device)
    dropped = apply_dropout(x, 0.25, 1, state)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([0.25] * 333, abs=0.12)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)
    for step in 1, 0:
        state.update(step, state.phase, {})
        assert dropped.equal(apply_dropout(x, 0.25, 1, state)) == (step == 0)


def test_a_factor_on_the_device_is_updated_in_place_and_is_not_truncated():
    state = StepState(0, torch.device("cpu"))
    state.on_device = True
    state.update(0, state.phase, {"threshold": 1})
    factor = state.factors["threshold"]
    state.update(1, state.phase, {"threshold": 1.5})
    assert factor == 1.5
