"""Resolves a recipe and the user's overrides to validated settings."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from fwdfwd.errors import SettingsError
from fwdfwd.methods import DEFAULT_METHOD, Settings, get_method, get_methods
from fwdfwd.nn.components import combine_blocks, combine_modules, get_component_name
from fwdfwd.optim.schedules import Schedule

RecipeValues = Mapping[str, Mapping[str, Any]]
"""A recipe's values for each kind of data."""

SYNONYMS = {"lr": "learning_rate", "layers": "widths", "hidden": "widths", "k": "threshold"}
EXAMPLES = {"Ramp": "ramp such as {first=0.3,last=0.8}", "Schedule": "schedule such as {to=0}"}


def get_setting_keys() -> set[str]:
    """Return the keys of all built-in and registered methods."""
    methods = get_methods().values()
    return {key for method in methods for key in method.settings_class.model_fields} - {"auto"}


def check_recipe(recipe: RecipeValues) -> None:
    """Validate a recipe for every kind of data. Each value must have an effect on some kind."""
    inactive: dict[str, str] = {}
    active_keys: set[str] = set()
    for section, values in recipe.items():
        reasons = _validate(values).get_inactive_settings()
        if section.endswith("regression"):  # It has defaults that the recipe does not state.
            continue
        active_keys |= values.keys() - reasons.keys()
        inactive = {key: reason for key, reason in reasons.items() if key in values} | inactive
    _raise_inactive({key: reason for key, reason in inactive.items() if key not in active_keys})


def requires_labels(recipe: RecipeValues, overrides: Mapping[str, Any]) -> bool:
    """Return whether every row needs a label. Readers must know before the data's kind is known."""
    names = (overrides.get("method", v.get("method", DEFAULT_METHOD)) for v in recipe.values())
    return all(get_method(to_plain_value(name)).settings_class.needs_labels for name in names)


def requires_corpus(recipe: RecipeValues) -> bool:
    """Return whether the recipe is of a language model, so that its data is one running text."""
    return "corpus" in recipe


def resolve_settings(
    recipe: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    drop_inactive: bool = False,
) -> Settings:
    """Apply `overrides` to a recipe's values for one kind of data.

    A recipe's value that has no effect is dropped, so `loss=pairwise` works with a recipe that has
    a threshold. An override that has none is an error, unless `drop_inactive` is set.
    """
    base = _validate(recipe)
    overrides = to_plain_value(overrides or {})
    if not overrides:
        return _reset_inactive(base)
    method = overrides.get("method", base.method)
    fields = get_method(method).settings_class.model_fields
    if drop_inactive:
        other_keys = get_setting_keys() - fields.keys()
        overrides = {key: value for key, value in overrides.items() if key not in other_keys}
    values = {key: value for key, value in recipe.items() if key in fields}
    if overrides.get("epochs", "auto") != "auto":  # An explicit number of epochs is exact.
        values.pop("min_steps", None)
    for key, override in overrides.items():
        previous: Any = getattr(base, key, None)
        is_partial = isinstance(override, dict) and hasattr(previous, "model_dump")
        values[key] = dict(previous) | override if is_partial else override
    settings = _validate(values)
    if not drop_inactive:
        inactive_keys = overrides.keys() & settings.get_inactive_settings().keys()
        reject_inactive_settings(settings, inactive_keys)
    for key, override in overrides.items():
        schedule = getattr(settings, key)
        if isinstance(schedule, Schedule) and schedule.to == 1 and "to" not in dict(override):
            raise SettingsError(f"{key} has no effect until it has a `to` other than 1.")
    return _reset_inactive(settings)


def reject_inactive_settings(settings: Settings, keys: Iterable[str]) -> None:
    """Raise a `SettingsError` that says why each of `keys` has no effect, if there are any."""
    reasons = settings.get_inactive_settings()
    default_reason = f"the method is {settings.method}."
    _raise_inactive(
        {key: reasons.get(key, (default_reason + _list_owners(key)).rstrip(".")) for key in keys}
    )


