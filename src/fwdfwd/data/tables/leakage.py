"""Detection of the columns that would leak labels: identifiers, and recodings of the target."""

import math
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fwdfwd.data.mapped import Array
from fwdfwd.data.schema import ColumnKind
from fwdfwd.data.tables import numbers
from fwdfwd.data.tables.table import Cells, Table, encode_distinct, normalize_name, to_strings

MIN_ID_ROWS = 8
MIN_MONOTONIC_VALUES = 10
ID_NAME = re.compile(
    r"\b(u?u?id|guid|idx|index|key|n[or]|number|code|ref|record|respondent|participant|serial"
    r"|invoice)$|#$|^id |^row( ?(n|name)\w*)?$|^(|column0+|unnamed: 0|index level 0)$"
)
PERSON = "subject|patient|participant|respondent|customer|client|user|employee|student|player"
ENTITY = f"{PERSON}|person|member|account|household|family|session|device|speaker|case"
ENTITY += "|p|pt|pat|u?subj|cust|emp|hh|fam"
# A name, the fewest distinct values and the most rows for each, which together make an identifier.
ID_RULES = [
    (re.compile(rf"^(u?u?id|mrn|({ENTITY}) ?(id|#)|({PERSON}) ?(n[or]|number))$"), 5, math.inf),
    (re.compile(rf"^({PERSON})$"), 10, math.inf),
    (
        re.compile(r"\b(u?u?id|guid)$|^id |^(order|invoice|serial|ticket|policy) (n[or]|number)$"),
        50,
        50,
    ),
    (ID_NAME, 1, 1.1),
]
CODE_NAME = re.compile(r"\b(id|code|zip|zipcode|postcode)$")


def _split_words(name: str) -> str:
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", " ", name))


def _read_integers(sample: Cells) -> Array | None:
    readings = numbers.read_numbers(sample)
    values = np.nan_to_num(readings["value"], posinf=0, neginf=0)
    return None if (values % 1).any() or numbers.infer_unit(readings) else values


def is_identifier(table: Table, name: str, sample: Cells, kind: ColumnKind) -> bool:
    """Whether the column is named like an identifier, has a unique code, or counts the rows."""
    integers = _read_integers(sample) if kind == "number" else None
    if kind != "category" and integers is None:
        return False
    words = _split_words(name)
    rules = [(minimum, rows) for pattern, minimum, rows in ID_RULES if pattern.search(words)]
    if kind == "category":
        if re.fullmatch(PERSON, words) and not re.search(r"\d", str(sample[0])):
            rules = []  # Such as the subjects of lessons.
        rules.append((MIN_ID_ROWS, 1.1))
        is_coded = all(re.fullmatch(r"\S*\d\S*", cell) for cell in to_strings(sample).to_pylist())
        rules += [(50, 20)] if is_coded and not CODE_NAME.search(words) else []
    elif not rules:
        assert integers is not None
        if len(integers) < MIN_ID_ROWS or integers[0] not in (0, 1) or min(np.diff(integers)) < 1:
            return False
        return bool((np.diff(numbers.read_numbers(table.get_cells(name))["value"]) == 1).all())
    row_count, value_count = _count_present(table, name)
    if not any(
        value_count >= minimum and row_count <= rows * value_count for minimum, rows in rules
    ):
        return False
    if not (table.path or ID_NAME.search(words)):  # An estimator prints no summary of its columns.
        warnings.warn(f"Leaving out {name!r}, whose values are identifiers.", stacklevel=2)
    return True


def _count_present(table: Table, name: str) -> tuple[int, int]:
    """Return the numbers of cells that are not blank, and of distinct values among them."""
    cells = to_strings(table.get_cells(name))
    cells = cells.filter(pc.not_equal(cells, ""))
    return len(cells), len(cells.unique())


def choose_group(table: Table, identifiers: list[str]) -> str:
    """Return an identifier that repeats, if any does. One that names a person comes first."""
    repeating = [name for name in identifiers if np.greater(*_count_present(table, name))]
    return min(
        repeating, key=lambda name: not ID_RULES[0][0].search(_split_words(name)), default=""
    )


def is_code(name: str, sample: Cells, kind: ColumnKind) -> bool:
    """Whether the column holds numbers without an order, such as postcodes."""
    is_padded = pa.types.is_string(sample.type) and any(
        pc.match_substring_regex(sample, r"^0\d{3,}$").to_pylist()
    )
    is_named = CODE_NAME.search(_split_words(name))
    return kind == "number" and bool(is_padded or is_named) and _read_integers(sample) is not None


def restates_label(table: Table, name: str, labels: Array | None, target: str | None) -> bool:
    """Whether the column is a recoding of the labels or of a target, under a similar name.

    Another recoding gets a warning.
    """
    if labels is None or not len(labels):
        return False
    is_numeric = labels.ndim == 2
    compare = _is_monotonic if is_numeric else _is_one_to_one
    samples = slice(12), slice(None, None, 1 + len(table) // 100)  # A few rows rule out most.
    for rows in *samples, slice(None):
        if not compare(table.select(rows).get_cells(name), labels[rows]):
            return False
    value_count = len(np.unique(labels))
    if is_numeric and value_count < MIN_MONOTONIC_VALUES:
        return False
    if set(_split_words(target or "").split()) & set(_split_words(name).split()):
        return True
    if is_numeric or (value_count > 1 and len(table) >= 10 * value_count):
        cause = (
            "it has the target's order" if is_numeric else "each of its values goes with one class"
        )
        warnings.warn(
            f"Column {name!r} gives the label away: {cause}. If it is not known when you predict, "
            "leave it out with --ignore.",
            stacklevel=2,
        )
    return False


def _is_one_to_one(cells: Cells, labels: Array) -> bool:
    values, indices = encode_distinct(cells)
    classes, codes = np.unique(labels, return_inverse=True)
    return len(values) == len(classes) == len(np.unique(indices + len(values) * codes))


def _is_monotonic(cells: Cells, targets: Array) -> bool:
    """Whether `cells` rank the rows exactly as one of the `targets` (rows, targets) does."""
    if not (numbers.is_numeric(cells) or pa.types.is_string(cells.type)):
        return False
    values = numbers.read_numbers(cells)["value"]
    if not np.isfinite(values).all():
        return False
    signs = np.sign(np.diff(targets[np.argsort(values)], axis=0))
    expected = np.sign(np.diff(np.sort(values)))[:, None]
    return bool(((signs == expected).all(0) | (signs == -expected).all(0)).any())
