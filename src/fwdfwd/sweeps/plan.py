"""Converts grids to the distinct runs that they need, and validates them before any starts."""

import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor, nn

from fwdfwd import recipes
from fwdfwd.config.validation import (
    check_recipe,
    get_active_values,
    reject_inactive_settings,
    requires_corpus,
    requires_labels,
    resolve_settings,
)
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.readers.sources import Source, locate_source
from fwdfwd.data.schema import Schema
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.methods.settings import Settings
from fwdfwd.nn.component_digests import compute_digests
from fwdfwd.nn.networks import select_layers
from fwdfwd.optim.schedules import Schedule, expand_by_depth
from fwdfwd.sweeps.grids import Grid
from fwdfwd.sweeps.results import Cell, Outcome
from fwdfwd.training.default_recipe import refine_default_recipe

# For recipes that would otherwise train on every row, or rank on different rows.
VALIDATION_FRACTION = 0.1
# Settings that are newer than sweep format 1. At their defaults they do not change a digest.
ADDED_SETTINGS = {"initialisation", "initial_scale", "test_every_epoch", "bins", "keep_best"}


@dataclass(frozen=True)
class GridData:
    """A grid's data: absolute paths, which a worker reads once for all its runs, or arrays.

    Attributes:
        cache_key: Differs between sweeps, so that a worker that outlives one rereads the files.
    """

    source: Source
    test: Source
    schema: Schema
    cache_key: object = None

    def read_inputs(self) -> Inputs:
        if isinstance(self.source, str) and isinstance(self.test, str | None):
            return _read_cached_inputs(self)
        return Inputs.read(self.source, self.test, self.schema)


@dataclass(frozen=True)
class Job:
    """One run.

    Attributes:
        name: A digest of its data and its active settings.
        label: Identifies it in the log.
        components: The custom components of `settings` by name, which its worker registers.
    """

    name: str
    label: str
    data: GridData
    recipe: str
    settings: Settings
    components: dict[str, Any]


@dataclass
class Plan:
    """Cells whose outcomes are still empty, and the jobs that will fill them, by name."""

    cells: list[Cell] = field(default_factory=list)
    jobs: dict[str, Job] = field(default_factory=dict)


class ResolvedCell(NamedTuple):
    """A cell's validated settings, and the custom components that they select, by name."""

    settings: Settings
    components: dict[str, Any]


def create_plan(grids: Sequence[Grid]) -> Plan:
    """Read the data and validate every cell. Cells with equivalent settings share their jobs."""
    plan = Plan()
    cache_key = uuid.uuid4()
    for grid in grids:
        _add_grid(plan, grid, cache_key)
    return plan


def resolve_cell(grid: Grid, cell: Mapping[str, Any], section: str) -> ResolvedCell | SettingsError:
    """Return the settings of `cell` for a recipe's `section`, or the error that they cause."""
    overrides = grid.get_overrides(cell)
    try:
        recipe_name = str(overrides.pop("recipe", grid.recipe))
        recipe = recipes.load_recipe(recipe_name)
        check_recipe(recipe)
        if section not in recipe:
            raise SettingsError(f"The recipe {recipe_name} is not of a language model.")
        values = recipe[section]
        # The splits of these recipes are sized for calibration, and are too small for ranking.
        is_for_calibration = recipe_name in recipes.NAMES and recipe_name != "fast"
        if is_for_calibration or values.get("validation") == 0 or "recipe" in grid.vary:
            values["validation"] = VALIDATION_FRACTION
        settings = resolve_settings(values, overrides, drop_inactive=True)
    except SettingsError as error:
        return error
    if not settings.validation:
        return SettingsError("A sweep ranks on validation error, so validation cannot be 0.")
    # Look the components up now: the next cell may register others under the same names.
    return ResolvedCell(settings.with_absolute_paths(), settings.get_custom_components())


def compute_job_digest(
    fingerprints: list[Any], settings: Settings, components: Mapping[str, Any]
) -> str:
    """Return a job's name. It is part of the sweep format.

    Equivalent values have one digest, such as 0.5 and [0.5, 0.5], or schedules that stay at 1.

    Args:
        fingerprints: Those of the data's splits.
        settings: The job's settings, including its seed.
        components: The custom components of `settings`, by name.
    """
    values = get_active_values(settings)
    for key in ADDED_SETTINGS & values.keys():
        if values[key] == type(settings).model_fields[key].default:
            del values[key]
    for key in values.keys() - settings.auto:
        value = getattr(settings, key)
        if isinstance(value, Schedule) and value.to == 1:
            values[key] = None
        elif key in ("learning_rate", "threshold") and settings.uses_widths:
            values[key] = [float(number) for number in expand_by_depth(value, settings.depth)]
        elif key in ("voters", "readout_layers") and settings.uses_widths:
            values[key] = select_layers(value, settings.depth)
    for key, path in settings.get_paths().items():  # A file may change and keep its name.
        values[key] = [path, _stat_files(Path(path))]
    for name, component in components.items():
        values[f"code of {name}"] = next(iter(compute_digests(component).values()))
        if name == values.get("blocks") and isinstance(component, nn.Module):
            values["initial weights"] = hashlib.sha256(save(_copy_state(component))).hexdigest()
    serialised = json.dumps([fingerprints, values], sort_keys=True)
    return hashlib.sha256(serialised.encode()).hexdigest()[:12]