def get_active_values(settings: Settings) -> dict[str, Any]:
    """Return every setting that has an effect, as a recipe would give it."""
    values = settings.model_dump() | dict.fromkeys(settings.auto, "auto")
    inactive = settings.get_inactive_settings()
    return {key: value for key, value in values.items() if key not in inactive}


def to_plain_value(value: Any, key: str | None = None) -> Any:
    """Convert `value` to the types of TOML. A component is registered, and becomes its name.

    Args:
        value: A setting's value, or a mapping of them.
        key: The setting's name. Without one, a container of modules is taken for `blocks`.
    """
    if key in (None, "blocks"):
        value = combine_blocks(value)
    elif key == "head":
        value = combine_modules(value)
    if isinstance(value, Mapping):
        return {str(name): to_plain_value(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_plain_value(item, key) for item in value]
    if callable(value):
        return get_component_name(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if hasattr(value, "__fspath__") else value


def _validate(values: Mapping[str, Any]) -> Settings:
    method = values.get("method", DEFAULT_METHOD)
    try:
        settings = get_method(method).settings_class.model_validate({**values, "method": method})
    except ValidationError as error:
        raise SettingsError("\n".join(_describe_errors(error, values, method))) from None
    settings.get_custom_components()  # Raises an error for a name that is not registered.
    return settings


def _reset_inactive(settings: Settings) -> Settings:
    """Give each inactive setting its default, as in a config that omits it."""
    fields = type(settings).model_fields
    keys = settings.get_inactive_settings().keys() - settings.auto
    return settings.model_copy(update={key: fields[key].default for key in keys})


def _list_owners(key: str) -> str:
    methods = get_methods()
    owners = [name for name, method in methods.items() if key in method.settings_class.model_fields]
    return f" It belongs to: {', '.join(owners)}." if 0 < len(owners) < len(methods) else ""


def _raise_inactive(reasons: Mapping[str, str]) -> None:
    if reasons:
        lines = (f"{key} has no effect: {reasons[key]}." for key in sorted(reasons))
        raise SettingsError("\n".join(lines))


def _describe_errors(error: ValidationError, values: Mapping[str, Any], method: str) -> list[str]:
    """Return one line for each invalid setting. Pydantic gives one for each member of a union."""
    lines = []
    reasons: dict[str, list[str]] = {}
    for detail in error.errors():
        reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        key, *fields = map(str, detail["loc"] or [""])
        if not key:
            lines.append(reason)
        elif key.endswith("schedule") and detail["type"] == "string_type":
            continue  # A schedule may also be the name of a custom one.
        elif detail["type"] != "extra_forbidden":
            if detail["type"] == "missing":
                reason = "should have both first and last" if fields else "is required"
            reasons.setdefault(key, []).append(reason[0].lower() + reason[1:])
        elif fields:
            known = ", ".join(Schedule.model_fields) if key.endswith("schedule") else "first, last"
            lines.append(f"{key} has no field {fields[-1]!r}. Its fields are {known}.")
        else:
            lines.append(_describe_unknown_key(key, method))
    for key, key_reasons in reasons.items():
        text = ", or ".join(dict.fromkeys(key_reasons)).replace("or should be", "or")
        for name, example in EXAMPLES.items():
            text = text.replace(f"valid dictionary or instance of {name}", example)
        subject = f"{key} = {reprlib.repr(values[key])}" if key in values else key
        lines.append(f"{subject}: {text}.")
    return lines


def _describe_unknown_key(key: str, method: str) -> str:
    known_keys = get_setting_keys()
    if key in known_keys:
        return f"{key} has no effect with the {method} method.{_list_owners(key)}"
    matches = difflib.get_close_matches(key.lower(), known_keys | set(SYNONYMS), n=1)
    hint = f" Did you mean {SYNONYMS.get(matches[0], matches[0])!r}?" if matches else ""
    return f"Unknown setting {key!r}.{hint}"
