"""Train neural networks with the Forward-Forward algorithm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fwdfwd.errors import (
    DataError,
    DivergenceError,
    ExportError,
    FwdFwdError,
    RunError,
    SettingsError,
)

if TYPE_CHECKING:
    from fwdfwd import figures, methods, nn
    from fwdfwd.api import load, resume, train
    from fwdfwd.deployment.onnx_export import export
    from fwdfwd.estimator.classifier import FFClassifier
    from fwdfwd.estimator.regressor import FFRegressor
    from fwdfwd.nn.components import register
    from fwdfwd.reports.page import report
    from fwdfwd.runs.run import Run
    from fwdfwd.studies.api import reproduce
    from fwdfwd.sweeps.api import sweep
    from fwdfwd.sweeps.results import Sweep

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "DivergenceError",
    "ExportError",
    "FFClassifier",
    "FFRegressor",
    "FwdFwdError",
    "Run",
    "RunError",
    "SettingsError",
    "Sweep",
    "export",
    "figures",
    "load",
    "methods",
    "nn",
    "register",
    "report",
    "reproduce",
    "resume",
    "sweep",
    "train",
]
_SUBMODULES = {"figures", "methods", "nn"}
_DEFINING_MODULES = {
    "export": "deployment.onnx_export",
    "FFClassifier": "estimator.classifier",
    "FFRegressor": "estimator.regressor",
    "load": "api",
    "register": "nn.components",
    "report": "reports.page",
    "reproduce": "studies.api",
    "resume": "api",
    "Run": "runs.run",
    "sweep": "sweeps.api",
    "Sweep": "sweeps.results",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    """Import PyTorch on first use, so that `fwdfwd --help` does not wait for it."""
    if name in _SUBMODULES:
        return import_module(f"fwdfwd.{name}")
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"fwdfwd.{_DEFINING_MODULES[name]}"), name)
    raise AttributeError(f"module 'fwdfwd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
