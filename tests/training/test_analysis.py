"""Sample weights, metrics of probabilities, and cross-validation."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from sklearn import metrics

import fwdfwd
from fwdfwd.data.dataset import Split
from fwdfwd.data.splits import divide_into_folds

SMALL = {"widths": [16], "epochs": 10, "batch_size": 64, "device": "cpu"}


def make_table(row_count, seed=0):
    x = np.random.default_rng(seed).normal(size=(row_count, 3))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.digitize(x[:, 0] + x[:, 2], [0, 1])})


@pytest.mark.parametrize("weights", [(0.01, 0.9), (0, 2), (10, 5000)])
def test_sample_weights_decide_between_contradictory_rows(weights):
    rows = make_table(400)
    is_trusted = np.arange(400) % 4 == 0
    rows["y"] = (rows.a > 0) == is_trusted
    rows["w"] = np.array(weights)[is_trusted.astype(int)]
    test = make_table(100, 1).assign(y=lambda table: table.a > 0)
    run = fwdfwd.train(rows, test=test, target="y", sample_weight="w", **SMALL)
    assert run.summary.test_error < 20
    assert run.columns["w"] == "left out: the sample weights"
    model = fwdfwd.FFClassifier(random_state=0, **SMALL).fit(rows[["a", "b"]], rows.y, rows.w)
    np.testing.assert_array_equal(model.predict(test), run.predict(test))


def test_a_negative_weight_is_rejected():
    rows = make_table(40).assign(w=np.arange(40) / 7 - 1)
    with pytest.raises(fwdfwd.DataError, match="sample weight must be 0 or more"):
        fwdfwd.train(rows, target="y", sample_weight="w")


def test_metrics_equal_those_of_scikit_learn():
    test = make_table(300, 1)
    run = fwdfwd.train(make_table(400), test=test, target="y", **SMALL)
    summary = run.summary
    probabilities = run.predict_proba(test)
    auc = metrics.roc_auc_score(test.y, probabilities, multi_class="ovr")
    assert summary.test_auc == pytest.approx(auc)
    assert summary.test_log_loss == pytest.approx(metrics.log_loss(test.y, probabilities))
    constant = np.tile(np.bincount(test.y) / 300, (300, 1))
    assert summary.baseline_log_loss == pytest.approx(metrics.log_loss(test.y, constant))
    precisions = metrics.precision_score(
        test.y, run.predict(test), average=None, zero_division=np.nan
    )
    expected = {str(label): 100 * value for label, value in enumerate(precisions) if value == value}
    assert summary.precision_by_class == pytest.approx(expected)


@pytest.mark.parametrize("has_times", [False, True])
def test_folds_keep_groups_together_and_never_train_on_later_rows(has_times):
    groups = np.random.default_rng(0).integers(30, size=200)
    times = groups.astype(float) if has_times else None
    rows = Split(np.arange(200.0)[:, None], np.arange(200) % 2, groups=groups, times=times)
    test_rows = []
    for train, test in divide_into_folds(rows, 4):
        assert not set(train.groups) & set(test.groups)
        assert not has_times or train.times.max() < test.times.min()
        assert 25 < len(test) < 65
        test_rows += test.row_numbers.tolist()
    assert len(set(test_rows)) == len(test_rows)
    assert has_times or len(test_rows) == 200
    with pytest.raises(fwdfwd.DataError, match="too few"):
        list(divide_into_folds(rows, 31))


def test_cross_validation_does_not_reward_memorised_groups():
    """Each group is one point with a random label, so only a leak can beat chance."""
    generator = np.random.default_rng(0)
    sites = np.repeat(np.arange(60), 6)
    rows = pd.DataFrame(
        generator.normal(size=(60, 20))[sites] + generator.normal(0, 0.01, (360, 20))
    )
    rows.add_prefix("x").assign(site=sites, y=sites % 2).to_csv("sites.csv", index=False)
    command = "train sites.csv --target y --ignore site --folds 3 --set epochs=20 --set widths=32"

    def cross_validate(*options):
        record = json.loads(run_command(*command.split(), *options, "--json").stdout)
        errors = record["cross_validation"]["error"]
        assert len(errors["values"]) == 3
        assert fwdfwd.load(record["run"]).summary.cross_validation["error"].mean == errors["mean"]
        return errors["mean"]

    assert cross_validate() < 15 < 35 < cross_validate("--group", "site")
