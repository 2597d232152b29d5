"""The registry of components: built-in and custom callables that a setting selects by name.

A run stores only a component's name, and loading a run never imports code.
"""

import copy
import functools
import hashlib
import inspect
import re
import runpy
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fwdfwd.core.outputs import StrPath
from fwdfwd.errors import MissingComponentError, SettingsError
from fwdfwd.nn.activations import ACTIVATIONS
from fwdfwd.nn.component_digests import compute_digests
from fwdfwd.nn.goodness import mean_square
from fwdfwd.nn.heads import HEAD_NAMES
from fwdfwd.nn.losses import pairwise_loss, soft_pairwise_loss, threshold_loss
from fwdfwd.nn.negatives import hard_negatives, hybrid_negatives, random_negatives, self_contrast

Component = TypeVar("Component", bound=Callable[..., Any])
Components = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]

PLUGIN_MODULE = "fwdfwd_plugin"
# The settings that take a component, and the built-in values of each.
BUILT_IN: dict[str, Mapping[str, Any]] = {
    "activation": ACTIVATIONS,
    "goodness": {"mean-square": mean_square},
    "loss": {
        "threshold": threshold_loss,
        "pairwise": pairwise_loss,
        "soft-pairwise": soft_pairwise_loss,
    },
    "negatives": {
        "random": random_negatives,
        "hard": hard_negatives,
        "hybrid": hybrid_negatives,
        "self-contrast": self_contrast,
    },
    "threshold_schedule": {},
    "learning_rate_schedule": {},
    "layer": {"dense": None, "conv": None},
    "between": {"nothing": None},
    "blocks": {"dense": None, "causal": None},
    "head": {name: name for name in [*HEAD_NAMES, "goodness"]},
}
# Stored runs name their custom components, so the set of reserved names can never grow.
_RESERVED = {
    name: component
    for key in ("activation", "goodness", "loss", "negatives", "layer", "between")
    for name, component in BUILT_IN[key].items()
}
_CLASS_KEYS = "layer", "blocks", "head"  # These settings take a class itself, not an instance.
_custom: dict[str, Callable[..., Any]] = {}


def register(part: Component, name: str | None = None) -> Component:
    """Let settings select a function, class or module by name. It also works as a decorator.

    Args:
        part: A component, such as a goodness function, or a subclass of `fwdfwd.methods.Method`.
        name: The default is the name of its definition.
    """
    if not callable(part):
        raise SettingsError(f"A component must be callable, got {type(part).__name__}.")
    if name in _RESERVED:
        raise SettingsError(f"{name!r} is the name of a built-in component. Choose another.")
    if isinstance(part, nn.Sequential) and len(part):
        register(combine_blocks(part))  # The name that a run stores if it is `blocks`.
    _custom[name or _derive_name(part)] = part
    return part


def register_all(components: Components) -> None:
    """Register each component, under its key if `components` is a mapping."""
    if isinstance(components, Mapping):
        for name, component in components.items():
            register(component, name)
    else:
        for component in components:
            register(combine_modules(component))


def register_file(path: StrPath) -> None:
    """Run a Python file, and register the functions, classes and modules that it defines."""
    filename = str(Path(path).absolute())  # Its source is read later, from any working directory.
    try:
        variables = runpy.run_path(filename, run_name=PLUGIN_MODULE)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == filename]
        location = f"{path}, line {lines[-1]}" if lines else path
        raise SettingsError(f"{location}: {type(error).__name__}: {error}") from error
    for name, variable in variables.items():
        value = combine_modules(variable)
        is_defined_here = getattr(value, "__module__", "") == PLUGIN_MODULE and callable(value)
        if not (is_defined_here or isinstance(value, nn.Module | functools.partial)):
            continue
        get_component_name(value)  # Also register the name that a run from Python stores.
        if name in _RESERVED:
            warnings.warn(
                f"{name} means the built-in component. Rename it in {path}.", stacklevel=2
            )
        else:
            register(value, name)


def combine_modules(value: Any) -> Any:
    """Convert a list of blocks to an `nn.ModuleList`. Return any other value unchanged."""
    if not isinstance(value, list | tuple) or not any(isinstance(v, nn.Module) for v in value):
        return value
    if not all(map(callable, value)):
        return value
    return nn.ModuleList(v if isinstance(v, nn.Module) else _FunctionBlock(v) for v in value)


def combine_blocks(value: Any) -> Any:
    """Like `combine_modules`, for any container of blocks, so that all of them get one name."""
    is_container = isinstance(value, nn.Sequential | nn.ModuleList | Iterator | ValuesView)
    return combine_modules(list(value) if is_container else value)


def get_custom_components() -> Mapping[str, Any]:
    """Return every registered custom component, by name."""
    return _custom


def get_component_name(component: Callable[..., Any]) -> str:
    """Return the name of `component`, after registering it if it has none."""
    for name, known in (_custom | _RESERVED).items():
        if known is component:
            return name
    return _derive_name(register(component))


