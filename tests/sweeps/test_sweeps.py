"""What a sweep trains, reuses and ranks."""

import json
import statistics
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import copy_state, make_blobs, make_reviews, run_command, states_equal, train_small
from sweep_helpers import SMALL_OPTIONS, read_csv, run_small_sweep

import fwdfwd
from fwdfwd import RunError
from fwdfwd.runs import launch
from fwdfwd.sweeps.results import REPORT_SIGNATURE, Outcome
from fwdfwd.sweeps.running import isolate_run


@pytest.fixture
def started_runs(monkeypatch):
    """The settings of each run that is started."""
    calls = []
    start = launch.start_run
    monkeypatch.setattr(launch, "start_run", lambda *a, **k: calls.append(a[1]) or start(*a, **k))
    return calls


def test_cells_are_ranked_on_validation_and_each_run_equals_a_direct_run():
    arguments = ["--vary", "learning_rate=0,0.02", "--vary", "widths=[16],[16,16]", "--seeds", 2]
    result = run_command("sweep", *SMALL_OPTIONS, *arguments, "--jobs", 1, "--out", "s")
    table = read_csv("s/results.csv")
    assert [row["learning_rate"] for row in table] == ["0.02", "0.02", "0", "0"]
    assert [r["validation_error"] for r in table] == sorted(
        (r["validation_error"] for r in table), key=float
    )
    runs = [fwdfwd.load(f"s/{path}", device="cpu") for path in table[0]["folders"].split()]
    errors = [run.summary.validation_error for run in runs]
    mean = statistics.mean(errors)
    deviation = statistics.stdev(errors)
    assert [float(table[0][f"validation_error{end}"]) for end in ("", "_std")] == pytest.approx(
        [mean, deviation], abs=1e-4
    )
    assert f"{mean:.2f} ± {deviation:.2f}" in result.stdout.splitlines()[2]
    widths = json.loads(table[0]["widths"])
    expected = fwdfwd.train(epochs=2, widths=widths, learning_rate=0.02, seed=1, device="cpu")
    assert states_equal(copy_state(expected.model), copy_state(runs[1].model))


def test_test_labels_change_no_rank():
    x, y = make_blobs(60, seed=1)
    orders = [
        [
            row["sharpness"]
            for row in run_small_sweep(
                {"sharpness": [0.01, 16, 3]}, make_blobs(), test=(x, labels)
            ).rows()
        ]
        for labels in (y, np.roll(y, 1))
    ]
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    ("recipe", "vary", "run_count"),
    [
        ("paper", {"loss": ["pairwise", "threshold"], "threshold": [0.3, 0.5, 1]}, 4),
        ("fast", {"method": ["every-layer", "backprop"], "sharpness": [4, 8]}, 3),
        ("fast", {"recipe": ["fast", "paper"], "threshold": [0.3, 1]}, 3),
        ("fast", {"adversarial": [0, 0.1], "adversarial_doubt": [0.1, 0.2]}, 3),
        ("paper", {"threshold": [1, 1.0, [1, 1], {"first": 1, "last": 1}, [1, 2]]}, 2),
        ("paper", {"threshold_schedule.to": [1, 2], "threshold_schedule.stairs": [0, 3]}, 3),
        ("fast", {"voters": ["last", "after-first", 2, "all"]}, 2),
    ],
)
def test_equivalent_cells_share_a_run(recipe, vary, run_count, started_runs):
    result = run_small_sweep(vary, make_blobs(), recipe=recipe, seeds=1)
    assert len(started_runs) == run_count
    assert all(cell.runs[0].summary for cell in result.cells)


def test_failures_are_recorded_and_other_runs_continue(started_runs):
    vary = {"learning_rate": [1e9, 0.01, [0.01, 0.01]], "widths": [[8], [8, 8]]}
    table = run_small_sweep(vary, make_blobs(), seeds=1).rows()
    assert [row["failed"] for row in table] == [0, 0, 0, 1, 1, 1]
    assert sum("diverged" in row["error"] for row in table) == 2
    assert sum("2 values for 1 layers" in row["error"] for row in table) == 1
    assert table[-1]["validation_error"] is None
    started_runs.clear()
    assert run_small_sweep(vary, make_blobs(), seeds=1).rows() == table
    assert not started_runs
    assert (
        run_command("sweep", *SMALL_OPTIONS, "--vary", "learning_rate=1e9", "--seeds", 1).exit_code
        == 2
    )


def test_a_transient_failure_is_retried(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(launch, "start_run", lambda *_, **__: [][0])
        assert "IndexError" in run_small_sweep({}, make_blobs()).best.errors[0]
    assert not run_small_sweep({}, make_blobs()).best.errors


def test_more_seeds_or_other_data_train_only_what_is_new(started_runs):
    np.savez("d.npz", **dict(zip("xy", make_blobs(), strict=True)))
    for seeds, total in (1, 1), (3, 3):
        run_small_sweep({}, "d.npz", seeds=seeds, out="s")
        assert len(started_runs) == total
    np.savez("d.npz", **dict(zip("xy", make_blobs(seed=1), strict=True)))
    run_small_sweep({}, "d.npz", seeds=1, out="s")
    assert len(started_runs) == 4


def test_text_features_are_fitted_once_for_a_whole_sweep(tmp_path):
    result = run_small_sweep({"sharpness": [2, 4]}, make_reviews(200), recipe="accurate")
    assert result.best.runs[0].summary.splits["validation"] == 16  # A tenth.
    assert len(list(tmp_path.glob("cache/derived/*.npz"))) == 1


def test_ties_share_a_rank_and_a_rerun_removes_a_stale_report():
    result = run_small_sweep(
        {"sharpness": [8, 16], "learning_rate": [1e9, 0.01]}, make_blobs(), settings={"epochs": 9}
    )
    assert [row["rank"] for row in result.rows()] == [1, 1, 3, 3]
    page = result.path / "report.html"
    page.write_bytes(REPORT_SIGNATURE)
    run_small_sweep({"sharpness": [4]}, make_blobs(), out=result.path)
    assert not page.exists()


def test_a_nonempty_directory_is_rejected():
    with pytest.raises(RunError, match="neither a sweep nor an empty directory"):
        run_small_sweep({}, out=train_small().path)


def test_a_top_level_setting_in_a_sweep_file_is_rejected():
    Path("s.toml").write_text("epochs = 3")
    assert "Settings go under [set]" in run_command("sweep", "--file", "s.toml").stderr


@pytest.mark.parametrize(
    ("curve", "epochs"),
    [([5], 1), ([10.5, 10], 1), ([21, 12, 10], 2.5), ([10, 12, 10, 10], 2.5), ([4, 0], 2)],
)
def test_epochs_to_converge(curve, epochs):
    assert Outcome(curve=curve).epochs_to_converge == pytest.approx(epochs)


def test_a_sweep_keeps_tables_that_it_did_not_write():
    result = run_small_sweep({}, make_blobs(), seeds=1)
    for name in "claims.csv", "results.csv":
        (result.path / name).write_text("existing")
    with pytest.raises(RunError, match=r"results\.csv was not written by fwdfwd"):
        result.save()
    (result.path / "results.csv").rename("moved.csv")
    result.save()
    assert Path("moved.csv").read_text() == (result.path / "claims.csv").read_text() == "existing"


def test_a_run_collects_only_the_warnings_of_its_own_thread():
    thread = threading.Thread(target=warnings.warn, args=["from the caller"])
    with pytest.warns(UserWarning, match="from the caller"), isolate_run(1) as messages:  # noqa: PT031
        warnings.warn("from the run", stacklevel=1)
        thread.start()
        thread.join()
    assert messages == ["from the run"]
