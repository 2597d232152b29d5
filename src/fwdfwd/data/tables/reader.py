"""Application of a schema to a table, which gives a data set."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fwdfwd.data.dataset import Array, Dataset, Split, resolve_task
from fwdfwd.data.duplicates import hash_rows
from fwdfwd.data.labels import extract_labels
from fwdfwd.data.mapped import concatenate_chunks
from fwdfwd.data.readers.images import load_images
from fwdfwd.data.rows import Frame
from fwdfwd.data.schema import FIELD_SEPARATOR, Column, Schema, format_names
from fwdfwd.data.tables import dates, numbers
from fwdfwd.data.tables.categories import normalize_category, parse_categories, read_labels
from fwdfwd.data.tables.inference import infer_schema
from fwdfwd.data.tables.table import Table, map_distinct, to_strings
from fwdfwd.data.tables.targets import infer_task, read_sample_weights, read_targets
from fwdfwd.data.tables.vectors import expand_vectors
from fwdfwd.data.targets import validate_targets
from fwdfwd.errors import DataError

BLOCK_VALUES = 1 << 19
MIN_BLOCK_ROWS = 2048  # Each column of a block has a fixed cost.
HEADER_ADVICE = "If the file has no header, pass --no-header, and name columns by number."


def convert_table(table: Table, schema: Schema, labelled: bool, y: object = None) -> Dataset:
    """Apply `schema` to `table`, after inferring it if it has only the user's options.

    Args:
        table: The cells.
        schema: The user's options, or the schema of a run.
        labelled: Whether to read labels. Without them, every row is kept, in order.
        y: Labels of shape (len(table),), in place of a target column.
    """
    is_training = not schema.file_columns
    file_columns = tuple(table.columns)
    if is_training:
        schema = _resolve_names(table, schema)
    labels = None
    has_label = np.ones(len(table), bool)
    schema = resolve_task(schema, y)
    if labelled and y is not None and schema.task == "regression":
        labels = validate_targets(y, len(table))
    elif labelled and y is not None:
        labels, has_label = extract_labels(y, len(table), schema.needs_labels)
    elif labelled and (schema.target or schema.needs_labels):
        labels, has_label, schema = _read_target_columns(table, schema)
    table = expand_vectors(table, schema)
    unlabelled = table.select(~has_label)
    if schema.needs_labels:
        table = table.select(has_label, "rows without a label")
        has_label = has_label[has_label]
    if is_training:
        schema = replace(infer_schema(table, schema, labels, has_label), file_columns=file_columns)

    x: Array | Frame
    if schema.image_column:
        x, schema = _read_images(table, schema)
    else:
        x = _read_texts(table, schema) if schema.text else _read_frame(table, schema)
    if is_training and isinstance(x, Frame):
        pairs = zip(schema.columns, x.count_missing(), strict=True)
        schema = replace(schema, columns=tuple(replace(c, is_complete=not n) for c, n in pairs))
    id_names = [schema.id, schema.image_column, None if "id" in schema.input_names else "id"]
    id_name = next(filter(None, map(table.find_column, filter(None, id_names))), None)
    split = Split(x, ids=_read_ids(table, id_name), row_numbers=table.rows + 1)
    if labelled:
        split = replace(
            split,
            groups=_read_groups(table, schema),
            times=_read_times(table, schema),
            weights=read_sample_weights(table, schema),
        )
    dataset = Dataset.from_partial_labels(
        split, labels, has_label, replace(schema, id=id_name or schema.id)
    )
    if schema.text and schema.needs_labels and len(unlabelled):  # Word2Vec learns from these.
        texts = list(filter(str.strip, _read_texts(unlabelled, schema)))
        dataset = replace(dataset, unlabelled=Split(np.array(texts, object)) if texts else None)
    return replace(dataset, excluded=table.excluded)


def _read_target_columns(table: Table, schema: Schema) -> tuple[Array, Array, Schema]:
    """Return the labels or the targets, a mask of the rows that have them, and the schema."""
    if not schema.target:
        raise DataError(
            f"Name the label column of {table.source} with --target. Its columns are "
            f"{format_names(list(table.columns))}."
        )
    advice = f"Name the label column with --target. {HEADER_ADVICE}"
    target, *other_targets = table.require_columns(schema.target_names, advice)
    schema = replace(schema, target=target, other_targets=tuple(other_targets))
    if schema.infers_task or (other_targets and not schema.task):
        schema = replace(schema, task=infer_task(table, schema))
    if schema.task == "regression":
        return read_targets(table, schema)
    labels, has_label, schema = read_labels(table, target, schema)
    if not schema.needs_labels:
        labels, has_label[has_label.copy()] = extract_labels(labels, len(labels), False)
    return labels, has_label, schema


def _resolve_names(table: Table, schema: Schema) -> Schema:
    """Spell the columns in the user's options as the table does."""

    def resolve(name: str | None, option: str) -> str | None:
        return name and table.require_columns([name], f"Check --{option}.")[0]

    schema = replace(
        schema,
        id=resolve(schema.id, "id"),
        group=resolve(schema.group, "group"),
        time=resolve(schema.time, "time"),
        sample_weight=resolve(schema.sample_weight, "sample-weight"),
        types=tuple((str(resolve(name, "type")), kind) for name, kind in schema.types),
        text=table.require_columns(schema.text, "Check --column."),
        ignore=table.require_columns(schema.ignore, "Check --ignore."),
    )
    if schema.target and table.find_column(schema.target) in schema.text:
        raise DataError(f"{schema.target!r} cannot be both the text and the label.")
    return schema


