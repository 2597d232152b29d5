"""Inference of a schema from a training table."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fwdfwd.data.mapped import Array
from fwdfwd.data.readers.images import is_image
from fwdfwd.data.schema import Column, ColumnKind, Schema
from fwdfwd.data.tables import dates, leakage, numbers
from fwdfwd.data.tables.categories import infer_literals
from fwdfwd.data.tables.table import Cells, Table, encode_distinct, normalize_name, to_strings
from fwdfwd.data.targets import FEW_VALUES, get_strata
from fwdfwd.errors import DataError

IDENTIFIER = "an ID"
UNUSED_IMAGES = "images, which --type COLUMN=image would use alone"
SAMPLE_ROWS = 1000
UNSPACED = r"[\u0e00-\u10a0\u1780-\u1800\u3040-\ua000]"
# Four words, or eight characters of a script that may be written without spaces.
PROSE = re.compile(rf"\S(?:\s+\S+){{3}}|(?:{UNSPACED}.?){{8}}")
WORDS = re.compile(rf"[^\W\d_]\W*\s+\W*[^\W\d_]|{UNSPACED}")


def infer_schema(table: Table, schema: Schema, labels: Array | None, has_label: Array) -> Schema:
    """Give each column a type or a reason to be left out, and choose the ID and group columns.

    Args:
        table: The rows to train on.
        schema: The user's options, with names spelled as in `table`.
        labels: The labels of the rows in `has_label`, if there are any.
        has_label: A mask of shape (len(table),).
    """
    types = dict(schema.types)
    left_out = dict.fromkeys(filter(None, [schema.id, schema.group]), IDENTIFIER)
    left_out |= dict.fromkeys(schema.ignore, "as asked")
    left_out |= {schema.sample_weight: "the sample weights"} if schema.sample_weight else {}
    names = [name for name in table.columns if name not in (*schema.target_names, *left_out)]
    is_only_input = len(names) == 1
    labelled = table.select(has_label)
    samples = {name: sample_cells(table, name) for name in filter(None, [*names, schema.time])}
    kinds = {n: types.get(n) or _infer_kind(n, samples[n], schema, is_only_input) for n in samples}
    for name in names:
        sample = samples[name]
        may_be_id = not (is_only_input or schema.id == "" or name in (*types, *schema.text))
        if may_be_id and len(sample) and leakage.is_identifier(table, name, sample, kinds[name]):
            left_out[name] = IDENTIFIER
        elif schema.text:
            left_out |= {} if name in schema.text else {name: "not named by --column"}
        elif not len(sample):
            left_out[name] = "blank"
        elif not is_only_input and len(table) > 1 and _is_constant(table, name, sample):
            left_out[name] = "the same in every row"
        elif leakage.restates_label(labelled, name, labels, schema.target):
            left_out[name] = "the label in other words"
        elif name not in types and kinds[name] != "date":
            is_code = name in table.categories or leakage.is_code(name, sample, kinds[name])
            kinds[name] = "category" if is_code else kinds[name]

    inputs = [name for name in names if name not in left_out]
    if image_column := _choose_image_column(inputs, kinds, schema):
        left_out |= {name: "the images are used alone" for name in inputs if name != image_column}
    else:
        left_out |= {name: UNUSED_IMAGES for name in inputs if kinds[name] == "image"}
    inputs = [name for name in names if name not in left_out]
    identifiers = [name for name, reason in left_out.items() if reason == IDENTIFIER]
    is_grouped = schema.group is None and not schema.time
    is_text = bool(schema.text) or {kinds[name] for name in inputs} == {"text"}
    schema = replace(
        schema,
        id=next(iter(identifiers), ""),
        group=leakage.choose_group(table, identifiers) if is_grouped else schema.group,
        text=schema.text or (tuple(inputs) if is_text else ()),
        image_column=image_column,
        left_out=tuple(left_out.items()),
        file_delimiter=table.delimiter,
    )
    if not inputs:
        summary = " ".join(schema.format_summary())
        raise DataError(f"{table.source} has no column to learn from. {summary}")
    if schema.time and kinds[schema.time] not in ("number", "date"):
        raise DataError(f"--time needs dates or numbers, but {schema.time!r} has neither.")
    inputs = [] if is_text or image_column else inputs
    typed = {name: kinds[name] for name in filter(None, [*inputs, schema.time])}
    strata = get_strata(labels) if labels is not None and has_label.all() else None
    columns = _infer_columns(table, typed, samples, schema, strata)
    time_column = columns[schema.time] if schema.time else None
    return replace(schema, columns=tuple(map(columns.__getitem__, inputs)), time_column=time_column)


def infer_number_columns(table: Table, names: Sequence[str], schema: Schema) -> tuple[Column, ...]:
    """Infer the decimal separator and the unit of each of the columns `names`."""
    samples = {name: sample_cells(table, name) for name in names}
    return tuple(_infer_columns(table, dict.fromkeys(names, "number"), samples, schema).values())


def _choose_image_column(inputs: list[str], kinds: dict[str, ColumnKind], schema: Schema) -> str:
    """Images are the input if the user or the run says so, or if the table has nothing else."""
    images = [name for name in inputs if kinds[name] == "image"]
    declared = [name for name in images if schema.image_shape or name in dict(schema.types)]
    return next(iter(declared or (images if images == inputs else [])), "")


def _infer_columns(
    table: Table,
    kinds: dict[str, ColumnKind],
    samples: dict[str, Cells],
    schema: Schema,
    labels: Array | None = None,
) -> dict[str, Column]:
    """Infer the formats. A column that shows none takes that of the file's other columns."""
    readings = {n: numbers.read_numbers(samples[n]) for n in kinds if kinds[n] == "number"}
    file_decimals = set().union(*map(numbers.find_proven_decimals, readings.values()))
    columns = {}
    for name, kind in kinds.items():
        column = Column(name, kind)
        if kind == "date":
            column = dates.infer_date_column(column, table.get_cells(name), schema.date_format)
        elif kind == "category":
            column = replace(column, literals=infer_literals(table.get_cells(name), labels))
        elif kind == "number":
            decimals = numbers.find_proven_decimals(readings[name]) or file_decimals
            decimal = schema.decimal or (min(decimals) if len(decimals) == 1 else table.decimal)
            if not decimal:
                is_ambiguous = numbers.read_numbers(table.get_cells(name))["is_ambiguous"]
                table.reject_cells(name, is_ambiguous, numbers.SEPARATOR_PROBLEM)
            column = _infer_number_column(replace(column, decimal=decimal or ","), readings[name])
        columns[name] = column
    orders = {column.date_order for column in columns.values()} - {""}
    if len(orders) == 1:
        dated = [column for column in columns.values() if column.kind == "date"]
        columns |= {column.name: replace(column, date_order=min(orders)) for column in dated}
    return columns


