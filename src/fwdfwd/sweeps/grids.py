"""The specification of a sweep: grids of settings, from a TOML file or from keywords."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from fwdfwd import recipes
from fwdfwd.config.overrides import nest_assignments
from fwdfwd.config.validation import to_plain_value
from fwdfwd.core.outputs import StrPath
from fwdfwd.core.strict import PositiveInt, StrictModel
from fwdfwd.data.readers.sources import NAMES, is_plain_text
from fwdfwd.data.schema import ReadOptions
from fwdfwd.errors import SettingsError
from fwdfwd.nn.components import combine_blocks

MAX_RUNS = 100_000


class Grid(StrictModel):
    """Every combination of the values in `vary`, over a recipe and the overrides in `set`.

    A custom component in `vary` remains an object, because its name may not identify it: lists of
    blocks that differ only in their weights have the same name.
    """

    name: str = ""
    data: Any = "digits"
    test: Any = None
    target: str | list[str] | None = None
    task: str | None = None
    sample_weight: str | None = None
    column: str | list[str] = Field(default_factory=list)
    ignore: str | list[str] = Field(default_factory=list)
    id: str | None = None
    group: str | None = None
    time: str | None = None
    types: dict[str, str] | None = None
    image_size: int | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    recipe: str = "fast"
    seeds: PositiveInt = 3
    set: dict[str, Any] = Field(default_factory=dict)
    vary: dict[str, list[Any]] = Field(default_factory=dict)

    @field_validator("vary", mode="before")
    @classmethod
    def _convert_variations(cls, vary: object) -> object:
        if not isinstance(vary, Mapping):
            return vary
        variations = {}
        for key, values in _flatten_variations(vary):
            if key == "seed":
                raise ValueError(
                    "seed cannot vary, since every cell has several. Give their number as seeds"
                )
            items = values if isinstance(values, list | tuple) else to_plain_value(values)
            if not (isinstance(items, list | tuple) and items):
                raise ValueError(f"{key} needs a list of the values to try")
            items = [combine_blocks(item) if key == "blocks" else item for item in items]
            variations[key] = [
                item if callable(item) else to_plain_value(item, key) for item in items
            ]
        return variations

    def list_cells(self) -> list[dict[str, Any]]:
        """Return every combination of the varied values."""
        run_count = self.seeds * math.prod(map(len, self.vary.values()))
        if run_count > MAX_RUNS:
            raise SettingsError(f"The sweep has {run_count:,} runs, and the limit is {MAX_RUNS:,}.")
        combinations = itertools.product(*self.vary.values())
        return [dict(zip(self.vary, values, strict=True)) for values in combinations]

    def get_read_options(self) -> dict[str, Any]:
        """Return the fields that describe the data, which are those of `ReadOptions`."""
        return self.model_dump(include=set(ReadOptions.__annotations__))

    def get_overrides(self, cell: Mapping[str, Any]) -> dict[str, Any]:
        """Return `set` updated with `cell`, where KEY.FIELD goes into the table of KEY."""
        return nest_assignments([*self.set.items(), *cell.items()])

    def serialise_cell(self, cell: Mapping[str, Any]) -> dict[str, Any]:
        """Return `cell` with each custom component replaced by a unique label."""
        return {
            key: _label_component(value, self.vary[key]) if callable(value) else value
            for key, value in cell.items()
        }


def load_grids(file: StrPath | None = None, **arguments: Any) -> list[Grid]:
    """Return the grids of a sweep.

    Args:
        file: A TOML file. Each [[grid]] table overrides its top-level values, and paths are
            relative to it. Without a file, there is one grid.
        arguments: Fields of `Grid`, which override the file unless they are None.
    """
    shared = recipes.parse_toml(Path(file).expanduser()) if file else {}
    tables = shared.pop("grid", [{}])
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise SettingsError(f"In {file}, write each grid under [[grid]].")
    arguments = {key: value for key, value in arguments.items() if value is not None}
    grids = []
    for number, table in enumerate(tables, 1):
        fields = _merge_fields(shared, table)
        if file:
            fields = _resolve_paths(Path(file).expanduser().parent, fields)
        defaults = {"name": f"grid {number}"} if len(tables) > 1 else {}
        grids.append(_validate_grid(defaults | _merge_fields(fields, arguments), file))
    if len({grid.name for grid in grids}) < len(grids):
        raise SettingsError(f"Grids in {file} share a name. Give each a unique one.")
    return grids


def _merge_fields(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `set` and `vary` by key. A later `set` removes its keys from an earlier `vary`."""
    merged = {**base, **overrides}
    tables = [fields.get(key, {}) for fields in (base, overrides) for key in ("set", "vary")]
    if all(isinstance(table, Mapping) for table in tables):
        base_set, base_vary, new_set, new_vary = tables
        varied = {key: values for key, values in base_vary.items() if key not in new_set}
        merged["set"] = {**base_set, **new_set}
        merged["vary"] = {**varied, **new_vary}
    return merged


def _resolve_paths(directory: Path, fields: dict[str, Any]) -> dict[str, Any]:
    paths = {
        key: str(directory / Path(value).expanduser())
        for key, names in (("data", NAMES), ("test", NAMES), ("recipe", recipes.NAMES))
        if isinstance(value := fields.get(key), str) and value not in names
    }
    return fields | paths


def _validate_grid(fields: dict[str, Any], file: StrPath | None) -> Grid:
    fields = {
        key: value if key in ("data", "test", "vary") else to_plain_value(value)
        for key, value in fields.items()
    }
    try:
        grid = Grid.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            keys = ", ".join(Grid.model_fields)
            reason = f"A sweep takes {keys} and grid. Settings go under [set] or [vary]"
        prefix = f"In {file}, " if file else ""
        raise SettingsError(f"{prefix}{detail['loc'][0]}: {reason}.") from None
    if "recipe" in fields:
        return grid
    is_corpus = is_plain_text(grid.data, **grid.get_read_options())
    recipe = recipes.get_default_recipe(grid.set | grid.vary, is_corpus)
    # If the field stays unset, the data can still refine the default.
    return grid if recipe == grid.recipe else grid.model_copy(update={"recipe": recipe})


def _flatten_variations(vary: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `schedule.to = [1, 2]` as a table."""
    for key, values in vary.items():
        if isinstance(values, Mapping):
            yield from ((f"{key}.{field}", items) for field, items in values.items())
        else:
            yield str(key), values


def _label_component(component: Any, values: list[Any]) -> str:
    """Return the component's name, with its number in `values` if another has the same name."""
    names = [to_plain_value(value) for value in values]
    index = next(index for index, value in enumerate(values) if value is component)
    return names[index] if names.count(names[index]) == 1 else f"{names[index]}#{index + 1}"
