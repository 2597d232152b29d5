"""The ensemble method, and what the recipe `tables` adds: ramps and stopping on validation rows."""

import numpy as np
import pytest
import torch
from helpers import copy_state, make_batch, make_method, run_steps, states_equal, train_until_step
from hypothesis import given
from hypothesis import strategies as st

import fwdfwd
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.batches import Batch
from fwdfwd.data.preprocessing.ramps import Ramps
from fwdfwd.tasks.regression import Regression
from fwdfwd.training.best_state import BestState, list_compared_epochs
from fwdfwd.training.setup import build_method, build_model, get_model_spec

SMALL = {"widths": [32, 32], "member_width": 16, "device": "cpu"}


def make_steps(row_count, seed=0, noise=0.0):
    """The class alternates along the first of four columns, and is random for some rows."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(size=(row_count, 4))
    y = (8 * x[:, 0]).astype(int) % 2
    return x, np.where(
        generator.random(row_count) < noise, generator.integers(2, size=row_count), y
    )


@pytest.mark.parametrize("activation", ["relu", "silu", torch.nn.PReLU()])
@pytest.mark.parametrize("is_regression", [False, True])
def test_gradients_equal_those_of_autograd(activation, is_regression):
    inputs, labels = make_batch(inputs=17)
    task = fwdfwd.tasks.create_task(range(3))
    values = {"method": "ensemble", "widths": [12], "member_width": 4, "bins": [3, 0, 2]}
    if is_regression:
        targets = inputs[:, :2].double().numpy()
        task = Regression.fit(targets, [], 8)
        labels = task.encode_targets(targets)
        values["target_bins"] = 8
    settings = resolve_settings(values, {"activation": activation})
    model = build_model(settings, (12,), task)
    method = build_method(settings, model.network, get_model_spec(settings, model))
    layer = model.network.layers[0]
    layer.source_scale.data.uniform_(0.5, 2, generator=torch.Generator().manual_seed(0))
    targets = method.prepare_inputs(Batch(inputs, labels), method.state).targets

    members = layer.summarise(layer.project(inputs)).unflatten(1, (3, 4))
    logits = torch.einsum("rmu,mcu->rmc", members, layer.head) + layer.head_bias[:, :, 0]
    torch.testing.assert_close(logits.mean(1), model.network(inputs))
    groups = task.group_count, -1
    probabilities = logits.unflatten(2, groups).softmax(3)
    expected_targets = targets.unflatten(1, groups)[:, None]
    expected = -(expected_targets * probabilities.log()).sum(3).mean()
    if is_regression:
        errors = ((probabilities - expected_targets) * task.get_error_weights()).sum(3)
        expected = expected + settings.squared_error * errors.square().mean()
    with torch.no_grad():
        loss, gradients, _ = method.compute_gradients(layer, inputs, targets)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, list(layer.parameters())))


def test_a_layer_does_not_depend_on_later_layers():
    shallow = make_method("ensemble", widths=[16, 16])
    deep = make_method("ensemble", widths=[16, 16, 8])
    initial_state = copy_state(deep.network.layers[1])
    for method in shallow, deep:
        run_steps(method, range(3))
    for first, second in zip(shallow.network.layers, deep.network.layers, strict=False):
        assert states_equal(first.state_dict(), second.state_dict())
    assert not states_equal(initial_state, deep.network.layers[1].state_dict())


@given(st.lists(st.floats(-100, 100, width=32), min_size=1, max_size=40), st.integers(2, 9))
def test_ramps_are_finite_centred_and_monotonic(values, bin_count):
    column = torch.tensor(sorted(values))[:, None]
    ramps = Ramps([bin_count])
    ramps.fit(column)
    outputs = ramps(column)[:, 1:]
    assert outputs.shape == (len(values), bin_count)
    assert (outputs.diff(dim=0) >= 0).all()
    assert outputs.mean(0).abs().max() < 1e-5


def test_ramps_learn_steps_that_a_plain_column_does_not():
    options = {"test": make_steps(300, 1), "epochs": 12, **SMALL}
    assert fwdfwd.train(make_steps(1200), **options).summary.test_error < 10
    assert fwdfwd.train(make_steps(1200), bins=0, **options).summary.test_error > 20


def test_best_state_ignores_a_later_state_only_if_it_is_clearly_worse():
    state = {"weight": torch.zeros(())}
    best = BestState(state, 100, tolerance=1)
    noise = torch.tensor([-0.1, 0.1] * 50, dtype=torch.float64)
    for value, losses, expected in [
        (1, 1 + 0 * noise, 1),
        (2, 1.005 + noise, 2),
        (3, 1.1 + noise, 2),
    ]:
        best.update({"weight": torch.tensor(value)}, losses)
        best.restore(state)
        assert state["weight"] == expected
    assert all(max(list_compared_epochs(count)) == count - 1 for count in range(1, 300))


def test_training_ends_with_an_earlier_state_on_noisy_labels_and_resumes_exactly():
    data = make_steps(600, noise=0.6)
    options = {"test": make_steps(400, 1), "epochs": 60, "validation": 0.5, **SMALL}
    run = fwdfwd.train(data, **options)
    overfitted = fwdfwd.train(data, keep_best=False, **options)
    assert run.summary.test_log_loss < overfitted.summary.test_log_loss
    path = train_until_step(100, fwdfwd.train, data, **options)
    resumed = fwdfwd.resume(path, data=data, test=options["test"])
    assert states_equal(resumed.model.state_dict(), run.model.state_dict())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "tables"),
        ({"widths": [20], "bins": 4}, "tables"),
        ({"sharpness": 4}, "fast"),
        ({"method": "backprop"}, "fast"),
    ],
)
def test_the_default_recipe_of_a_table_has_the_given_settings(overrides, expected):
    run = fwdfwd.train(make_steps(60), epochs=1, device="cpu", **overrides)
    assert run.manifest.recipe == expected
