"""Runs and sweeps that earlier releases wrote. Add to `stored/`, and never regenerate it.

`expected.json` and `probabilities.npz` hold the results of the release that wrote the runs.
`NAME/held-out` has the probabilities of the held-out rows, and so identifies those rows.
"""

import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
from helpers import METHOD_NAMES
from run_helpers import STORED_DIRECTORY

import fwdfwd
from fwdfwd.nn.components import register_file
from fwdfwd.runs.records import FORMAT

FORMAT_1 = STORED_DIRECTORY / "format-1"

pytestmark = pytest.mark.filterwarnings("ignore:.*has trained 1 of 3 epochs")


class StoredRun(NamedTuple):
    format: int
    name: str
    expected: dict

    def __str__(self):
        return f"format-{self.format}/{self.name}"

    @property
    def path(self):
        return STORED_DIRECTORY / str(self)

    def get_data(self):
        path = self.path.with_name(self.expected["data"])
        if self.name == "sparse":
            return scipy.sparse.load_npz(path), np.arange(60) % 2
        return path

    def read_array(self, file_name, suffix=""):
        with np.load(self.path.with_name(file_name)) as arrays:
            return arrays.get(self.name + suffix)

    def load_run(self):
        if self.name == "plugin":
            register_file(self.path.with_name("plugin.py"))
        return fwdfwd.load(self.path, device="cpu")


def list_stored_runs(version):
    path = STORED_DIRECTORY / f"format-{version}" / "expected.json"
    return [StoredRun(version, *item) for item in json.loads(path.read_text()).items()]


STORED_RUNS = [run for version in range(1, FORMAT + 1) for run in list_stored_runs(version)]
INTERRUPTED_RUNS = [run for run in STORED_RUNS if not run.expected["is_finished"]]


@pytest.mark.parametrize("stored", STORED_RUNS, ids=str)
def test_stored_run_predicts_the_same(stored):
    run = stored.load_run()
    data = stored.get_data()
    assert run.manifest.format == stored.format
    assert (run.summary is not None) == stored.expected["is_finished"]
    assert repr(run.classes.tolist()) == repr(stored.expected["classes"])
    expected_probabilities = stored.read_array("probabilities.npz")
    np.testing.assert_allclose(run.predict_proba(data), expected_probabilities, atol=1e-4)
    if (expected_scores := stored.read_array("scores.npz")) is not None:
        np.testing.assert_allclose(run.scores(data), expected_scores, atol=1e-4)


@pytest.mark.parametrize("stored", STORED_RUNS, ids=str)
def test_stored_run_evaluates_on_the_same_held_out_rows(stored):
    run = stored.load_run()
    data = stored.get_data()
    evaluation = run.evaluate(data)
    assert evaluation.rows == stored.expected["test_row_count"]
    assert evaluation.error == pytest.approx(stored.expected["test_error"], abs=1e-3)
    probabilities = run.model.compute_probabilities(run.get_test_rows(data))
    expected_probabilities = stored.read_array("probabilities.npz", "/held-out")
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-4)


@pytest.mark.usefixtures("short_readout")
@pytest.mark.parametrize("stored", INTERRUPTED_RUNS, ids=str)
def test_interrupted_stored_run_resumes(stored):
    shutil.copytree(stored.path, "run")
    with pytest.warns(UserWarning, match="has trained 1 of 3"):
        fwdfwd.load("run")
    summary = fwdfwd.resume("run", data=stored.get_data()).summary
    assert summary.epochs == 3
    assert summary.splits["test"] == stored.expected["test_row_count"]
    assert fwdfwd.load("run").summary == summary


def test_every_built_in_method_has_a_stored_run():
    methods = {stored.load_run().settings.method for stored in list_stored_runs(FORMAT)}
    assert methods == set(METHOD_NAMES)


def test_stored_estimator_predicts_the_same():
    stored = StoredRun(1, "estimator", {"data": "table.csv"})
    probabilities = stored.load_run().predict_proba(stored.get_data())
    np.testing.assert_allclose(probabilities, stored.read_array("scores.npz"), atol=1e-4)


def test_stored_language_model_scores_generates_and_resumes():
    directory = STORED_DIRECTORY / "format-2"
    expected = json.loads((directory / "language-model.json").read_text("utf-8"))
    for name, values in expected.items():
        run = fwdfwd.load(shutil.copytree(directory / name, name), device="cpu")
        assert run.evaluate(directory / "book.txt").loss == pytest.approx(values["loss"], abs=1e-4)
        assert run.generate_text("al", length=12, temperature=0) == values["text"]
        summary = fwdfwd.resume(name, data=directory / "book.txt").summary
        assert summary.test_loss == pytest.approx(values["final_loss"], abs=1e-2)


def test_stored_sweep_opens_with_its_runs():
    sweep = fwdfwd.Sweep.load(FORMAT_1 / "sweep")
    assert [cell.values for cell in sweep.cells] == [{"sharpness": 4}, {"sharpness": 16}]
    for cell in sweep.cells:
        (outcome,) = cell.runs
        run = fwdfwd.load(sweep.folder(outcome))
        evaluation = run.evaluate(FORMAT_1 / "float-labels.npz")
        assert evaluation.error == pytest.approx(outcome.summary.test_error)


def test_stored_sweep_continues_without_training_again():
    shutil.copytree(FORMAT_1 / "sweep", "sweep")
    expected = fwdfwd.Sweep.load("sweep").rows()
    sweep = fwdfwd.sweep(
        FORMAT_1 / "float-labels.npz",
        {"sharpness": [4, 16]},
        seeds=1,
        jobs=1,
        out="sweep",
        device="cpu",
        epochs=3,
        min_steps=0,
        batch_size=8,
        precision="float32",
        widths=[6, 6],
    )
    assert sweep.rows() == expected


def test_stored_regression_predicts_the_same_intervals():
    directory = STORED_DIRECTORY / "format-2"
    run = fwdfwd.load(directory / "regression", device="cpu")
    estimates = run.predict_interval(directory / "table.csv", 0.8)
    np.testing.assert_allclose(estimates[:3], np.load(directory / "regression.npy"), rtol=1e-4)
    assert run.evaluate(directory / "table.csv").rmse == pytest.approx(run.summary.test_rmse, 1e-4)
