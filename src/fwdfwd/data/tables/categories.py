"""Normalization of categories and of the labels in a table's target column."""

import logging
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fwdfwd.data.labels import normalize_spelling, parse_labels
from fwdfwd.data.mapped import Array
from fwdfwd.data.schema import Column, Schema, format_names
from fwdfwd.data.tables.numbers import is_missing
from fwdfwd.data.tables.table import Cells, Table, encode_distinct, map_distinct
from fwdfwd.errors import DataError

log = logging.getLogger(__name__)

# A spelling is deliberate, and no typing error, if it has this many rows and this share of them.
MIN_SPELLING_COUNT = 5
MIN_SPELLING_FRACTION = 0.15
MISSING_LABELS = {"", "nan", "null", "#n/a", "<na>", "na", "n/a", "?"}
LIST = re.compile(r"\[\s*(['\"].*['\"]|[\d,\s]*)\]")


def normalize_category(cell: str) -> str:
    """Remove differences in case, spacing and leading zeros. Runs store hashes of the results."""
    text = " ".join(normalize_spelling(cell).casefold().split()).removesuffix(".0")
    if (digits := text.removesuffix(",0")).isdigit():
        return digits.lstrip("0") or "0"
    return "" if text != "none" and is_missing(text) else text


def infer_literals(cells: Cells, labels: Array | None = None) -> tuple[str, ...]:
    """Return the values that normalize alike but mean different things, such as Aa and AA.

    Two spellings must be frequent. If they are the usual capitalizations of one word, their rows
    must also have clearly different `labels`.
    """
    distinct, indices = encode_distinct(cells)
    groups: dict[str, list[int]] = {}
    counts = np.bincount(indices)
    for index in np.argsort(-counts, kind="stable").tolist():
        groups.setdefault(normalize_category(distinct[index]), []).append(index)
    literals = []
    for word, group in groups.items():
        spellings = [distinct[index].strip() for index in group]
        minimum = max(MIN_SPELLING_COUNT, MIN_SPELLING_FRACTION * counts[group].sum())
        if not word or len(group) < 2 or counts[group[1]] < minimum or spellings[0] == spellings[1]:
            continue
        casings = word, word.upper(), word.title(), word.capitalize()
        is_word = len(word) > 2 or word in ("no", "ok") or word.isdigit()
        is_casing = is_word and all(
            word.isdigit() or s.rstrip(".") in casings for s in spellings[:2]
        )
        if not is_casing or (
            labels is not None and _differ(*(labels[indices == n] for n in group[:2]))
        ):
            literals += spellings
    return tuple(literals)


def parse_categories(table: Table, name: str, column: Column) -> Array:
    """Return each cell's normalized category, or the cell itself if it is in `column.literals`."""
    ambiguous = set(map(normalize_category, column.literals))

    def parse_cell(cell: str) -> str | None:
        if cell.strip() in column.literals:
            return cell.strip()
        category = normalize_category(cell)
        return None if category in ambiguous else category

    categories = map_distinct(parse_cell, table.get_cells(name))
    if ambiguous:
        problem = f"but training told apart the spellings {format_names(column.literals)}."
        table.reject_cells(name, np.equal(categories, None), problem)  # type: ignore[call-overload]
    return categories


def read_labels(table: Table, name: str, schema: Schema) -> tuple[Array, Array, Schema]:
    """Return the labels of column `name`, a mask of the rows that have one, and the schema."""
    cells = table.get_cells(name)
    distinct, indices = encode_distinct(cells)
    distinct = [cell.strip() for cell in distinct]
    is_list = np.array([bool(LIST.fullmatch(cell)) for cell in distinct])
    table.reject_cells(name, is_list[indices], "which is a list. fwdfwd takes one label a row.")
    if is_training := not schema.file_columns:
        schema = replace(schema, literal_labels=_infer_literal_labels(cells, distinct, schema))
    literals = {*schema.literal_labels, "Na"}  # Sodium is no missing value.
    is_label = np.array([c in literals or c.lower() not in MISSING_LABELS for c in distinct])
    if not is_label.any():
        raise DataError(f"Column {name!r} of {table.source} is blank, so there are no labels.")

    spellings: dict[object, str] = {}
    originals = list(distinct)
    for index in np.argsort(-np.bincount(indices), kind="stable").tolist():  # Commonest first.
        cell = distinct[index]
        if cell not in literals and is_label[index]:
            distinct[index] = spellings.setdefault(normalize_spelling(cell), cell)
    merged = [(old, new) for old, new in zip(originals, distinct, strict=True) if old != new]
    for old, new in merged[:5]:
        log.info("Reading the label %r as %r. --type '%s=category' keeps both.", old, new, name)
    names = [cell for cell, is_kept in zip(distinct, is_label, strict=True) if is_kept]
    labels = parse_labels(names)
    mask = is_label[indices]
    indices = (np.cumsum(is_label) - 1)[indices[mask]]
    if table.is_typed and schema.version > 1:
        if pa.types.is_floating(cells.type):
            labels = np.array(names, float)
        elif pa.types.is_string(cells.type) and not pa.types.is_boolean(table.columns[name].type):
            labels = np.array(names)
    elif is_training:
        pairs = zip(map(str, labels.tolist()), names, strict=True)
        schema = replace(schema, label_spellings=tuple({a: b for a, b in pairs if a != b}.items()))
    return labels[indices], mask, schema


def _infer_literal_labels(cells: Cells, distinct: list[str], schema: Schema) -> tuple[str, ...]:
    if dict(schema.types).get(str(schema.target)) == "category":
        return tuple(filter(None, distinct))
    codes = [cell for cell in distinct if re.fullmatch("[A-Z]{2}", cell)]
    literals = ["NA"] if "NA" in codes and len(codes) > 1 else []  # Beside EU, it is a region.
    has_variants = len(set(map(normalize_category, distinct))) < len(distinct)
    return *literals, *(infer_literals(cells) if has_variants else ())


def _differ(first: Array, second: Array) -> bool:
    """Whether two samples of labels differ in total variation by more than chance explains."""
    classes = np.union1d(first, second)
    distance = sum(abs(np.mean(first == name) - np.mean(second == name)) for name in classes) / 2
    return bool(distance > (len(classes) * 4 / len(second)) ** 0.5)
