"""The choice between the two default recipes, which needs the data."""

from collections.abc import Iterable, Mapping
from typing import Any

from fwdfwd import recipes
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.dataset import Split
from fwdfwd.errors import SettingsError

SECTIONS = "tables", "tables regression", "images regression"


def refine_default_recipe(name: str, train: Split, overrides: Iterable[Mapping[str, Any]]) -> str:
    """Replace "fast" by "tables" in its `SECTIONS`, unless only "fast" has the user's settings.

    Args:
        name: The result of `recipes.get_default_recipe`.
        train: The training rows.
        overrides: The user's settings for each run that is to use the recipe.
    """
    if name != "fast" or train.recipe_section not in SECTIONS:
        return name
    method = recipes.load_recipe("tables")["tables"]["method"]
    for values in overrides:
        if values.get("method", method) != method:
            return name
        if not _accepts("tables", train, values) and _accepts(name, train, values):
            return name
    return "tables"


def _accepts(name: str, train: Split, overrides: Mapping[str, Any]) -> bool:
    try:
        resolve_settings(recipes.load_recipe(name)[train.recipe_section], overrides)
    except SettingsError:
        return False
    return True