def find_component(key: str, name: str) -> Any:
    """Return the component `name` of the setting `key`, without copying or instantiating it."""
    if name in BUILT_IN[key]:
        return BUILT_IN[key][name]
    if name not in _custom and key == "blocks":
        raise MissingComponentError(
            f"blocks = {name!r} is not registered. Pass the same modules, or the function that "
            "creates them, as `blocks=`, or pass the file that defines them with --plugin."
        )
    if name not in _custom:
        expected = f"one of {', '.join(BUILT_IN[key])}"
        if not BUILT_IN[key]:
            expected = "a schedule such as {to=0}"
        if _custom:
            expected += f", or a registered component ({', '.join(_custom)})"
        raise MissingComponentError(
            f"{key} = {name!r}: should be {expected}. Pass the file of a custom component with "
            f"--plugin, or in Python register it: fwdfwd.register(part)."
        )
    return _custom[name]


def create_component(key: str, name: str) -> Any:
    """Return the component `name` of the setting `key`. Each call gets a module of its own."""
    component = find_component(key, name)
    if key == "blocks":
        component = combine_blocks(component)
    if inspect.isclass(component) and key not in _CLASS_KEYS:
        return component()
    return copy.deepcopy(component) if isinstance(component, nn.Module) else component


def check_unchanged(name: str, component: object, expected_digests: Mapping[str, str]) -> None:
    """Reject a component whose code differs from that which had `expected_digests` in training."""
    digests = compute_digests(component)
    kind = next((kind for kind in digests if kind in expected_digests), None)
    if kind is None:
        warnings.warn(
            f"Cannot verify that the component {name!r} is unchanged: it has no source file, or "
            "had none in training, and the Python version differs.",
            stacklevel=2,
        )
    elif digests[kind] != expected_digests[kind]:
        raise SettingsError(
            f"The code of the component {name!r}, or a function or constant that it uses, has "
            "changed since training. Pass the original with --plugin or parts=, or train a new run."
        )


def filter_arguments(component: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Return those `arguments` that `component` declares as parameters."""
    function = component.forward if isinstance(component, nn.Module) else component
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def in_numpy(function: Callable[[Any], Any]) -> Callable[[Tensor], Tensor]:
    """Wrap a function of NumPy arrays as a black box that works on tensors, on any device."""

    @functools.wraps(function)
    def on_tensors(inputs: Tensor) -> Tensor:
        array_dtype = torch.promote_types(inputs.dtype, torch.float32)  # NumPy has no bfloat16.
        outputs = function(inputs.detach().to("cpu", array_dtype).numpy())
        dtype = inputs.dtype if inputs.is_floating_point() else array_dtype
        return torch.from_numpy(np.ascontiguousarray(outputs)).to(inputs.device, dtype)

    return on_tensors


class _FunctionBlock(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Any:
        return self.function(inputs)

    def extra_repr(self) -> str:
        return _derive_name(self.function)


def _derive_name(component: Callable[..., Any]) -> str:
    """Return a definition's name. Lambdas, closures and instances get a digest as a suffix."""
    if isinstance(component, nn.ModuleList):  # Its code has a digest of its own, in the manifest.
        return f"blocks-{_hash_repr(component)}"
    inner = inspect.unwrap(component)
    function = getattr(component, "func", component)
    name = getattr(function, "__name__", type(component).__name__).strip("<>")
    is_definition = inspect.isclass(component) or inspect.isroutine(inner)
    is_ambiguous = name == "lambda" or name in _RESERVED or getattr(inner, "__closure__", None)
    return name if is_definition and not is_ambiguous else f"{name}-{_compute_suffix(component)}"


def _compute_suffix(component: Any) -> str:
    """Return the digest in an anonymous component's name. It is part of the run format."""
    description: object
    if isinstance(component, functools.partial):
        description = _compute_suffix(component.func), component.args, component.keywords
    elif inspect.isfunction(function := inspect.unwrap(component)):
        variables = inspect.getclosurevars(function)
        constants = {k: v for k, v in variables.globals.items() if isinstance(v, int | float | str)}
        cells = {k: v for k, v in variables.nonlocals.items() if k != "__class__"}
        description = _describe_code(function.__code__), function.__defaults__, cells, constants
    elif inspect.isclass(component):
        methods = filter(inspect.isfunction, vars(component).values())
        description = [_compute_suffix(method) for method in methods]
    else:
        attributes = getattr(component, "__dict__", None)
        description = _compute_suffix(type(component)), component, attributes
    return _hash_repr(description)


def _hash_repr(value: object) -> str:
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(value)).encode()).hexdigest()[:6]


def _describe_code(code: Any) -> object:
    constants = [_describe_code(v) if inspect.iscode(v) else v for v in code.co_consts]
    return code.co_code, code.co_names, constants
