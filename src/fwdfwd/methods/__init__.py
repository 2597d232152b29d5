"""Learning methods. Each is one module, with its settings, its network's builder and its step.

A custom method subclasses `Method`, and is registered with `fwdfwd.register`.
"""

from fwdfwd.data.batches import Batch
from fwdfwd.errors import MissingComponentError
from fwdfwd.methods.backprop import Backprop
from fwdfwd.methods.base import Diagnostics, Method, ModelSpec
from fwdfwd.methods.blocks import LocalBlocks
from fwdfwd.methods.ensemble import Ensemble
from fwdfwd.methods.every_layer import EveryLayer
from fwdfwd.methods.recurrent import Recurrent
from fwdfwd.methods.sequential import LayerInputs, SequentialMethod
from fwdfwd.methods.settings import Settings
from fwdfwd.methods.shared.dense_layers import build_dense_layers
from fwdfwd.methods.step_state import StepState
from fwdfwd.methods.two_pass import TwoPass
from fwdfwd.methods.unsupervised import Unsupervised
from fwdfwd.nn.components import get_custom_components

__all__ = [
    "Batch",
    "Diagnostics",
    "LayerInputs",
    "Method",
    "ModelSpec",
    "SequentialMethod",
    "Settings",
    "StepState",
    "build_dense_layers",
    "get_method",
    "get_methods",
]

BUILT_IN: dict[str, type[Method]] = {
    method.settings_class.model_fields["method"].default: method
    for method in (EveryLayer, TwoPass, Recurrent, Unsupervised, LocalBlocks, Ensemble, Backprop)
}
DEFAULT_METHOD = next(iter(BUILT_IN))


def get_methods() -> dict[str, type[Method]]:
    """Return the built-in and the registered methods, by name."""
    custom = {
        name: component
        for name, component in get_custom_components().items()
        if isinstance(component, type) and issubclass(component, Method) and name not in BUILT_IN
    }
    return BUILT_IN | custom


def get_method(name: object) -> type[Method]:
    """Return the method that the setting `method` names."""
    methods = get_methods()
    if not isinstance(name, str) or name not in methods:
        raise MissingComponentError(
            f"method = {name!r}: should be one of {', '.join(methods)}. Pass the file of a custom "
            "method with --plugin, or in Python register it: fwdfwd.register(method)."
        )
    return methods[name]
