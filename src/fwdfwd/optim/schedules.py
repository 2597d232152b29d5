"""Values that vary with depth and with time: thresholds and learning rates."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from fwdfwd.core.strict import NonNegative, StrictModel
from fwdfwd.errors import SettingsError


class Ramp(StrictModel):
    """Evenly spaced from the first layer to the last. A rising threshold is the paper's pyramid."""

    first: float = Field(ge=0)
    last: float = Field(ge=0)


ByDepth = NonNegative | list[NonNegative] | Ramp


def expand_by_depth(
    value: float | Sequence[float] | Ramp, depth: int, name: str = "value"
) -> list[float]:
    """Convert a number, a list or a ramp to `depth` numbers. Errors call the setting `name`."""
    if isinstance(value, Ramp):
        increment = (value.last - value.first) / max(1, depth - 1)
        return [value.first + increment * index for index in range(depth)]
    if not isinstance(value, Sequence):
        return [value] * depth
    if len(value) != depth:
        raise SettingsError(
            f"{name} lists {len(value)} values for {depth} layers. Give one for each layer, a "
            "single number, or a ramp such as {first=0.3,last=0.8}."
        )
    return list(value)


class Schedule(StrictModel):
    """A factor that is 1 until the fraction `after` of the run, and reaches `to` at its end.

    With `stairs`, it takes that many values, from 1 to `to`, each for an equal time.
    """

    to: float = Field(1.0, ge=0)
    after: float = Field(0.0, ge=0, lt=1)
    shape: Literal["linear", "cosine", "geometric"] = "linear"
    stairs: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_reachable(self) -> Self:
        if self.stairs == 1 or (self.shape == "geometric" and self.to == 0):
            raise ValueError("it cannot reach `to` with one stair, or reach 0 geometrically")
        return self

    def compute_factor(self, fraction: float) -> float:
        """Return the factor after `fraction` of the run."""
        position = max(0.0, fraction - self.after) / (1 - self.after)
        if self.stairs:
            position = min(1.0, math.floor(position * self.stairs) / (self.stairs - 1))
        if self.shape == "geometric":
            return self.to**position
        if self.shape == "cosine":
            position = (1 - math.cos(math.pi * position)) / 2
        return 1 + (self.to - 1) * position
