"""Regression: its bins, the choice of the task, and each interface."""

import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import make_reviews, run_command, states_equal, train_until_step
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import fwdfwd
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.schema import Schema
from fwdfwd.tasks.regression import Regression

SMALL = {"widths": [32, 32], "epochs": 12, "batch_size": 64, "device": "cpu"}


def make_houses(row_count, seed=0):
    """A skewed price, whose noise grows with it, and a rent."""
    generator = np.random.default_rng(seed)
    area = generator.uniform(0, 2, row_count)
    rooms = generator.normal(size=row_count)
    price = 1e5 * np.exp(area + 0.15 * generator.normal(size=row_count))
    rent = rooms - 2 + 0.01 * area
    return pd.DataFrame({"area": area, "rooms": rooms, "price": price.round(), "rent": rent})


@pytest.fixture(scope="module")
def house_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("houses")
    make_houses(1200).to_csv(directory / "houses.csv", index=False)
    options = {"target": "price", "ignore": "rent", "validation": 0.4, "out": directory / "run"}
    return fwdfwd.train(directory / "houses.csv", **options, **SMALL)


@pytest.mark.filterwarnings("ignore:.*outliers")
@given(st.lists(st.integers(-(10**6), 10**6), min_size=1, max_size=60), st.integers(8, 20))
def test_the_expectation_of_an_encoded_target_is_the_target(values, bin_count):
    targets = np.array([values, np.exp(np.array(values) / 1e5)]).T
    task = Regression.fit(targets, [], bin_count)
    probabilities = task.encode_targets(targets)
    assert (task.values.diff() > 0).all()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(values)))
    means = task.compute_moments(probabilities.log())[:, 0].numpy()
    assert (abs(means - targets) <= 1e-5 * np.ptp(targets, axis=0) + 1e-6).all()


@pytest.mark.parametrize(
    ("name", "values", "options", "expected"),
    [
        ("y", np.arange(60) / 7, {}, "regression"),
        ("y", np.arange(60) % 30 + 18, {}, "regression"),
        ("y", [f"${1000 * n:,}.50" for n in range(60)], {}, "regression"),
        ("y", np.maximum(0, 7 * np.arange(60) - 360), {}, "regression"),
        ("y", np.arange(60) % 30, {}, "classification"),
        ("y", np.arange(60) % 5 / 2, {}, "classification"),
        ("zip", np.arange(60) % 30 * 7 + 90000, {}, "classification"),
        ("y", np.arange(60) % 5, {"task": "regression"}, "regression"),
        ("y", np.arange(60) % 30 + 18, {"task": "classification"}, "classification"),
        ("y", np.arange(60) % 30 + 18, {"types": {"y": "category"}}, "classification"),
    ],
)
def test_the_task_of_a_table(name, values, options, expected):
    pd.DataFrame({"x": np.sin(np.arange(60)), name: values}).to_csv("table.csv", index=False)
    dataset = Inputs.read("table.csv", None, Schema().with_options(target=name, **options)).dataset
    assert dataset.schema.task == expected
    assert dataset.main.has_numeric_targets == (expected == "regression")


def test_frequent_values_beyond_a_gap_are_not_outliers():
    targets = np.r_[np.zeros(700), np.linspace(900, 1100, 300)][:, None]
    task = Regression.fit(targets, [], 12)
    mean_logits = task.encode_targets(targets).mean(0, keepdim=True).log()
    assert task.compute_moments(mean_logits)[0, 0, 0] == pytest.approx(300, rel=1e-4)


def test_a_recoded_target_is_left_out_or_gets_a_warning():
    rows = make_houses(60).assign(log_price=lambda t: np.log(t.price), tax=lambda t: -t.price / 9)
    with pytest.warns(UserWarning, match="'tax' gives the label away"):
        schema = Inputs.read(rows, None, Schema(target="price")).dataset.schema
    assert schema.input_names == ("area", "rooms", "rent", "tax")


def test_repetitions_by_weight_do_not_count_as_validation_rows():
    rows = make_houses(60)
    model = fwdfwd.FFRegressor(widths=[8], epochs=1).fit(rows[["area"]], rows.price, 4)
    with pytest.raises(fwdfwd.SettingsError, match="calibrated on 6"):
        model.predict_interval(rows)


def test_metrics_and_intervals_hold_on_new_rows(house_run):
    rows = make_houses(3000, 1)
    run = fwdfwd.load(house_run.path)
    values, low, high, _ = run.predict_interval(rows)
    evaluation = run.evaluate(rows)
    np.testing.assert_array_equal(values, house_run.predict(rows))
    assert evaluation.rmse == pytest.approx(metrics.root_mean_squared_error(rows.price, values))
    assert evaluation.mae == pytest.approx(metrics.mean_absolute_error(rows.price, values))
    assert evaluation.r2 == pytest.approx(metrics.r2_score(rows.price, values))
    assert evaluation.r2 > 0.88
    assert evaluation.coverage == pytest.approx(100 * rows.price.between(low, high).mean())
    assert 87 < evaluation.coverage < 93
    assert (high - low)[rows.area > 1.5].mean() > 1.5 * (high - low)[rows.area < 0.5].mean()