def _infer_number_column(column: Column, readings: Array) -> Column:
    unit = numbers.infer_unit(readings)
    readings = readings[(readings["unit"] == unit) & np.isfinite(readings["value"])]
    is_thousands = readings["is_ambiguous"] & (readings["decimal"] != column.decimal)
    values = np.sort(abs(readings["value"]) * np.where(is_thousands, 1000, 1))
    values = values[values > 0].tolist()
    magnitudes = (values[len(values) // 20], values[-1]) if values else None
    return replace(column, unit=unit, magnitudes=magnitudes)


def sample_cells(table: Table, name: str) -> Cells:
    """Return evenly spaced cells that are not missing. A mostly empty column is read in full."""
    for rows in table.select(slice(None, None, 1 + len(table) // SAMPLE_ROWS)), table:
        cells = rows.get_cells(name)
        if pa.types.is_nested(cells.type) or pa.types.is_string(cells.type):
            cells = to_strings(cells)
            text = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
            is_missing = pc.is_in(text, pa.array(numbers.MISSING))
        else:
            is_missing = pc.is_null(cells, nan_is_null=True)
        cells = cells.filter(pc.invert(is_missing))
        if 4 * len(cells) > len(rows):
            break
    return cells.take(np.arange(0, len(cells), 1 + len(cells) // (SAMPLE_ROWS + 1)))


def _infer_kind(name: str, sample: Cells, schema: Schema, is_only_input: bool) -> ColumnKind:
    if numbers.is_numeric(sample) or not len(sample):
        return "number"
    if not pa.types.is_string(sample.type):
        return "date" if pa.types.is_timestamp(sample.type) else "image"
    cells = sample.to_pylist()
    if np.mean([is_image(cell.strip()) for cell in cells]) > 0.9:
        return "image"
    distinct_count = len(set(cells))
    is_varied = 2 * distinct_count > len(cells)
    repeats = distinct_count <= FEW_VALUES and not is_varied
    readings = numbers.read_numbers(sample)
    has_unit = np.isin(readings["unit"], [numbers.infer_unit(readings), *numbers.SYMBOLS])
    numeric_fraction = np.mean(has_unit & np.isfinite(readings["value"]))
    # A few other cells among numbers are a mistake to report, but "0", "1", "2+" is a category.
    if numeric_fraction == 1 or (numeric_fraction >= 0.8 and not repeats):
        return "number"
    days = dates.split_timestamps(sample, schema.date_format)["day"].to_pylist()
    if np.mean([bool(dates.read_day(day)) for day in days]) >= 0.8:
        return "date"
    is_prose = np.mean([bool(PROSE.search(cell[:200])) for cell in cells]) > 0.5
    has_words = np.mean([bool(WORDS.search(cell[:200])) for cell in cells]) > 0.5
    if (is_prose and not repeats) or (has_words and is_varied) or normalize_name(name) == "text":
        return "text"
    return "text" if is_only_input and (is_varied or has_words) else "category"


def _is_constant(table: Table, name: str, sample: Cells) -> bool:
    return len(sample.unique()) == 1 and len(encode_distinct(table.get_cells(name))[0]) == 1
