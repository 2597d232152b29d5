"""Custom blocks and custom methods through `train`, `resume`, `load` and `--plugin`."""

import runpy
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import copy_state, make_blobs, run_command, run_python, states_equal, train_small
from run_helpers import make_interrupt, read_checkpoint_bytes
from torch import nn

import fwdfwd
from fwdfwd import RunError, SettingsError
from fwdfwd.nn.components import get_custom_components

X, Y = make_blobs(120, (6,))
DIRECT_FEEDBACK_PATH = Path(__file__).parents[2] / "examples" / "direct_feedback.py"
STEP_IN_FIRST_EPOCH = 1
STEP_IN_SECOND_EPOCH = 4
MODEL_SOURCE = """
import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, inputs):
        return inputs + torch.relu(self.linear(inputs))


def make_blocks(width=8):
    first = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))
    return [first, Residual(width)]


blocks = make_blocks()
"""
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "iterator": iter,
    "ModuleList": nn.ModuleList,
    "Sequential": lambda blocks: nn.Sequential(*blocks),
    "named Sequential": lambda blocks: nn.Sequential(OrderedDict(zip("ab", blocks, strict=True))),
}


class Scale(nn.Module):
    """Its `repr` and its attributes do not show the shape of its parameter."""

    def __init__(self, size):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, inputs):
        return self.scale * inputs


@pytest.fixture(autouse=True)
def registry():
    """Yield an empty registry. Clearing it simulates a new process."""
    components = get_custom_components()
    saved_components = dict(components)
    components.clear()
    yield components
    components.clear()
    components.update(saved_components)


@pytest.fixture
def make_blocks():
    return import_model(MODEL_SOURCE)["make_blocks"]


def import_model(source, path="user_model.py"):
    Path(path).write_text(source)
    return runpy.run_path(str(Path(path).absolute()), run_name="user_model")


def train_blocks(blocks, out="run", data=(X, Y), **overrides):
    options = {"epochs": 2, "batch_size": 32, "device": "cpu"} | overrides
    return fwdfwd.train(data, blocks=blocks, out=out, **options)


def test_training_and_loading_leave_the_modules_unchanged(make_blocks):
    model = nn.Sequential(*make_blocks()).double()
    model[1].eval()
    expected_state = copy_state(model)
    train_blocks(model)
    fwdfwd.load("run", blocks=model).predict(X)
    assert states_equal(copy_state(model), expected_state)
    assert [block.training for block in model] == [True, False]
    assert all(p.grad is None and p.dtype == torch.float64 for p in model.parameters())


def test_training_leaves_the_modules_that_a_function_returns_unchanged(make_blocks):
    model = nn.ModuleList(make_blocks())
    expected_state = copy_state(model)
    train_blocks(lambda: model)
    assert states_equal(copy_state(model), expected_state)


def test_only_the_method_changes_for_the_backprop_baseline(make_blocks):
    blocks = make_blocks()
    local_run = train_blocks(blocks, "local", learning_rate=0.03, epochs=8)
    baseline = train_blocks(blocks, "baseline", learning_rate=0.03, epochs=8, method="backprop")
    assert (local_run.settings.method, len(local_run.history[0].losses)) == ("blocks", 2)
    assert (baseline.settings.method, len(baseline.history[0].losses)) == ("backprop", 1)
    assert max(local_run.summary.test_error, baseline.summary.test_error) < 5


@pytest.mark.parametrize("method", ["blocks", "backprop"])
@pytest.mark.parametrize("step", [STEP_IN_FIRST_EPOCH, STEP_IN_SECOND_EPOCH])
@pytest.mark.parametrize("is_function", [False, True])
def test_resumed_run_is_bit_identical(make_blocks, registry, method, step, is_function):
    blocks = make_blocks if is_function else make_blocks()
    train_blocks(blocks, "uninterrupted", method=method)
    with pytest.raises(KeyboardInterrupt):
        train_blocks(blocks, method=method, on_step=make_interrupt(step))
    assert Path("run/checkpoint.safetensors").exists() == (step == STEP_IN_SECOND_EPOCH)
    registry.clear()
    fresh_blocks = make_blocks if is_function else make_blocks()
    fwdfwd.resume("run", data=(X, Y), blocks=fresh_blocks)
    assert read_checkpoint_bytes("run") == read_checkpoint_bytes("uninterrupted")
    assert not Path("run/initial_weights.safetensors").exists()


