import contextlib
import csv
import io
import json

import numpy as np
import pytest
from helpers import copy_state, make_blobs, run_command, run_python, states_equal

import fwdfwd
from fwdfwd import recipes
from fwdfwd.cli.commands import app
from fwdfwd.cli.csv_output import write_predictions
from fwdfwd.data.readers.sources import read
from fwdfwd.runs.run import Predictions

SMALL_OPTIONS = ["--set", "epochs=2", "--set", "widths=[32,32]"]


def test_train_evaluate_and_predict_agree():
    trained = run_command("train", *SMALL_OPTIONS, "--seed", 4, "--out", "run", "--json")
    summary = json.loads(trained.stdout)
    assert {"validation_error", "samples_per_second", "train_seconds"} <= summary.keys()
    assert summary["epochs"] == trained.stderr.count("\nepoch ") == 2
    assert "\x1b" not in trained.stderr
    assert json.loads(run_command("resume", "run", "--json").stdout) == summary

    evaluated = json.loads(run_command("evaluate", "run", "digits", "--json").stdout)
    rows = csv.DictReader(io.StringIO(run_command("predict", "run", "digits").stdout))
    is_wrong = np.array([int(row["prediction"]) for row in rows]) != read("digits").test.y
    assert summary["test_error"] == evaluated["test_error"] == pytest.approx(100 * is_wrong.mean())
    first_layer = json.loads(
        run_command("evaluate", "run", "digits", "--voters", 1, "--json").stdout
    )
    assert first_layer["test_error"] == pytest.approx(summary["layers"][0]["error"])

    expected = fwdfwd.train(epochs=2, widths=[32, 32], seed=4)
    assert states_equal(copy_state(expected.model), copy_state(fwdfwd.load("run").model))


def test_the_summary_names_the_split_and_the_next_commands():
    np.savez("my data.npz", **dict(zip("xy", make_blobs(), strict=True)))
    result = run_command("train", "my data.npz", *SMALL_OPTIONS, "--out", "my run")
    assert "holding out 60 rows" in result.stderr
    assert "60 held-out rows" in result.stdout
    assert "fwdfwd predict 'my run' " in result.stdout


@pytest.mark.parametrize(
    ("recipe", "mode_name", "score_name"),
    [("fast", "goodness", "goodness"), ("blocks", "layer scores", "score")],
)
def test_only_a_goodness_function_is_called_goodness(recipe, mode_name, score_name):
    trained = run_command("train", "--recipe", recipe, *SMALL_OPTIONS, "--out", "run")
    for result in trained, run_command("evaluate", "run", "digits"):
        assert f"% by {mode_name}\n" in result.stdout
        assert result.stdout.count(f"alone; {score_name} ") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent"], "neither a path"),
        (["train", "--set", "epoch=2"], "Did you mean 'epochs'"),
        (["train", "--set", "epochs"], "KEY=VALUE"),
        (["train", "--set", "out=x"], "Unknown setting"),
        (["train", "--device", "tpu"], "not available"),
        (["train", *SMALL_OPTIONS, "--set", "learning_rate=1e12"], "diverged"),
        (["train", *SMALL_OPTIONS, "--out", "/dev/null/run"], "Not a directory"),
        (["resume", "absent"], "does not exist"),
        (["evaluate", ".", "digits"], "is not a run"),
        (["predict"], "Missing argument"),
        (["recipes", "slow"], "one of: fast"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(arguments, message):
    result = run_command(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_recipes_are_listed_and_print_as_usable_files(tmp_path):
    assert [line.split()[0] for line in run_command("recipes").stdout.splitlines()] == list(
        recipes.NAMES
    )
    (tmp_path / "copy.toml").write_text(run_command("recipes", "paper").stdout, "utf-8")
    assert recipes.load_recipe("copy.toml") == recipes.load_recipe("paper")


def test_spreadsheet_formulas_are_escaped():
    stream = io.StringIO()
    names = np.array(["=1+1", "@a", "-a", "+1+1", "\t=a", -1, "-0.5", "a,b"], object)
    write_predictions(Predictions(names, np.eye(8), {"file": names}), names, False, stream)
    _, *rows = csv.reader(io.StringIO(stream.getvalue()))
    escaped = ["'=1+1", "'@a", "'-a", "'+1+1", "'\t=a", "-1", "-0.5", "a,b"]
    assert rows == [[cell, "1.000000", cell] for cell in escaped]


@pytest.mark.parametrize("argument", ["--help", "recipes"])
def test_help_does_not_import_torch(argument):
    result = run_python("-X", "importtime", "-m", "fwdfwd", argument)
    assert result.returncode == 0
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stderr(Terminal()) as terminal:
        app(["train", *SMALL_OPTIONS], standalone_mode=False)
    output = terminal.getvalue()
    assert all(text in output for text in ["epoch 2/2", "training", "left", "\x1b["])
