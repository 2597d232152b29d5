"""The settings that every method has. A method's own settings are in its module."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator

from fwdfwd.core.strict import IntAsList, NonNegative, PositiveInt, UnitInterval
from fwdfwd.data.dataset import Split
from fwdfwd.data.settings import DataSettings
from fwdfwd.errors import SettingsError
from fwdfwd.nn import components
from fwdfwd.nn.networks import Inference, select_layers
from fwdfwd.optim.schedules import ByDepth, Schedule, expand_by_depth

AUTO_KEYS = "epochs", "batch_size", "learning_rate", "weight_decay"
LayerSelection = Annotated[Literal["all", "after-first", "last"] | list[int], IntAsList]


class Settings(DataSettings):
    """docs/settings.md describes each key. A method's subclass adds keys and overrides hooks."""

    # Whether a step takes labels that are probabilities, as `Task.compute_loss` does.
    supports_regression: ClassVar[bool] = False

    method: str
    widths: Annotated[list[PositiveInt], IntAsList] = Field([512, 512], min_length=1)
    layer: str = "dense"
    activation: str = "relu"
    normalisation: Literal["rms", "length", "standard", "none"] = "rms"

    epochs: PositiveInt = 10
    min_steps: int = Field(0, ge=0)
    batch_size: PositiveInt = 128
    optimizer: Literal["adam", "muon", "sgd"] = "adam"
    learning_rate: ByDepth = 1e-3
    embedding_learning_rate: NonNegative = 0.5
    learning_rate_schedule: Schedule | str = Schedule(to=0.0, after=0.3)
    warmup_steps: int = Field(50, ge=0)
    weight_decay: NonNegative = 0.1
    smoothing: UnitInterval = 0.0
    class_weight: Literal["none", "balanced"] | dict[str, NonNegative] = "none"
    target_bins: Annotated[int, Field(ge=8, le=256)] | Literal[0] = 0
    keep_best: bool = False
    stopping_tolerance: NonNegative = 0.1
    test_every_epoch: bool = False

    auto: frozenset[str] = Field(frozenset(), exclude=True)  # The keys that were given as "auto".
    seed: int = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _collect_auto_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        auto = frozenset(key for key in AUTO_KEYS if values.get(key) == "auto")
        return {"auto": auto} | {key: value for key, value in values.items() if key not in auto}

    @model_validator(mode="after")
    def _check_learning_rates(self) -> Self:
        if self.uses_widths:
            expand_by_depth(self.learning_rate, self.depth, "learning_rate")
        return self

    @property
    def uses_widths(self) -> bool:
        """Whether `widths` gives the layers. Otherwise only the network knows its depth."""
        return True

    @property
    def is_language_model(self) -> bool:
        """Whether the data is a corpus, and the task is to predict its next token."""
        return False

    @property
    def depth(self) -> int:
        return len(self.widths)

    @property
    def uses_global_rng(self) -> bool:
        """Whether the network has code that may draw from the global generators."""
        return bool(self._get_custom_names()) or self._find_custom_method() is not None

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype of a training batch. Built-in layers compute in the dtype of their input."""
        return getattr(torch, self.precision)

    def get_custom_components(self) -> dict[str, Any]:
        """Return the user's components that these settings select, by name."""
        custom = {
            name: components.create_component(key, name)
            for key, name in self._get_custom_names().items()
        }
        method = self._find_custom_method()
        return custom | {self.method: method} if method else custom

    def get_schedule(self, key: str) -> Callable[[float], float]:
        """Return the schedule `key`, as a function from the fraction of the run to a factor."""
        value = getattr(self, key)
        if isinstance(value, Schedule):
            return value.compute_factor
        return components.create_component(key, value)

    def get_training_scale(self, mode: Inference) -> float:
        """Return the factor by which the training loss converts the scores of `mode` to logits."""
        return 1.0

    def get_pipeline_obstacle(self) -> str | None:
        """Return the reason, if there is one, that a layer's step must wait for later layers."""
        return None

    def check_data(self, train: Split) -> None:
        """Raise a `SettingsError` if the method cannot train on `train` with these settings."""

    def check_streaming(self) -> None:
        """Raise a `SettingsError` if these settings need to know the total number of steps."""

    def resolve_for_data(self, train: Split) -> dict[str, Any]:
        """Return values for those of the method's own settings that are "auto"."""
        return {}

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if not self.is_sparse:
            inactive["embedding_learning_rate"] = self.input_description
        if not self.keep_best:
            inactive["stopping_tolerance"] = "keep_best is false"
        if not self.target_bins:
            inactive["target_bins"] = "it is 0, as for classes"
        return inactive

    def _get_custom_names(self) -> dict[str, str]:
        names = {key: getattr(self, key, None) for key in components.BUILT_IN}
        return {
            key: name
            for key, name in names.items()
            if isinstance(name, str) and name not in components.BUILT_IN[key]
        }

    def _find_custom_method(self) -> type | None:
        method = components.get_custom_components().get(self.method)
        return method if inspect.isclass(method) and hasattr(method, "settings_class") else None


class GoodnessSettings(Settings):
    """The settings of the Forward-Forward methods."""

    # Without normalisation, a layer could read its goodness from that of the previous layer.
    normalisation: Literal["rms", "length", "standard"] = "rms"
    sharpness: Annotated[float, Field(gt=0)] | Literal["width"] = 16.0
    goodness: str = "mean-square"
    between: str = "nothing"
    order: Literal["together", "layerwise"] = "together"

    @model_validator(mode="after")
    def _check_voters(self) -> Self:
        select_layers(getattr(self, "voters", "all"), self.depth)
        return self

    def get_sharpness(self, index: int) -> float:
        """Return the factor from goodness to logits in layer `index`."""
        return self.widths[index] if self.sharpness == "width" else self.sharpness

    def get_training_scale(self, mode: Inference) -> float:
        return self.get_sharpness(-1) if mode == "goodness" else 1.0

    def check_streaming(self) -> None:
        if self.order == "layerwise":
            raise SettingsError("A stream has no end to divide among layers. Set order=together.")

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if self.depth == 1:
            inactive["between"] = "there is only one layer"
        return inactive