def _add_grid(plan: Plan, grid: Grid, cache_key: object) -> None:
    cells = grid.list_cells()
    schemas = [_get_cell_schema(grid, cell) for cell in cells]
    schema = Schema(
        needs_labels=all(schema.needs_labels for schema in schemas),
        is_corpus=any(schema.is_corpus for schema in schemas),
    ).with_options(**grid.get_read_options())
    source = locate_source(grid.data) or grid.data
    data = GridData(source, locate_source(grid.test) or grid.test, schema, cache_key)
    inputs = data.read_inputs()
    dataset = inputs.dataset
    if "recipe" not in {*grid.model_fields_set, *grid.vary}:
        recipe = refine_default_recipe(grid.recipe, dataset.main, map(grid.get_overrides, cells))
        grid = grid.model_copy(update={"recipe": recipe})
    results = [resolve_cell(grid, cell, dataset.main.recipe_section) for cell in cells]
    _check_cells(grid, cells, results)
    first = next(result for result in results if isinstance(result, ResolvedCell))
    if not inputs.split(first.settings.validation)[0].validation:  # Every run would fail.
        raise DataError(
            "A sweep ranks on validation error, and there are too few rows with a "
            "label to hold out a validation split."
        )
    splits = [dataset.main, dataset.unlabelled, inputs.test or dataset.test]
    fingerprints = [split and split.fingerprint for split in splits]
    for values, result in zip(cells, results, strict=True):
        cell = Cell(grid=grid.name, values=grid.serialise_cell(values))
        plan.cells.append(cell)
        if isinstance(result, SettingsError):
            cell.runs.append(Outcome(error=str(result)))
            continue
        recipe = Path(values.get("recipe", grid.recipe)).stem
        for seed in range(result.settings.seed, result.settings.seed + grid.seeds):
            settings = result.settings.model_copy(update={"seed": seed})
            name = compute_job_digest(fingerprints, settings, result.components)
            label = f"{cell.title} seed={seed}".strip()
            plan.jobs.setdefault(name, Job(name, label, data, recipe, settings, result.components))
            cell.runs.append(Outcome(name=name, seed=seed))


@lru_cache(maxsize=2)
def _read_cached_inputs(data: GridData) -> Inputs:
    return Inputs.read(data.source, data.test, data.schema)


def _get_cell_schema(grid: Grid, cell: Mapping[str, Any]) -> Schema:
    overrides = grid.get_overrides(cell)
    try:
        recipe = recipes.load_recipe(str(overrides.get("recipe", grid.recipe)))
        needs_labels = requires_labels(recipe, overrides)
        return Schema(needs_labels=needs_labels, is_corpus=requires_corpus(recipe))
    except SettingsError:  # `resolve_cell` reports it.
        return Schema()


def _check_cells(
    grid: Grid, cells: list[dict[str, Any]], results: list[ResolvedCell | SettingsError]
) -> None:
    """Reject a value that is invalid in every cell, and a setting that is inactive in all."""
    pairs = list(zip(cells, results, strict=True))
    groups = [results] + [
        [result for cell, result in pairs if cell[key] is value]
        for key, values in grid.vary.items()
        for value in values
    ]
    for group in groups:
        errors = [result for result in group if isinstance(result, SettingsError)]
        if len(errors) == len(group):
            raise errors[0]
    valid = [result.settings for result in results if isinstance(result, ResolvedCell)]
    active_keys = {key for settings in valid for key in get_active_values(settings)}
    inactive_keys = grid.get_overrides(cells[0]).keys() - active_keys - {"recipe"}
    reject_inactive_settings(valid[0], inactive_keys)


def _copy_state(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: tensor.cpu().clone().contiguous()
        for name, tensor in module.state_dict().items()
        if not nn.parameter.is_lazy(tensor)
    }


def _stat_files(path: Path) -> list[tuple[int, int]]:
    """Return the size and modification time of `path`, or of each entry under it."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
