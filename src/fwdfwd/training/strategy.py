"""How a model's layers are placed on processes. `fwdfwd.distributed` has the pipeline."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fwdfwd.methods import Method, Settings
from fwdfwd.model.model import Model
from fwdfwd.training.setup import build_method, get_model_spec


class TrainingStrategy:
    """Trains in this process alone.

    Attributes:
        process_count: The number of processes.
        held_layers: The layers to allocate before `create_method` is called, or None for all.
    """

    process_count = 1
    held_layers: range | None = None

    def check_supported(self, settings: Settings, device: torch.device) -> None:
        """Raise a `SettingsError` if this strategy cannot train with `settings` on `device`."""

    def create_method(self, settings: Settings, model: Model, device: torch.device) -> Method:
        """Move `model` to `device`, and return the method that trains it."""
        method = build_method(settings, model.to(device).network, get_model_spec(settings, model))
        method.warn_about_settings()
        return method

    def gather_model(self, model: Model, read_state: Callable[[], Mapping[str, Tensor]]) -> None:
        """Make the trained `model` usable in this process. `read_state` opens its checkpoint."""


SINGLE_PROCESS = TrainingStrategy()
