"""What a run records of the user's components, and the checks when they are supplied again.

A run stores each component's name and the digests of its code, and never the code itself.
"""

import copy
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fwdfwd.config.validation import to_plain_value
from fwdfwd.errors import MissingComponentError, SettingsError
from fwdfwd.methods.settings import Settings
from fwdfwd.nn.component_digests import compute_digests
from fwdfwd.nn.components import (
    check_unchanged,
    create_component,
    find_component,
    get_custom_components,
    register,
    register_all,
)
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.records import Manifest

Blocks = Iterable[Callable[..., Any]] | Callable[..., Any] | str
"""A sequence of modules, a function that returns one, or the registered name of either."""


def compute_component_digests(settings: Settings) -> dict[str, dict[str, str]]:
    """Return the digests of each custom component in `settings`, by name and then by kind."""
    components = settings.get_custom_components()
    return {name: compute_digests(component) for name, component in components.items()}


def read_verified_settings(
    directory: RunDirectory, manifest: Manifest, blocks: Blocks | None
) -> Settings:
    """Return a run's settings, after checking that its custom components are unchanged.

    Args:
        directory: The run.
        manifest: Its manifest.
        blocks: The run's custom blocks, or None if they are registered or it has none.
    """
    digests = manifest.part_digests
    blocks_name = str(directory.read_config().get("blocks"))
    if blocks_name in digests:
        _register_blocks(directory, blocks, blocks_name, digests[blocks_name])
    elif blocks is not None:
        raise SettingsError(
            f"blocks has no effect: {directory.path} was not trained with custom blocks."
        )
    settings = directory.read_settings()
    for name, component in settings.get_custom_components().items():
        if name in digests and name != blocks_name:  # Format 1 has no digests.
            check_unchanged(name, component, digests[name])
    return settings


def get_initial_weights(settings: Settings) -> dict[str, Tensor]:
    """Return the tensors of the user's blocks, if those are modules and not a function.

    Every other initial weight is determined by the seed.
    """
    blocks = get_custom_components().get(getattr(settings, "blocks", ""))
    return _get_tensors(blocks) if isinstance(blocks, nn.Module) else {}


def read_initial_components(directory: RunDirectory, settings: Settings) -> dict[str, nn.Module]:
    """Return a copy of the user's blocks with the weights that the run started from, by name."""
    if not get_initial_weights(settings):
        return {}
    name = settings.model_dump()["blocks"]
    blocks = copy.deepcopy(find_component("blocks", name))
    directory.restore_initial_weights(_get_tensors(blocks))
    return {name: blocks}


@contextmanager
def use_components(components: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Register `components` by name, and on exit restore the registrations that they replaced."""
    registered = get_custom_components()
    replaced = {name: registered[name] for name in components if name in registered}
    register_all(components)
    try:
        yield
    finally:
        register_all(replaced)


def _register_blocks(
    directory: RunDirectory, blocks: Blocks | None, name: str, expected_digests: Mapping[str, str]
) -> None:
    """Register `blocks` under the `name` that the run stores, if they have `expected_digests`."""
    advice = (
        "Pass the same blocks as in training: blocks=... in Python, or --plugin with a file that "
        "defines them. Keep their form, a function or a list. Their weights do not matter."
    )
    if blocks is None and name not in get_custom_components():
        raise MissingComponentError(
            f"{directory.path} was trained with custom blocks ({name}). {advice}"
        )
    # The conversion registers `blocks`, and rejected ones must not replace any of the same name.
    with use_components(dict(get_custom_components())):
        given_name = name if blocks is None else to_plain_value({"blocks": blocks})["blocks"]
        if not isinstance(given_name, str):
            raise SettingsError(
                "blocks must be a sequence of modules, or a function that returns one, got "
                f"{reprlib.repr(blocks)}."
            )
        component = find_component("blocks", given_name)
        instance = create_component("blocks", given_name)
    try:
        check_unchanged(name, instance, expected_digests)
    except SettingsError:
        raise SettingsError(
            f"The blocks differ in structure or code from those that {directory.path} was "
            f"trained with ({name}). {advice}"
        ) from None
    register(component, name)


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.detach()
        for name, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }
