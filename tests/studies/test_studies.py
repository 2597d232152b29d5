import csv
import json
import statistics
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, make_reviews, run_command
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import ttest_ind

import fwdfwd
from fwdfwd import recipes, studies
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.schema import Schema
from fwdfwd.optim.schedules import Ramp, expand_by_depth
from fwdfwd.runs.records import Summary
from fwdfwd.studies import scales
from fwdfwd.studies.claims import CLAIMS, judge_claims
from fwdfwd.studies.datasets import PAPER_DATASETS, identify_dataset
from fwdfwd.studies.evidence import judge_less
from fwdfwd.studies.logs import get_logged_curve
from fwdfwd.sweeps.grids import load_grids
from fwdfwd.sweeps.plan import Job
from fwdfwd.sweeps.results import VERDICTS, Cell, Outcome, Sweep

SAMPLES = st.lists(st.integers(0, 40).map(float), min_size=2, max_size=5)


def make_sweep(study, get_error, epochs=90, dataset="MNIST"):
    """`get_error(grid, values)` returns an error, a (validation, test) pair, or an `Outcome`."""

    def make_outcome(error, seed):
        if isinstance(error, Outcome):
            return error
        validation, test = error if isinstance(error, tuple) else (error, error)
        return Outcome(
            summary=Summary.model_construct(validation_error=validation),
            curve=[validation] * epochs,
            test_curve=[test + 0.01 * seed] * epochs,
        )

    cells = []
    for grid in load_grids(studies.get_study_path(study)):
        for values in grid.list_cells():
            runs = [make_outcome(get_error(grid.name, values), seed) for seed in range(grid.seeds)]
            name = f"{study}: {grid.name}"
            cells.append(Cell(grid=name, values=values, runs=runs, dataset=dataset))
    return Sweep(cells=cells)


def get_verdicts(study, get_error, is_authors_setup=True, **sizes):
    sweep = make_sweep(study, get_error, **sizes)
    return [claim.verdict for claim in judge_claims(sweep, [study], is_authors_setup)]


def favour_rising(_, values):
    threshold = values["threshold"]
    first, last = expand_by_depth(
        Ramp(**threshold) if isinstance(threshold, dict) else threshold, 2
    )
    return 5 + first - last


@pytest.mark.filterwarnings("ignore:Precision loss")
@given(SAMPLES, SAMPLES)
def test_a_verdict_is_welchs_t_test(low, high):
    assume(len(set(low)) > 1 or len(set(high)) > 1)
    test = ttest_ind(low, high, equal_var=False)
    expected = "within noise" if test.pvalue >= 0.05 else VERDICTS[int(test.statistic > 0)]
    assert judge_less(low, high) == expected


def test_single_seeds_must_differ_by_about_a_seventh():
    verdicts = [judge_less([2.0], [other]) for other in (1.7, 1.8, 2.25, 2.35)]
    assert verdicts == ["does not hold", "within noise", "within noise", "holds"]


def test_verdicts_follow_the_runs():
    assert get_verdicts("pyramid", favour_rising) == ["holds"] * 2
    assert get_verdicts("pyramid", lambda *cell: 10 - favour_rising(*cell)) == ["does not hold"] * 2
    assert get_verdicts("pyramid", lambda *_: 5) == ["within noise"] * 2


@pytest.mark.parametrize(
    "limitation", [{"epochs": 11}, {"dataset": "digits"}, {"is_authors_setup": False}]
)
def test_a_claim_is_not_tested_by_runs_that_cannot_support_it(limitation):
    assert get_verdicts("pyramid", favour_rising, **limitation) == ["not tested"] * 2


def test_the_best_threshold_is_chosen_on_validation_even_if_the_test_disagrees():
    errors = {0.3: (1, 9), 0.5: (2, 1)}
    verdicts = get_verdicts("threshold", lambda _, values: errors.get(values["threshold"], 5))
    assert verdicts[0] == "does not hold"


def test_the_activation_claims():
    def get_paper_error(grid, values):
        if grid == "bounded":
            return 3 + 20 * (values["threshold"] > 1)
        return 2

    assert set(get_verdicts("activations", get_paper_error)) == {"holds"}
    only_relu = get_verdicts("activations", lambda _, v: 2 if v["activation"] == "relu" else 9)
    assert only_relu[0] == "does not hold"


@pytest.mark.parametrize(("diverged", "expected"), [(True, "does not hold"), (False, "not tested")])
def test_a_diverged_run_is_evidence_and_any_other_failure_is_not(diverged, expected):
    failed = Outcome(error="failed", diverged=diverged)
    verdicts = get_verdicts("scheduler", lambda grid, _: failed if grid == "growing k" else 5)
    assert verdicts == [expected] * 2


