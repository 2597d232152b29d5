"""A table's numeric target columns and sample weights, and the choice of its task."""

from dataclasses import replace

import numpy as np

from fwdfwd.data.mapped import Array
from fwdfwd.data.schema import Column, Schema, TaskName
from fwdfwd.data.tables import leakage, numbers
from fwdfwd.data.tables.inference import infer_number_columns, sample_cells
from fwdfwd.data.tables.table import Table
from fwdfwd.data.targets import FEW_VALUES, is_class_numbering
from fwdfwd.errors import DataError

MIN_NUMERIC_FRACTION = 0.9  # The other cells are then mistakes, which parsing reports.
FEW_UNIQUE_VALUES = 5


def infer_task(table: Table, schema: Schema) -> TaskName:
    """Return "regression" for several targets, or for many numbers that are not codes."""
    assert schema.target
    declared_kind = dict(schema.types).get(schema.target)
    if schema.other_targets or declared_kind == "number":
        return "regression"
    sample = sample_cells(table, schema.target)
    if declared_kind or schema.target in table.categories or not len(sample):
        return "classification"
    is_numeric = np.isfinite(numbers.read_numbers(sample)["value"]).mean() >= MIN_NUMERIC_FRACTION
    if not is_numeric or leakage.is_code(schema.target, sample, "number"):
        return "classification"
    values = numbers.read_numbers(table.get_cells(schema.target))["value"]
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    seldom_repeats = len(distinct) > FEW_UNIQUE_VALUES and np.median(counts) == 1
    is_many = len(distinct) > FEW_VALUES
    is_regression = (is_many or seldom_repeats) and not is_class_numbering(distinct)
    return "regression" if is_regression else "classification"


def read_targets(table: Table, schema: Schema) -> tuple[Array, Array, Schema]:
    """Return the targets (rows, targets), a mask of the rows that have all, and the schema."""
    names = table.require_columns(schema.target_names, "Name each target column with --target.")
    if not schema.target_columns:
        schema = replace(schema, target_columns=infer_number_columns(table, names, schema))
    if len(names) != len(schema.target_columns):
        raise DataError(f"Expected {len(schema.target_columns)} target columns, got {len(names)}.")
    values = _parse_columns(table, dict(zip(names, schema.target_columns, strict=True)), schema)
    has_targets: Array = np.isnan(values).sum(1) == 0
    if not has_targets.any():
        raise DataError(f"No row of {table.source} has a number in {' and '.join(names)}.")
    return values[has_targets], has_targets, schema


def read_sample_weights(table: Table, schema: Schema) -> Array | None:
    """Return each row's weight, or None if `table` has no column of weights."""
    if not (name := schema.sample_weight and table.find_column(schema.sample_weight)):
        return None
    (column,) = infer_number_columns(table, [name], schema)
    weights = _parse_columns(table, {name: column}, schema)[:, 0]
    table.reject_cells(name, ~(weights >= 0), "but a sample weight must be 0 or more.")
    return weights


def _parse_columns(table: Table, columns: dict[str, Column], schema: Schema) -> Array:
    uses = {name: numbers.SeparatorUse(set(), {}) for name in columns}
    values = [
        numbers.parse_numbers(table, name, column, schema, uses[name], "Correct or blank it.")
        for name, column in columns.items()
    ]
    numbers.check_separators(table, columns, schema, uses)
    return np.stack(values, 1).astype(np.float64)
