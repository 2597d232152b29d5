import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_SETTINGS,
    copy_state,
    make_blobs,
    run_command,
    run_python,
    states_equal,
    train_small,
    train_until_step,
)

import fwdfwd
from fwdfwd import nn
from fwdfwd.nn import components

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.usefixtures("empty_registry")


def mean_magnitude(h):
    return h.abs().mean(-1)


def hinge_loss(positive, negative, threshold):
    return (threshold + 0.3 - positive).relu() + (negative - threshold + 0.3).relu()


def log_relu(z):
    return z.relu().log1p()


def draw_next_label(labels, classes, generator):
    steps = torch.rand(labels.shape, generator=generator) < 0.6
    return (labels + 1 + steps) % classes


def compute_doubling_factor(fraction):
    return 1 + fraction


def binarise_with_noise(h):
    return (h.numpy() + np.random.normal(0, 0.1, h.shape)) > 0.5


class GainedDense(nn.LabelDense):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gain = torch.nn.Parameter(0.5 + torch.rand(self.width))

    def project(self, x):
        return super().project(x) * self.gain


COMPONENT_CASES = [
    ("fast", "goodness", mean_magnitude),
    ("fast", "activation", log_relu),
    ("fast", "activation", torch.nn.PReLU()),
    ("fast", "layer", GainedDense),
    ("fast", "between", binarise_with_noise),
    ("fast", "learning_rate_schedule", compute_doubling_factor),
    ("paper", "goodness", mean_magnitude),
    ("paper", "loss", hinge_loss),
    ("paper", "negatives", draw_next_label),
    ("paper", "threshold_schedule", compute_doubling_factor),
    ("paper", "between", binarise_with_noise),
]


@pytest.mark.parametrize(("recipe", "key", "component"), COMPONENT_CASES)
def test_a_component_takes_effect_resumes_and_loads_by_name(recipe, key, component):
    defaults = {"recipe": recipe, "epochs": 3, "learning_rate": 0.01}
    options = defaults | {key: component}
    run = train_small(**options)
    assert run.summary.test_error < 10
    default_weight = train_small(**defaults).model.network.layers[1].weight
    assert not torch.allclose(run.model.network.layers[1].weight, default_weight, atol=1e-4)

    resumed = fwdfwd.resume(train_until_step(10, train_small, **options), data=make_blobs())
    assert states_equal(copy_state(resumed.model), copy_state(run.model))

    components._custom.clear()
    if key in ("goodness", "activation", "layer", "between"):
        with pytest.raises(fwdfwd.FwdFwdError, match="--plugin"):
            fwdfwd.load(run.path)
    loaded = fwdfwd.load(run.path, device="cpu", parts=[component])
    assert states_equal(copy_state(loaded.model), copy_state(run.model))


def test_a_custom_layers_extra_weights_are_trained():
    runs = [train_small(layer=GainedDense, epochs=epochs) for epochs in (1, 2)]
    assert not torch.allclose(*(run.model.network.layers[0].gain for run in runs))


def test_a_custom_layer_cannot_override_forward():
    class Negated(nn.LabelDense):
        def forward(self, inputs):
            return -super().forward(inputs)

    with pytest.raises(fwdfwd.SettingsError, match="Negated overrides forward"):
        train_small(layer=Negated)


def test_components_work_in_a_parallel_sweep_and_its_report():
    choices = {"goodness": ["mean-square", mean_magnitude, lambda h: h.square().amax(-1) / 8]}
    sweep = fwdfwd.sweep("digits", choices, settings=SMALL_SETTINGS, seeds=1, jobs=2, device="cpu")
    assert len({cell.runs[0].name for cell in sweep.cells}) == 3
    assert all(cell.spread("validation_error") for cell in sweep.cells)
    assert "mean_magnitude" in fwdfwd.report(sweep).read_text("utf-8")


def test_closures_with_different_values_get_different_names():
    def make_goodness(exponent):
        return lambda h: h.abs().pow(exponent).mean(-1)

    names = [components.get_component_name(make_goodness(exponent)) for exponent in (1, 1, 2)]
    assert names[0] == names[1] != names[2]


def test_a_plugin_file_works_with_the_commands_and_a_run_imports_nothing():
    plugin = EXAMPLES / "goodness.py"
    overrides = "--set", "goodness=mean_activity", "--set", "epochs=2", "--device", "cpu"
    assert run_command("train", "--plugin", plugin, *overrides, "--out", "run").exit_code == 0
    result = run_python("-m", "fwdfwd", "predict", "run", "digits")
    assert result.returncode == 2
    assert "mean_activity" in result.stderr
    components._custom.clear()
    assert run_command("predict", "run", "digits", "--plugin", plugin).stdout.count("\n") == 360


def test_a_plugin_can_name_a_module_and_its_errors_are_one_line():
    Path("plugin.py").write_text("import torch\nleaky = torch.nn.PReLU()\n")
    arguments = "train", "--plugin=plugin.py", "--set=activation=leaky", "--set=epochs=1"
    assert run_command(*arguments).exit_code == 0
    Path("plugin.py").write_text("import torch\nleaky = torch.nn.Prelu()\n")
    assert run_command(*arguments).stderr.startswith("Error: plugin.py, line 2: AttributeError")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"between": lambda h: h[:, :3]}, "keep the shape"),
        ({"recipe": "paper", "negatives": lambda labels: labels}, "never its own"),
        ({"learning_rate_schedule": lambda fraction: -1}, "0 or more"),
        ({"layer": torch.nn.Linear}, "subclasses nn.LabelDense"),
        ({"goodness": lambda h: h.mean()}, "goodness"),
        ({"goodness": lambda h: h.square().mean(1)}, "last axis"),
        ({"recipe": "paper", "goodness": lambda h: (h > 0).float().mean(-1)}, "gradient"),
        ({"recipe": "backprop", "between": binarise_with_noise}, "between"),
    ],
)
def test_an_invalid_component_is_explained(overrides, message):
    with pytest.raises(fwdfwd.SettingsError, match=message):
        train_small(**overrides)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_examples_learn(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert float(re.fullmatch(r"Test error: (.*)%\n", capsys.readouterr().out)[1]) < 8