def test_commands(house_run):
    path, data = house_run.path, house_run.manifest.data
    output = run_command("predict", path, data, "--interval", 0.9).stdout
    table = pd.read_csv(io.StringIO(output))
    assert list(table) == ["prediction", "low", "high"]
    np.testing.assert_allclose(table.prediction, house_run.predict(data))
    record = json.loads(run_command("evaluate", path, data, "--json").stdout)
    assert record["test_rmse"] == house_run.summary.test_rmse
    assert "Task: regression, of 'price'" in run_command("resume", path).stdout
    for option, message in [
        ("--interval=90", "between 0 and 1"),
        ("--interval=0.9999", "needs 19,999 validation rows"),
        ("--all-classes", "no class probabilities"),
        ("--early-exit", "is for classes"),
    ]:
        result = run_command("predict", path, data, option)
        assert result.exit_code == 2
        assert message in result.stderr


def test_report_and_export(house_run):
    page = fwdfwd.report(house_run).read_text("utf-8")
    assert "Predicted against true" in page
    assert "Confusion" not in page
    rows = make_houses(50, 1)
    assert list(house_run.compute_importances(rows)) == ["area", "rooms"]
    session = onnxruntime.InferenceSession(fwdfwd.export(house_run, "model.onnx"))
    (actual,) = session.run(["predictions"], {"input": rows[["area", "rooms"]].to_numpy("f4")})
    np.testing.assert_allclose(actual[:, 0], house_run.predict(rows), rtol=1e-4)


def test_several_targets_resume_and_match_the_estimator():
    rows, test = make_houses(300), make_houses(100, 1)
    options = {"target": ["price", "rent"], "test": test, **SMALL}
    run = fwdfwd.train(rows, **options)
    assert min(errors.r2 for errors in run.summary.targets.values()) > 0.8
    resumed = fwdfwd.resume(
        train_until_step(30, fwdfwd.train, rows, **options), data=rows, test=test
    )
    np.testing.assert_array_equal(resumed.predict(test), run.predict(test))
    x, y = rows[["area", "rooms"]], rows[["price", "rent"]]
    model = fwdfwd.FFRegressor(random_state=0, **SMALL).fit(x[::-1], y[::-1])
    assert states_equal(model.model_.network.state_dict(), run.model.network.state_dict())
    saved = model.save("saved").predict_interval(x)
    np.testing.assert_allclose(saved.high, model.predict_interval(x)[1], rtol=1e-3, atol=1e-3)


def test_outliers_do_not_affect_other_rows_unless_they_are_predictable():
    rows, test = make_houses(800), make_houses(200, 1)
    rows.loc[::80, "price"] *= 1e4
    rows.loc[rows.rooms > 1.8, "rent"] = -1e6
    with pytest.warns(UserWarning, match="outliers"):
        run = fwdfwd.train(rows, target=["price", "rent"], **SMALL)
    prices, rents = run.predict(test).T
    assert metrics.r2_score(test.price, prices) > 0.8
    assert abs(rents - test.rent)[test.rooms < 1].max() < 1
    assert (rents[test.rooms > 2.2] == -1e6).all()


@pytest.mark.parametrize("recipe", [None, "fast", "conv", "blocks", "backprop", "text"])
def test_images_and_texts(recipe):
    generator = np.random.default_rng(0)
    y = generator.normal(size=300)
    x = generator.normal(size=(300, 6, 6)) + np.array([2, -2] * 3) * y[:, None, None]
    options = {"recipe": recipe, **SMALL, "widths": [16, 16], "epochs": 8, "learning_rate": 0.02}
    if recipe == "text":
        x, labels = make_reviews(300)
        y = 0.1 * y + (np.array(labels) == "pos")
        options = {"device": "cpu"}
    assert fwdfwd.train((x, y), **options).summary.test_r2 > 0.5


def test_a_sweep_ranks_by_rmse():
    options = {"target": "price", "seeds": 1, "jobs": 1, "settings": {"widths": [16], "epochs": 8}}
    sweep = fwdfwd.sweep(make_houses(200), {"learning_rate": [1e-5, 0.05]}, **options)
    assert sweep.best.values == {"learning_rate": 0.05}
    assert {"validation_rmse", "test_rmse"} < sweep.rows()[0].keys()


@pytest.mark.parametrize(
    ("price", "options", "message"),
    [
        (1.5, {"task": "regression"}, "same value in every row"),
        (["call us", *np.arange(39) / 3], {}, "'call us'.*not a number"),
        (None, {"recipe": "paper"}, "two-pass method does no regression"),
        (None, {"class_weight": "balanced"}, "class_weight has no effect"),
        (None, {"task": "ranking"}, "classification or regression"),
        (np.arange(40) % 2, {"target_bins": 8}, "target_bins has no effect"),
    ],
)
def test_invalid_regressions_are_rejected(price, options, message):
    rows = make_houses(40)
    rows.assign(price=rows.price if price is None else price).to_csv("table.csv", index=False)
    with pytest.raises(fwdfwd.FwdFwdError, match=message):
        fwdfwd.train("table.csv", target="price", **options)
