"""Sweeps of custom methods and blocks."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from helpers import copy_state, make_blobs, run_command, states_equal
from sweep_helpers import SMALL_OPTIONS, run_small_sweep
from torch import nn

import fwdfwd
from fwdfwd.nn import components
from fwdfwd.sweeps.grids import load_grids

EXAMPLES = Path(__file__).parents[2] / "examples"
BLOCK_OPTIONS = {"epochs": 1, "seeds": 1, "jobs": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def _use_empty_registry(monkeypatch):
    monkeypatch.setattr(components, "_custom", {})


def make_blocks(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return [nn.Sequential(nn.Linear(size, 8), nn.ReLU()) for size in (6, 8)]


def load_first_runs(sweep):
    return [fwdfwd.load(sweep.folder(cell.runs[0]), device="cpu") for cell in sweep.cells]


def test_worker_processes_train_a_method_from_a_plugin():
    plugin = "--plugin", EXAMPLES / "direct_feedback.py"
    vary = "--vary", "method=backprop,DirectFeedback", "--vary", "feedback_density=0.5,1"
    arguments = "sweep", *plugin, *vary, *SMALL_OPTIONS, "--seeds", 1, "--jobs", 2, "--out", "s"
    result = run_command(*arguments)
    assert "Cells: 4. Runs: 3, of which 0 are done" in result.stderr
    assert f"fwdfwd report --plugin={plugin[1]} s" in result.stdout
    assert "of which 3 are done" in run_command(*arguments).stderr
    runs = load_first_runs(fwdfwd.Sweep.load("s"))  # This verifies the workers' code digests.
    assert [run.settings.method for run in runs] == ["backprop"] * 2 + ["DirectFeedback"] * 2
    assert [run.settings.feedback_density for run in runs[2:]] == [0.5, 1]


def test_a_method_class_can_be_set_or_varied():
    method = runpy.run_path(str(EXAMPLES / "direct_feedback.py"))["DirectFeedback"]
    fixed = run_small_sweep({"feedback_density": [0, 1]}, make_blobs(), method=method, seeds=1)
    varied = run_small_sweep({"method": ["backprop", method]}, make_blobs(), seeds=1)
    assert [cell.label for cell in varied.cells] == ["method=backprop", "method=DirectFeedback"]
    zero_state, default_state = (copy_state(run.model) for run in load_first_runs(fixed))
    assert states_equal(default_state, copy_state(load_first_runs(varied)[1].model))
    assert not states_equal(default_state, zero_state)


@pytest.mark.parametrize("blocks", [make_blocks(), make_blocks], ids=["list", "function"])
def test_blocks_can_be_compared_with_backprop(blocks):
    data = make_blobs(shape=(6,))
    sweep = fwdfwd.sweep(data, {"method": ["blocks", "backprop"]}, blocks=blocks, **BLOCK_OPTIONS)
    for run, method in zip(load_first_runs(sweep), ["blocks", "backprop"], strict=True):
        expected = fwdfwd.train(
            data, blocks=blocks, method=method, epochs=1, validation=0.1, device="cpu"
        )
        assert run.manifest.recipe == "blocks"
        assert states_equal(copy_state(run.model), copy_state(expected.model))


def test_the_command_sweeps_blocks_from_a_plugin():
    source = (EXAMPLES / "models.py").read_text("utf-8").replace("width=32", "width=8")
    Path("models.py").write_text(source, "utf-8")
    options = "--set", "epochs=1", "--set", "batch_size=700", "--seeds", 1, "--jobs", 1
    result = run_command(
        "sweep", "digits", "--plugin", "models.py", "--set", "blocks=resnet18", *options, "--json"
    )
    (run,) = load_first_runs(fwdfwd.Sweep.load(json.loads(result.stdout)["sweep"]))
    assert run.manifest.recipe == "blocks"
    assert len(run.history[0].layer_errors) == 4


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "fast"),
        ({"set": {"blocks": "dense"}}, "blocks"),
        ({"vary": {"blocks": ["dense"]}}, "blocks"),
        ({"set": {"blocks": "dense"}, "recipe": "backprop"}, "backprop"),
    ],
)
def test_the_default_recipe_depends_on_blocks(arguments, expected):
    assert load_grids(**arguments)[0].recipe == expected


def test_lists_that_differ_only_in_weights_are_separate_cells():
    candidates = [make_blocks(0), make_blocks(1)]
    options = BLOCK_OPTIONS | {"learning_rate": 0}
    sweep = fwdfwd.sweep(make_blobs(shape=(6,)), {"blocks": candidates}, **options)
    assert [cell.label[-2:] for cell in sweep.cells] == ["#1", "#2"]
    for cell, blocks in zip(sweep.cells, candidates, strict=True):
        components._custom.clear()  # As in a new process.
        run = fwdfwd.load(sweep.folder(cell.runs[0]), blocks=make_blocks(2), device="cpu")
        assert states_equal(copy_state(run.model.network.layers[0].block), copy_state(blocks[0]))


def test_a_list_of_modules_in_vary_is_a_list_of_values():
    sweep = run_small_sweep({"activation": [nn.GELU(), nn.Softplus()]}, make_blobs(), seeds=1)
    activations = [run.model.network.layers[0].activation for run in load_first_runs(sweep)]
    assert list(map(type, activations)) == [nn.GELU, nn.Softplus]
