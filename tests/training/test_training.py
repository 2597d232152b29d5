"""`fwdfwd.train` as users call it."""

import numpy as np
import pytest
import torch
from helpers import (
    CLASSIFIER_RECIPES,
    METHOD_NAMES,
    copy_state,
    make_blobs,
    run_python,
    states_equal,
    train_small,
)

import fwdfwd
from fwdfwd import DataError, SettingsError
from fwdfwd.methods.step_state import Progress


def test_the_default_run_learns_digits_without_printing(capfd):
    state = torch.get_rng_state()
    run = fwdfwd.train()
    assert run.summary.test_error < 3
    assert run.summary.test_error == fwdfwd.load(run.path).evaluate("digits").error
    assert capfd.readouterr() == ("", "")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("recipe", CLASSIFIER_RECIPES)
def test_every_recipe_learns_digits(recipe):
    width = 32 if recipe in ("conv", "sequence") else 100
    epochs = {"paper-adam": 15, "paper-sgd": 30}.get(recipe, 8)
    # Its threshold of 10 takes thousands of steps to reach, and its readout rate suits wide layers.
    overrides = {"threshold": 0.1, "readout_learning_rate": 0.01} if recipe == "paper-adam" else {}
    run = fwdfwd.train(recipe=recipe, widths=[width] * 2, epochs=epochs, batch_size=50, **overrides)
    assert run.summary.test_error < 10


def test_both_modes_and_each_layer_are_reported():
    run = train_small(method="two-pass", epochs=20)
    x, y = make_blobs(90, seed=1)
    y[:9] = (y[:9] + 1) % 3
    evaluation = run.evaluate((x, y))
    assert evaluation.errors == {"readout": 10, "goodness": 10}
    for number, layer in enumerate(evaluation.layers, 1):
        goodness = run.scores(x, voters=[number])
        assert layer.error == pytest.approx(100 * np.mean(goodness.argmax(1) != y))
        assert layer.positive_goodness == pytest.approx(goodness[np.arange(90), y].mean(), rel=1e-5)
        assert layer.positive_goodness > layer.negative_goodness


@pytest.mark.parametrize("shape", [(4,), (3, 32, 32), (9, 7, 3)])
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_any_shape_trains_and_the_callers_array_is_unchanged(shape, recipe):
    x, y = make_blobs(200, shape, classes=5)
    original = x.copy()
    options = {"epochs": 40} if recipe == "paper" else {"epochs": 12, "learning_rate": 0.01}
    run = train_small((x, y), recipe=recipe, widths=[64, 64], **options)
    assert run.summary.test_error < 10
    assert np.array_equal(x, original)


@pytest.mark.parametrize("shape", [(16,), (4, 4)])
@pytest.mark.parametrize(("width", "scale"), [(100, 1e-3), (100, 1e6), (1000, 1)])
def test_defaults_suit_any_width_and_scale(shape, width, scale):
    x, y = make_blobs(shape=shape)
    assert train_small((x * scale, y), widths=[width] * 2, epochs=5).summary.test_error < 5


@pytest.mark.parametrize("recipe", ["fast", "pairwise", "backprop"])
def test_classes_that_differ_only_in_magnitude_are_learned(recipe):
    y = np.arange(400) % 4
    x = (1 + y + np.random.default_rng(0).normal(0, 0.05, 400))[:, None]
    run = train_small((x, y), recipe=recipe, epochs=20, widths=[64, 64], learning_rate=0.01)
    assert run.summary.test_error < 5


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_rows_scores_do_not_depend_on_the_other_rows(method, short_readout):
    run = train_small(method=method)
    x, _ = make_blobs(600, seed=1)
    x[0] *= 1000
    for mode in run.model.network.modes:
        scores = run.scores(x, inference=mode)
        assert np.allclose(run.scores(x[5:6], inference=mode), scores[5:6], atol=1e-5)
        assert np.allclose(run.scores(x[::-1], inference=mode)[::-1], scores, atol=1e-5)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_shuffled_labels_give_chance_accuracy(method, short_readout):
    x, y = make_blobs(900)
    run = train_small((x, np.random.default_rng(0).permutation(y)), method=method, epochs=5)
    assert min(run.summary.test_errors.values()) > 55


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_test_and_validation_rows_change_no_weight(method, short_readout):
    runs = []
    for seed in 1, 2:
        x, y = make_blobs(60, seed=seed)
        np.savez("validation.npz", x=x[:30] * seed, y=np.roll(y, seed)[:30])
        runs.append(
            train_small(
                method=method, test=(x * seed, np.roll(y, seed)), validation="validation.npz"
            )
        )
    assert states_equal(*(copy_state(run.model) for run in runs))
    assert runs[0].summary.splits == {"train": 300, "validation": 30, "test": 60}


@pytest.mark.filterwarnings("ignore:The test data contains the training data")
@pytest.mark.filterwarnings("ignore:The run was trained or validated on all of these rows")
def test_the_last_partial_batch_counts():
    steps = []
    x, y = make_blobs(103)
    run = train_small(
        (x, y), test=(x, y), validation=0, batch_size=10, epochs=1, on_step=steps.append
    )
    assert steps == [Progress(step, 11) for step in range(11)]
    assert len(run.predict(x)) == run.evaluate((x, y)).rows == 103