def test_logged_curves_go_with_the_runs_that_they_describe():
    def get_curve(**overrides):
        settings = resolve_settings(recipes.load_recipe("paper-sgd")["images"], overrides)
        return get_logged_curve(Job("", "", None, "paper-sgd", settings, {}))

    assert statistics.mean(get_curve()[45:]) == pytest.approx(1.60, abs=0.005)
    assert statistics.mean(get_curve(threshold=1, epochs=12)[7:]) == pytest.approx(4.01, abs=0.005)
    schedule = load_grids(studies.get_study_path("scheduler"))[0].set
    assert min(get_curve(**schedule)) == 1.41
    assert not get_curve(**schedule | {"epochs": 12})
    assert not get_curve(threshold=0.5)
    assert not get_curve(activation="gelu")


def test_data_is_named_mnist_only_if_it_has_its_rows():
    def identify_counts(class_counts):
        labels = np.repeat(np.arange(10), class_counts)
        rows = np.zeros((len(labels), 1), np.uint8)
        test = {"x_test": rows[:10_000], "y_test": labels[:10_000]}
        np.savez("mnist.npz", x_train=rows, y_train=labels, **test)
        return identify_dataset(Inputs.read("mnist.npz", None, Schema()))

    assert identify_counts(next(iter(PAPER_DATASETS))[0]) == "MNIST"
    assert identify_counts(6000) == "mnist.npz (not the paper's data)"


def test_every_study_runs_and_a_smoke_test_gives_no_verdicts(monkeypatch):
    monkeypatch.setitem(scales.SCALES, "quick", scales.Scale(1, 8, 1, {"batch_size": 2000}))
    monkeypatch.setattr("fwdfwd.reports.page.render_figure", lambda *_: b"")  # Drawing is slow.
    for row, (text, label) in enumerate(zip(*make_reviews(), strict=True)):
        Path("reviews", label).mkdir(parents=True, exist_ok=True)
        Path("reviews", label, f"{row}.txt").write_text(text)
    options = "--scale", "quick", "--jobs", 1, "--device", "cpu", "--out", "out"
    result = run_command("reproduce", *options, "--imdb", "reviews")
    assert result.stderr.index("Estimated time") < result.stderr.index("run 1/")
    with Path("out/claims.csv").open(encoding="utf-8") as file:
        claims = list(csv.DictReader(file))
    assert [c["study"] for c in claims] == [name for name in studies.NAMES for _ in CLAIMS[name]]
    assert {claim["verdict"] for claim in claims} == {"not tested"}
    assert {claim["dataset"] for claim in claims} == {"digits", "reviews"}
    assert not any("failed" in claim["ours"] for claim in claims)
    assert [table.study for table in Sweep.load("out").tables] == list(studies.NAMES)
    page = Path("out/report.html").read_text("utf-8")
    assert all(claim["ours"] in page and claim["ours"] in result.stdout for claim in claims)
    assert "MNIST" not in page + result.stdout
    paper_count = sum(claim["origin"] == "paper" for claim in claims)
    assert f"The paper's claims (not tested: {paper_count})" in result.stdout

    rerun = run_command("reproduce", "table1", *options, "--json")
    assert "run 1/" not in rerun.stderr
    assert "Skipped IMDb" in rerun.stderr
    assert json.loads(rerun.stdout)["claims"][:3] == claims[:3]


def test_settings_and_seeds_apply_to_the_runs_where_they_are_active():
    settings = {"widths": [8, 8], "epochs": 2, "sharpness": 2}
    sweep = fwdfwd.reproduce(
        "table1",
        scale="quick",
        mnist=make_blobs(),
        settings=settings,
        seeds=2,
        jobs=1,
        device="cpu",
    )
    assert {len(cell.runs) for cell in sweep.cells} == {2}
    local, backprop = (fwdfwd.load(sweep.folder(cell.runs[1])) for cell in sweep.cells[:2])
    assert local.settings.sharpness == 2
    assert backprop.settings.widths == [8, 8]
    assert sweep.cells[0].runs[1].test_curve[-1] == local.summary.test_error


def test_a_printed_study_is_a_sweep_file():
    Path("study.toml").write_text(run_command("reproduce", "pyramid", "--print").stdout, "utf-8")
    options = "--set", "widths=8,8", "--set", "epochs=1", "--seeds", 1, "--jobs", 1
    result = run_command("sweep", "digits", "--file", "study.toml", *options, "--json")
    assert [cell["failed"] for cell in json.loads(result.stdout)["cells"]] == [0] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tables"], "no study 'tables'"),
        (["--scale", "huge"], "one of quick"),
        (["--print"], "takes one of"),
        (["pyramid", "--print", "--seeds", "2"], "gives the full size"),
        (["pyramid", "--mnist", "absent"], "neither a path"),
        (["pyramid", "--seeds", "0"], "1 or more"),
        (["pyramid", "--set", "threshold=1"], "varies it"),
        (["pyramid", "--set", "dropout=0.1"], "no effect on any run"),
        (["pyramid", "--set", "epoch=1"], "Did you mean 'epochs'"),
    ],
)
def test_invalid_arguments_exit_with_2(arguments, message):
    result = run_command("reproduce", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
