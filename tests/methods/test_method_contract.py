"""What every method guarantees, whether it is built in or a plug-in.

The meta device takes a GPU's code path, and has no values that the host could read.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from helpers import (
    LOCAL_METHOD_CASES,
    METHOD_NAMES,
    copy_state,
    make_batch,
    make_blobs,
    make_method,
    run_steps,
    states_equal,
    train_small,
    train_until_step,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fwdfwd
from fwdfwd.config.validation import resolve_settings
from fwdfwd.core import rng
from fwdfwd.core.image_shape import ImageShape
from fwdfwd.data.preprocessing.augmentation import Augmentation
from fwdfwd.methods import BUILT_IN, Batch
from fwdfwd.methods.base import FLUSH_INTERVAL
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn import components
from fwdfwd.tasks import create_task
from fwdfwd.training.setup import build_method, build_model, get_model_spec

PLUGIN = Path(__file__).parents[2] / "examples" / "direct_feedback.py"
METHODS = [*METHOD_NAMES, "DirectFeedback"]
END_TO_END_METHODS = {"backprop"}
# Every method, and the settings that select another code path in a step.
STEP_CASES = {
    **{name: {"method": name} for name in METHODS},
    **LOCAL_METHOD_CASES,
    "adversarial": {"adversarial": 0.2, "dropout": 0.2, "optimizer": "muon"},
    "hard negatives": {
        "method": "two-pass",
        "negatives": "hard",
        "peer_normalisation": 0.1,
        "threshold_schedule": {"to": 2},
        "optimizer": "sgd",
    },
    "layerwise": {"method": "two-pass", "activation": "gelu", "order": "layerwise"},
    "backprop dropout": {"method": "backprop", "dropout": 0.2},
    "backprop blocks": {"method": "backprop", "blocks": "dense"},
}
del STEP_CASES["self-contrast"]  # It is the unsupervised method's default.


@pytest.fixture(autouse=True)
def _register_plugin(empty_registry):
    components.register_file(PLUGIN)


@pytest.fixture
def cpu_generators(monkeypatch):
    """The meta device has no generators. `MetaOperatorRecorder` discards these ones."""
    make_generator = rng.make_generator

    def make_cpu_generator(seed, purpose, step=0, device=None):
        return make_generator(seed, purpose, step)

    monkeypatch.setattr(rng, "make_generator", make_cpu_generator)


class MetaOperatorRecorder(TorchDispatchMode):
    """Records each operator, and rejects a host tensor, whose copy would synchronise too.

    Attributes:
        calls: Each operator with its arguments, where a tensor is reduced to its shape and dtype.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        leaves = tree_leaves([arguments, options])
        is_on_device = all(leaf.is_meta for leaf in leaves if isinstance(leaf, torch.Tensor))
        assert is_on_device, f"{operator} takes a tensor from the host"
        self.calls.append([str(operator), *map(describe_argument, leaves)])
        is_optimizer_step = re.search("_fused_(adamw|sgd)", str(operator))  # It has no meta kernel.
        options = dict(options or {})
        if "generator" in options:
            options["generator"] = None
        return None if is_optimizer_step else operator(*arguments, **options)


