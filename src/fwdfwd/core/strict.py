"""The base class of every group of settings, and the value ranges that they share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

PositiveInt = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, lt=1)]
IntAsList = BeforeValidator(lambda value: [value] if type(value) is int else value)


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, type coercion and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, strict=True)