def _read_frame(table: Table, schema: Schema) -> Frame:
    names = table.require_columns(schema.input_names, "The model was trained with it.")
    columns = dict(zip(names, schema.columns, strict=True))
    numeric = {name: c for name, c in columns.items() if c.kind in ("number", "date")}
    words = np.empty((len(table), len(columns) - len(numeric)), object)
    for index, name in enumerate(name for name in names if name not in numeric):
        if columns[name].kind == "text":
            words[:, index] = np.asarray(to_strings(table.get_cells(name)))
        else:
            words[:, index] = parse_categories(table, name, columns[name])
    return Frame(_read_numbers(table, numeric, schema), words, schema.columns)


def _read_numbers(table: Table, columns: dict[str, Column], schema: Schema) -> Array:
    """Return the numbers and dates, (len(table), len(columns)). A table on disk stays on disk."""
    uses = {name: numbers.SeparatorUse(set(), {}) for name in columns}
    block_size = max(MIN_BLOCK_ROWS, BLOCK_VALUES // max(1, len(columns)))

    def parse_blocks() -> Iterator[Array]:
        for start in range(0, len(table), block_size):
            rows = table.select(slice(start, start + block_size))
            block = np.empty((len(columns), len(rows)))
            for values, (name, column) in zip(block, columns.items(), strict=True):
                if column.kind == "date":
                    values[:] = dates.parse_dates(rows, name, column, schema.date_format)
                else:
                    values[:] = numbers.parse_numbers(rows, name, column, schema, uses[name])
            yield block.T

    narrow_types = pa.float32(), pa.int8(), pa.uint8(), pa.int16(), pa.uint16()
    is_narrow = table.is_on_disk and all(table.columns[n].type in narrow_types for n in columns)
    shape = len(table), len(columns)
    matrix = concatenate_chunks(
        parse_blocks(), shape, np.float32 if is_narrow else float, table.is_on_disk
    )
    numbers.check_separators(table, columns, schema, uses)
    dates.check_date_orders(table, columns, schema.date_format)
    return matrix


def _read_texts(table: Table, schema: Schema) -> Array:
    names = schema.text
    first_name, *other_names = table.columns
    # A single column without spaces in its name is the text, whatever training called it.
    is_reserved = first_name in map(table.find_column, (*schema.file_columns, schema.target or ""))
    if len(names) == 1 and not (other_names or is_reserved or " " in first_name.strip()):
        names = (first_name,)
    advice = "Name the text's column with --column, or pass --no-header if the file has none."
    columns = [to_strings(table.get_cells(name)) for name in table.require_columns(names, advice)]
    separator = FIELD_SEPARATOR if schema.version > 1 else "\n"
    return np.asarray(pc.binary_join_element_wise(*columns, separator), object)


def _read_images(table: Table, schema: Schema) -> tuple[Array, Schema]:
    (name,) = table.require_columns([schema.image_column], "The model takes its images.")
    cells = table.get_cells(name)
    if not pa.types.is_string(cells.type):
        table.reject_cells(name, np.asarray(cells.is_null()), "but every row needs an image.")
        labels = [f"the image in data row {row + 1:,} of {table.source}" for row in table.rows]
        return load_images(cells.to_pylist(), labels, schema)
    directory = table.path.parent if table.path else Path()
    paths = [directory / cell.strip().replace("\\", "/") for cell in to_strings(cells).to_pylist()]
    is_absent = np.array([not path.is_file() for path in paths])
    table.reject_cells(name, is_absent, f"which is not an image file, relative to {directory}.")
    return load_images(paths, list(map(str, paths)), schema)


def _read_ids(table: Table, name: str | None) -> Array | None:
    if name is None or pa.types.is_binary(table.columns[name].type):
        return None
    return np.asarray(to_strings(table.get_cells(name)))


def _read_groups(table: Table, schema: Schema) -> Array | None:
    """Return a hash of each row's group. A row with a blank cell is a group by itself."""
    if not (name := schema.group and table.find_column(schema.group)):
        return None
    keys = map_distinct(normalize_category, table.get_cells(name))
    is_blank = keys == ""
    keys[is_blank] = [f"\0{len(keys)} {row}" for row in table.rows[is_blank]]
    return hash_rows(keys)


def _read_times(table: Table, schema: Schema) -> Array | None:
    if not (schema.time_column and (name := table.find_column(schema.time_column.name))):
        return None
    times = _read_numbers(table, {name: schema.time_column}, schema)[:, 0]
    table.reject_cells(name, np.isnan(times), "but --time needs a value in every row.")
    return times