def test_run_resumed_in_a_new_process_is_bit_identical(make_blocks):
    np.savez("data.npz", x=X, y=Y)
    blocks = make_blocks()
    train_blocks(blocks, "uninterrupted", "data.npz")
    for step in STEP_IN_FIRST_EPOCH, STEP_IN_SECOND_EPOCH:
        with pytest.raises(KeyboardInterrupt):
            train_blocks(blocks, f"run-{step}", "data.npz", on_step=make_interrupt(step))
    paths = [f"run-{STEP_IN_FIRST_EPOCH}", f"run-{STEP_IN_SECOND_EPOCH}"]
    script = (
        f"import fwdfwd, torch, user_model; torch.set_num_threads({torch.get_num_threads()})\n"
        f"for path in {paths}: fwdfwd.resume(path, blocks=user_model.make_blocks())"
    )
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
    for path in paths:
        assert read_checkpoint_bytes(path) == read_checkpoint_bytes("uninterrupted")


def test_interrupted_overwrite_resumes_with_its_own_blocks(make_blocks, registry):
    blocks = make_blocks(width=12)
    train_blocks(blocks, "uninterrupted")
    train_blocks(make_blocks())
    with pytest.raises(KeyboardInterrupt):
        train_blocks(blocks, overwrite=True, on_step=make_interrupt(STEP_IN_FIRST_EPOCH))
    registry.clear()
    fwdfwd.resume("run", data=(X, Y), blocks=make_blocks(width=12))
    assert read_checkpoint_bytes("run") == read_checkpoint_bytes("uninterrupted")


def test_lazy_modules_resume_bit_identically(registry):
    def make_lazy_blocks():
        return [nn.Sequential(nn.LazyLinear(8), nn.ReLU()), nn.Linear(8, 8)]

    blocks = make_lazy_blocks()
    train_blocks(blocks, "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_blocks(blocks, on_step=make_interrupt(STEP_IN_FIRST_EPOCH))
    registry.clear()
    fwdfwd.resume("run", data=(X, Y), blocks=make_lazy_blocks())
    assert read_checkpoint_bytes("run") == read_checkpoint_bytes("uninterrupted")


@pytest.mark.parametrize("container", CONTAINERS)
def test_load_ignores_the_weights_and_the_mode_of_the_blocks(make_blocks, registry, container):
    expected = train_blocks(CONTAINERS[container](make_blocks())).predict_proba(X)
    registry.clear()
    blocks = CONTAINERS[container]([block.eval() for block in make_blocks()])
    np.testing.assert_array_equal(fwdfwd.load("run", blocks=blocks).predict_proba(X), expected)


@pytest.mark.parametrize("container", [name for name in CONTAINERS if name != "list"])
def test_load_ignores_the_container_type(make_blocks, registry, container):
    expected = train_blocks(make_blocks()).predict_proba(X)
    registry.clear()
    run = fwdfwd.load("run", blocks=CONTAINERS[container](make_blocks()))
    np.testing.assert_array_equal(run.predict_proba(X), expected)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("width=8", "width=9"),
        ("nn.ReLU()", "nn.GELU()"),
        ("[first, Residual(width)]", "[first]"),
        ("inputs + torch.relu", "inputs - torch.relu"),
    ],
)
def test_different_blocks_are_rejected(make_blocks, original, replacement):
    expected = train_blocks(make_blocks()).predict_proba(X)
    blocks = import_model(MODEL_SOURCE.replace(original, replacement), "edited.py")["blocks"]
    for function in fwdfwd.load, fwdfwd.resume:
        with pytest.raises(SettingsError, match="blocks differ in structure or code"):
            function("run", blocks=blocks)
    # The rejected blocks have not replaced the registered ones.
    np.testing.assert_array_equal(fwdfwd.load("run").predict_proba(X), expected)