@pytest.mark.parametrize("names", [["cat", "=dog", "émeu"], [-1, 7, 1000], [True, False]])
def test_predictions_are_the_users_own_labels(names):
    x, y = make_blobs(classes=len(names))
    labels = np.array(names)[y]
    run = fwdfwd.load(train_small((torch.from_numpy(x), labels.tolist()), epochs=30).path)
    assert run.predict(x).tolist() == labels.tolist()
    assert run.predict(x).dtype.kind == labels.dtype.kind


def test_a_class_unseen_in_training_counts_as_an_error():
    x, y = make_blobs(100, seed=1)
    y[:10] = 9
    assert train_small(epochs=10).evaluate((x, y)).error == 10


def test_evaluating_the_runs_own_data_uses_the_held_out_rows():
    x, y = make_blobs()
    data = x, np.random.default_rng(0).permutation(y)
    run = train_small(data)
    assert (run.summary.test_split, run.summary.splits["test"]) == ("held out", 60)
    assert (run.evaluate(data).rows, run.evaluate(data).error) == (60, run.summary.test_error)


@pytest.mark.filterwarnings("ignore:The run was trained or validated on all of these rows")
def test_inputs_must_match_the_models_shape_and_labels():
    run = train_small()
    x, y = make_blobs(8)
    for valid_inputs in x.reshape(8, 16), x[:, None], x[..., None].astype(float).tolist():
        assert np.allclose(run.scores(valid_inputs), run.scores(x), atol=1e-5)
    for invalid_inputs in x[0], x[:, :3], x.reshape(8, 2, 8):
        with pytest.raises(DataError, match=r"the model takes \(4, 4\)"):
            run.predict(invalid_inputs)
    with pytest.raises(DataError, match="NaN"):
        run.predict(x * np.nan)
    with pytest.raises(DataError, match="no labels"):
        run.evaluate(x)
    with pytest.raises(DataError, match="None of the labels"):
        run.evaluate((x, y + 10))


@pytest.mark.parametrize(
    ("data", "overrides", "error", "message"),
    [
        ((make_blobs()[0], np.zeros(300)), {}, DataError, "two classes"),
        ((make_blobs()[0], np.arange(300)), {}, DataError, "label of its own"),
        (
            make_blobs(),
            {"test": make_blobs(shape=(3, 3))},
            DataError,
            "test data has rows of shape",
        ),
        ("digits", {"validation": "digits"}, DataError, "is the test split"),
        (make_blobs(shape=(5,)), {"warp": 0.1}, SettingsError, "warp needs images"),
        (
            make_blobs(shape=(2,)),
            {"recipe": "paper", "label": "overlay"},
            SettingsError,
            "label=append",
        ),
        (make_blobs(), {"widths": [10**6] * 2}, SettingsError, "the limit is"),
    ],
)
def test_invalid_requests_are_rejected_before_anything_is_written(
    data, overrides, error, message, tmp_path
):
    with pytest.raises(error, match=message):
        train_small(data, **overrides)
    assert not list(tmp_path.iterdir())


def test_prediction_memory_is_bounded():
    pytest.importorskip("resource")
    script = """
import resource, sys, numpy as np, fwdfwd
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.dataset import Split
from fwdfwd.model.evaluation import evaluate
from fwdfwd.tasks import create_task
from fwdfwd.training.setup import build_model
def get_peak_megabytes():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
rows = Split(np.random.rand(1500, 8).astype("f4"), np.arange(1500) % 300)
before = get_peak_megabytes()
for values in {"activation": "leaky-relu"}, {"method": "two-pass"}:
    settings = resolve_settings({"widths": [512], **values})
    evaluate(build_model(settings, (8,), create_task(range(300))), rows)
print(get_peak_megabytes() - before)
"""
    result = run_python("-c", script)
    assert float(result.stdout) < 500, result.stderr  # All activations at once would be 900 MB.


def test_small_differences_on_a_large_offset_are_learned():
    y = np.arange(300) // 100
    x = 1.7e9 + y[:, None] * 3.0
    run = train_small((x, y), epochs=30)
    assert [run.predict(x[[row]])[0] for row in (0, 100, 200)] == [0, 1, 2]


def test_a_test_split_alone_is_for_prediction_not_training(caplog):
    x, y = make_blobs()
    np.savez("d.npz", train_x=x, train_y=y, x_test=x[:9], y_test=np.full(9, np.nan))
    caplog.set_level("INFO")
    assert len(train_small().predict("d.npz")) == 9
    assert "unused array train_x" in caplog.text
    np.savez("d.npz", x_test=x, y_test=y)
    with pytest.raises(DataError, match="no training one"):
        train_small("d.npz")


def test_suspicious_data_gets_a_warning_or_an_error():
    x, y = make_blobs()
    with pytest.warns(UserWarning, match="test data contains the training data"):
        train_small((x, y), test=(x, y))
    with pytest.warns(UserWarning, match="are the labels measurements"):
        train_small((x, np.arange(300) // 2))
    with pytest.raises(DataError, match="labels are missing"):
        train_small((x, [np.nan, *y[1:].astype(str)]))
