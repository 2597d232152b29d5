"""The settings and the builder of a stack of convolutional layers."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.core.strict import IntAsList, PositiveInt
from fwdfwd.errors import SettingsError
from fwdfwd.methods.settings import Settings
from fwdfwd.methods.shared.dense_layers import (
    check_weight_count,
    get_layer_class,
    get_layer_options,
)
from fwdfwd.nn.components import find_component
from fwdfwd.nn.conv import Conv

MAX_FIRST_SIDE = 16  # In pixels, of the first layer's output.


class ConvSettings(Settings):
    pooling: Annotated[Literal["auto"] | list[PositiveInt], IntAsList] = "auto"
    shortcuts: bool = False
    grid: PositiveInt = 4

    @model_validator(mode="after")
    def _check_pooling(self) -> Self:
        if self.pooling != "auto" and len(self.pooling) != self.depth:
            raise SettingsError(
                f"pooling lists {len(self.pooling)} values for {self.depth} layers. Give one for "
                "each layer, with 1 for none, or auto."
            )
        return self

    @property
    def is_conv(self) -> bool:
        custom = find_component("layer", self.layer)
        return self.layer == "conv" or (isinstance(custom, type) and issubclass(custom, Conv))

    def get_pixel_requirements(self) -> list[str]:
        requirements = super().get_pixel_requirements()
        return [*requirements, f"layer={self.layer}"] if self.is_conv else requirements

    def get_inactive_settings(self) -> dict[str, str]:
        keys = [] if self.is_conv else ["pooling", "shortcuts", "grid"]
        return super().get_inactive_settings() | dict.fromkeys(keys, "the layers are dense")

    def get_pooling_sizes(self, image_shape: ImageShape) -> list[int]:
        """Return the side of each layer's pooling window.

        With "auto", the first layer shrinks the image to `MAX_FIRST_SIDE`. Evenly spaced layers
        then halve it, until it has the size of the grid.
        """
        if self.pooling != "auto":
            return self.pooling
        side = round((image_shape.height * image_shape.width) ** 0.5)
        sizes = [-(-side // MAX_FIRST_SIDE)] + [1] * (self.depth - 1)
        halving_count = (max(0, -(-side // sizes[0]) - 1) // self.grid).bit_length()
        for number in range(halving_count):
            sizes[min(self.depth - 1, 1 + number * self.depth // halving_count)] *= 2
        return sizes


def build_conv_layers(
    settings: ConvSettings, image_shape: ImageShape, base_class: type[Conv], **arguments: Any
) -> Iterator[Conv]:
    """Yield a layer of `base_class`, or a custom subclass, for each of the `widths`."""
    layer_class = get_layer_class(settings, base_class)
    check_weight_count([image_shape.channels, *settings.widths], multiplier=9)
    for index, pooling in enumerate(settings.get_pooling_sizes(image_shape)):
        layer = layer_class(
            image_shape,
            settings.widths[index],
            pooling=pooling,
            shortcut=settings.shortcuts,
            grid=settings.grid,
            **get_layer_options(settings, index),
            **arguments,
        )
        image_shape = layer.output
        yield layer
