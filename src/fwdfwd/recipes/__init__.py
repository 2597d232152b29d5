"""Recipes: TOML files of settings, with an optional section for each kind of data."""

import os
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Any

from fwdfwd.errors import SettingsError

NAMES = (
    "fast",
    "tables",
    "accurate",
    "augmented",
    "conv",
    "blocks",
    "lm",
    "lm-accurate",
    "sequence",
    "unsupervised",
    "recurrent",
    "paper",
    "paper-sgd",
    "paper-adam",
    "hinton",
    "pairwise",
    "backprop",
)
# Each kind of data, and the defaults that it overrides.
SECTIONS: dict[str, dict[str, Any]] = {
    "images": {},
    "tables": {"scaling": "robust"},
    "text": {"scaling": "standardise", "vectors": "learned"},
}
TARGET_BINS = 16

Recipe = str | os.PathLike[str]


def get_default_recipe(keys: Container[str], is_plain_text: bool = False) -> str:
    """Return the recipe to use if the user names none.

    Args:
        keys: The settings that they override.
        is_plain_text: Whether the data is one file of running text.
    """
    if is_plain_text or "tokenizer" in keys:
        return "lm"
    return "blocks" if "blocks" in keys else "fast"


def read_recipe_text(recipe: Recipe) -> str:
    """Return the TOML of a built-in recipe, or of the file at a path."""
    return _read_text(_find_recipe_file(recipe))


def parse_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, or raise a `SettingsError` if it is invalid or empty."""
    try:
        values = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    if not values:
        raise SettingsError(f"{path} holds no settings.")
    return values


def get_description(name: str) -> str:
    """Return the comment on the first line of a built-in recipe."""
    return read_recipe_text(name).splitlines()[0].removeprefix("# ")


def load_recipe(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Return the recipe's settings for each `Split.recipe_section`."""
    shared_values = parse_toml(_find_recipe_file(recipe))
    sections = {name: shared_values.pop(name, {}) for name in [*SECTIONS, "regression"]}
    if not all(isinstance(section, dict) for section in sections.values()):
        raise SettingsError(f"In {recipe}, {', '.join(sections)} must be [sections].")
    if "tokenizer" in shared_values:
        if any(sections.values()):
            raise SettingsError(f"{recipe} has a tokenizer, so its [sections] have no effect.")
        return {kind: dict(shared_values) for kind in [*SECTIONS, "sparse", "corpus"]}
    values_by_kind = {kind: SECTIONS[kind] | shared_values | sections[kind] for kind in SECTIONS}
    # A wide sparse matrix is much like a bag of words, if the recipe learns an embedding of those.
    sparse_values = values_by_kind["tables"]
    if values_by_kind["text"]["vectors"] == "learned":
        sparse_values = values_by_kind["text"] | {"vectors": "columns"}
    values_by_kind["sparse"] = sparse_values
    # Smoothing would pull a regression's predictions to the middle of its bins.
    regression_values = {"smoothing": 0} | sections["regression"]
    return values_by_kind | {
        f"{kind} regression": {"target_bins": TARGET_BINS} | values | regression_values
        for kind, values in values_by_kind.items()
    }


def _find_recipe_file(recipe: Recipe) -> Path:
    path = Path(__file__).with_name(f"{recipe}.toml") if recipe in NAMES else Path(recipe)
    if not path.expanduser().is_file():
        raise SettingsError(f"Recipe {recipe} is neither a file nor one of: {', '.join(NAMES)}.")
    return path.expanduser()


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