def describe_argument(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return "generator" if isinstance(value, torch.Generator) else value


def make_meta_method(values):
    """Return a method and a batch, both on the meta device."""
    settings = resolve_settings({"widths": [16, 16], "precision": "float32", **values})
    model = build_model(settings, (3, 4), create_task(range(3)))
    method = build_method(settings, model.network.to("meta"), get_model_spec(settings, model))
    x, y = make_batch()
    return method.to("meta"), Batch(x.to("meta", settings.input_dtype), y.to("meta"))


def record_step(method, batch, progress):
    """Return the calls that a CUDA graph would capture."""
    method.state.on_device = True
    method.start_step(progress)
    with torch.no_grad(), MetaOperatorRecorder() as recorder:
        method.train_step(batch, method.state)
    return recorder.calls


@pytest.mark.parametrize("name", METHODS)
def test_a_method_learns_and_an_interrupted_run_resumes_bit_identically(name, short_readout):
    options = {"method": name, "epochs": 4, "learning_rate": 0.01}
    uninterrupted = train_small(**options)
    assert uninterrupted.summary.test_error < 5
    assert sum(uninterrupted.history[-1].losses) < sum(uninterrupted.history[0].losses)
    resumed = fwdfwd.resume(train_until_step(17, train_small, **options), data=make_blobs())
    runs = uninterrupted, resumed
    assert states_equal(*(load_file(run.path / "checkpoint.safetensors") for run in runs))
    assert resumed.history[-1].losses == uninterrupted.history[-1].losses


# The ensemble method has no graph. `test_ensemble.py` checks that its layers are independent.
@pytest.mark.parametrize("name", [name for name in METHODS if name != "ensemble"])
def test_every_layer_is_updated_and_only_backprop_has_a_graph_across_layers(name, monkeypatch):
    method = make_method(name, activation="gelu")  # ReLU layers would not use autograd.
    layers = method.network.layers
    inputs_have_graph = {}

    def watch_inputs(index, project):
        def record_and_project(inputs):
            inputs_have_graph[index] = inputs_have_graph.get(index) or inputs.requires_grad
            return project(inputs)

        return record_and_project

    for index, layer in enumerate(layers):
        monkeypatch.setattr(layer, "project", watch_inputs(index, layer.project))
    initial_states = list(map(copy_state, layers))
    run_steps(method, range(3))
    is_end_to_end = name in END_TO_END_METHODS
    assert inputs_have_graph == {0: False, 1: is_end_to_end, 2: is_end_to_end}
    assert not any(map(states_equal, initial_states, map(copy_state, layers)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", STEP_CASES)
def test_a_step_has_no_host_synchronisation(case, precision, cpu_generators):
    if (case, precision) == ("ensemble", "bfloat16"):
        pytest.skip("This method has only float32.")
    method, batch = make_meta_method(STEP_CASES[case] | {"precision": precision})
    with MetaOperatorRecorder():
        assert method.run_step(batch, Progress(FLUSH_INTERVAL - 1, 300)).is_meta


@pytest.mark.parametrize("case", STEP_CASES)
def test_a_step_is_capturable(case, cpu_generators):
    method, batch = make_meta_method(STEP_CASES[case])
    phase = method.plan_phases(1000)[-1]
    expected = record_step(method, batch, Progress(phase.steps[0], 1000))
    factors = dict(method.state.factors)
    generators = dict(method.state.generators)
    assert expected
    for step in phase.steps[FLUSH_INTERVAL - 1], phase.steps[-1]:
        assert record_step(method, batch, Progress(step, 1000)) == expected
    assert all(method.state.factors[name] is factor for name, factor in factors.items())
    assert method.state.generators == generators


def test_a_step_of_the_unsupervised_refit_is_capturable(cpu_generators):
    method, batch = make_meta_method({"method": "unsupervised"})
    first, last = (record_step(method, batch, Progress(step, 300, True)) for step in (0, 299))
    assert first == last


def test_augmentation_has_no_host_synchronisation():
    images = torch.empty(5, 8, 8, 3, dtype=torch.uint8, device="meta")
    with MetaOperatorRecorder():
        assert Augmentation(ImageShape(8, 8, 3), 0.1, 0.1, True, 0.2)(images, None).is_meta


@pytest.mark.parametrize("synchronise", [float, torch.nonzero, lambda x: torch.eye(1).to(x)])
def test_the_recorder_detects_host_synchronisation(synchronise):
    with pytest.raises((RuntimeError, AssertionError)), MetaOperatorRecorder():
        synchronise(torch.empty(1, device="meta"))


def test_the_recorder_detects_a_number_that_depends_on_the_step():
    method, batch = make_meta_method({})
    method.train_step = lambda batch, state: batch.inputs * (state.step + 2)
    first, second = (record_step(method, batch, Progress(step, 9)) for step in (0, 1))
    assert first != second


def find_method_comparisons(source):
    """Yield the line and the name for each comparison of a variable with a method's name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            operands = [node.subject, *(case.pattern for case in node.cases)]
        else:
            continue
        variables = " ".join(
            getattr(child, "id", None) or getattr(child, "attr", "")
            for operand in operands
            for child in ast.walk(operand)
        )
        # Settings, recipes and a study's grids share some names with methods.
        is_lookup = isinstance(operands[0], ast.Constant)
        is_other_name = is_lookup or re.search("key|recipe|grid", variables)
        if is_other_name and "method" not in ast.unparse(node):
            continue
        for operand in operands:
            children = [operand] if isinstance(operand, ast.Call) else ast.walk(operand)
            for child in children:
                if isinstance(child, ast.Constant) and child.value in METHOD_NAMES:
                    yield child.lineno, child.value


def test_only_a_methods_own_module_compares_against_its_name():
    package = Path(fwdfwd.__file__).parent
    comparisons = [
        f"{path.relative_to(package)}:{line}: {name}"
        for path in package.rglob("*.py")
        for line, name in find_method_comparisons(path.read_text("utf-8"))
        if path != Path(inspect.getfile(BUILT_IN[name]))
    ]
    assert comparisons == []


@pytest.mark.parametrize(
    ("source", "is_comparison"),
    [
        ("settings.method == 'backprop'", True),
        ("name not in ('two-pass', 'other')", True),
        ("'blocks' == values['method']", True),
        ("match name:\n case 'recurrent': pass", True),
        ("'blocks' in overrides", False),
        ("key == 'blocks'", False),
        ("name == values.get('blocks')", False),
    ],
)
def test_the_search_distinguishes_method_names_from_setting_keys(source, is_comparison):
    assert bool(list(find_method_comparisons(source))) == is_comparison
