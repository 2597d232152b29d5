"""Builds the dense layers that the settings describe."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from fwdfwd.core import rng
from fwdfwd.errors import SettingsError
from fwdfwd.methods.settings import GoodnessSettings, Settings
from fwdfwd.nn.black_box import BlackBoxTransform
from fwdfwd.nn.components import create_component
from fwdfwd.nn.conv import Conv
from fwdfwd.nn.layers import Dense

MAX_WEIGHTS = 2_000_000_000  # With Adam's moments and a gradient, 32 GB.


def build_dense_layers(
    settings: Settings,
    input_size: int,
    layer_class: type[Dense] = Dense,
    adds_inputs: bool = False,
    **arguments: Any,
) -> Iterator[Dense]:
    """Yield a layer for each of the `widths` in `settings`.

    Args:
        settings: The run's settings.
        input_size: The number of inputs of the first layer.
        layer_class: The class to use, unless the setting `layer` gives a subclass of it.
        adds_inputs: Whether the method adds values to the features, which changes their norm.
        arguments: Further arguments for each layer.
    """
    layer_class = get_layer_class(settings, layer_class)
    sizes = [input_size, *settings.widths]
    check_weight_count(sizes)
    for index, (inputs, width) in enumerate(pairwise(sizes)):
        options = get_layer_options(settings, index, adds_inputs)
        is_embedding = index == 0 and settings.is_sparse
        yield layer_class(inputs, width, embedding=is_embedding, **options, **arguments)


def get_layer_class(settings: Settings, base_class: type[Dense]) -> Any:
    """Return the subclass of `base_class` that the setting `layer` selects."""
    layer_class = create_component("layer", settings.layer) or base_class
    if settings.layer == "conv" and not issubclass(base_class, Conv):
        raise SettingsError(f"The {settings.method} method does not support layer=conv.")
    if not (isinstance(layer_class, type) and issubclass(layer_class, base_class)):
        raise SettingsError(
            f"The {settings.method} method needs a layer that subclasses nn.{base_class.__name__}. "
            "To train any other modules, pass them as `blocks`."
        )
    return layer_class


def check_weight_count(sizes: list[int], multiplier: int = 1) -> None:
    """Reject layers of these `sizes`, with `multiplier` weights for each pair of units, if huge."""
    weight_count = multiplier * sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    if weight_count > MAX_WEIGHTS:
        raise SettingsError(
            f"widths make {weight_count:,} weights, and the limit is {MAX_WEIGHTS:,}."
        )


def get_layer_options(settings: Settings, index: int, adds_inputs: bool = False) -> dict[str, Any]:
    """Return the keyword arguments of `Dense` for layer `index`."""
    # A table's magnitudes matter, and centred rows already have unit RMS.
    is_by_column = settings.scaling in ("standardise", "robust")
    is_normalised = settings.scaling == "centre" and settings.normalisation in ("rms", "standard")
    keeps_inputs = index == 0 and (is_by_column or (is_normalised and not adds_inputs))
    options: dict[str, Any] = {
        "activation": create_component("activation", settings.activation),
        "normalise": "none" if keeps_inputs else settings.normalisation,
        "generator": rng.make_generator(settings.seed, "weights", index),
    }
    if isinstance(settings, GoodnessSettings):
        options["goodness"] = create_component("goodness", settings.goodness)
        if index and (box := create_component("between", settings.between)):
            options["normalise"] = BlackBoxTransform(box, options["normalise"])
    return options