@pytest.mark.parametrize("difference", [{"nhead": 1}, {"norm_first": True}, {"activation": "gelu"}])
def test_transformer_layers_with_other_options_are_rejected(difference):
    def make_transformer(**overrides):
        options = {"nhead": 2, "dim_feedforward": 8, "batch_first": True} | overrides
        return [nn.TransformerEncoderLayer(4, **options)]

    train_blocks(make_transformer(), data=make_blobs(60), epochs=1)
    with pytest.raises(SettingsError, match="blocks differ in structure or code"):
        fwdfwd.load("run", blocks=make_transformer(**difference))


def test_parameter_of_another_shape_is_rejected():
    train_blocks([Scale(6)])
    with pytest.raises(RunError, match=r"does not match.*shape \(6,\), expected \(1,\)"):
        fwdfwd.load("run", blocks=[Scale(1)])


def test_missing_blocks_error_names_the_parameter(make_blocks, registry):
    train_blocks(make_blocks())
    registry.clear()
    for function in fwdfwd.load, fwdfwd.resume:
        with pytest.raises(SettingsError, match=r"trained with custom blocks.*blocks=.*--plugin"):
            function("run")


def test_load_rejects_blocks_that_are_not_modules(make_blocks):
    train_blocks(make_blocks(), epochs=1)
    with pytest.raises(SettingsError, match=r"sequence of modules.*got \[8, 8\]"):
        fwdfwd.load("run", blocks=[8, 8])


def test_blocks_are_rejected_for_a_run_without_them(make_blocks):
    with pytest.raises(SettingsError, match="not trained with custom blocks"):
        fwdfwd.load(train_small().path, blocks=make_blocks())


@pytest.mark.parametrize("expression", ["make_blocks()", "nn.Sequential(*make_blocks())"])
def test_run_from_python_opens_with_a_plugin(registry, expression):
    source = MODEL_SOURCE.replace("blocks = make_blocks()", f"blocks = {expression}")
    np.savez("data.npz", x=X, y=Y)
    train_blocks(import_model(source)["blocks"], data="data.npz")
    registry.clear()
    result = run_command("evaluate", "run", "data.npz", "--plugin", "user_model.py")
    assert result.exit_code == 0, result.stderr
    Path("edited.py").write_text(source.replace("inputs + ", "inputs - "))
    result = run_command("evaluate", "run", "data.npz", "--plugin", "edited.py")
    assert "blocks differ in structure or code" in result.stderr


def test_run_from_a_plugin_opens_in_python(make_blocks, registry):
    np.savez("data.npz", x=X, y=Y)
    options = "--plugin=user_model.py", "--set=blocks=blocks", "--set=epochs=1", "--device=cpu"
    assert run_command("train", "data.npz", "--out=run", *options).exit_code == 0
    expected = fwdfwd.load("run").predict_proba(X)
    registry.clear()
    run = fwdfwd.load("run", blocks=make_blocks())
    np.testing.assert_array_equal(run.predict_proba(X), expected)


def test_dense_subclass_that_overrides_forward_is_rejected_before_any_write():
    class Doubled(fwdfwd.nn.Dense):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    for out in "run", None:
        with pytest.raises(SettingsError, match="Doubled overrides forward"):
            train_small(recipe="backprop", layer=Doubled, out=out)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("step", [STEP_IN_FIRST_EPOCH, STEP_IN_SECOND_EPOCH])
def test_custom_method_resumes_and_loads(registry, step):
    method = runpy.run_path(str(DIRECT_FEEDBACK_PATH), run_name="user_method")["DirectFeedback"]
    np.savez("data.npz", x=X, y=Y)
    options = {"recipe": "backprop", "method": method, "feedback_density": 0.5}
    expected = train_small("data.npz", out="uninterrupted", **options).predict_proba(X)
    with pytest.raises(KeyboardInterrupt):
        train_small("data.npz", out="run", on_step=make_interrupt(step), **options)
    registry.clear()
    with pytest.raises(SettingsError, match=r"trained with method = 'DirectFeedback'.*--plugin"):
        fwdfwd.resume("run")
    result = run_command("resume", "run", "--plugin", DIRECT_FEEDBACK_PATH)
    assert result.exit_code == 0, result.stderr
    assert read_checkpoint_bytes("run") == read_checkpoint_bytes("uninterrupted")
    registry.clear()
    np.testing.assert_array_equal(fwdfwd.load("run", parts=[method]).predict_proba(X), expected)
