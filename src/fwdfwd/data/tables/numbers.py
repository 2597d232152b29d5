"""Parsing of numbers: 1,234.5 or 1.234,5, −3, (3), 12%, $5, 2 kg, 1:30 and TRUE."""

import math
import re
import unicodedata
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fwdfwd.data.arrays import FLOAT32_MAX
from fwdfwd.data.mapped import Array
from fwdfwd.data.schema import Column, Schema
from fwdfwd.data.tables.table import Cells, Table, map_distinct

MISSING = {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none"}
MISSING |= {"nil", "missing", "unknown", "<na>", "nat", "\\n"}
MISSING |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}  # Spreadsheet errors.
CURRENCIES = tuple("$€£¥₹")
SYMBOLS = ("", *CURRENCIES, "%", "h:mm", "h:mm:ss")  # The units that are not words.
MULTIPLIERS = ("k", "m", "b", "mn", "bn")
RANGE_FACTOR = 10  # A value is implausible this far outside `Column.magnitudes`.

EXPONENT = r"(?:[eE][+-]?\d+)?"
DIGITS = {  # By decimal separator.
    ".": re.compile(rf"(?=\.?\d)(?:[1-9]\d{{0,2}}(?:,\d\d\d?)*,\d{{3}}|\d*)(?:\.\d*)?{EXPONENT}"),
    ",": re.compile(rf"(?=,?\d)(?:[1-9]\d{{0,2}}(?:\.\d{{3}})+|\d*)(?:,\d+)?{EXPONENT}"),
}
NUMBER = re.compile(
    rf"'?(?P<open>\()?[-+]?(?P<prefix>[$€£¥₹%]|[A-Z]{{3}} )? *[-+]?(?P<digits>[\d.,]+{EXPONENT})"
    r" *(?P<suffix>[^\d\s.,()-][^\d,()]{0,9}?)?(?(open)\))(?P<minus>-)?"
)
DIGIT_GROUP_SPACE = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
CLOCK = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?")
# NaN is a missing value, and infinity an invalid one. A cell such as 1,234 is ambiguous: its
# `value` takes the comma for its `decimal` separator, and the other reading is 1000 times that.
READING = np.dtype([("value", float), ("decimal", "U1"), ("is_ambiguous", bool), ("unit", object)])
SEPARATOR_PROBLEM = (
    "whose separator could mark decimals or thousands. Use one decimal separator, and name it with "
    "--decimal."
)


class SeparatorUse(NamedTuple):
    """The decimal separators that a column's cells prove, and its first ambiguous cells."""

    proven: set[str]
    ambiguous: dict[str, Table]  # By the separator that was assumed.


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_numeric(cells: Cells) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def normalize_unit(unit: str) -> str:
    """Fold case, except where it tells milli from mega, or bits from bytes."""
    return unit if re.search("^[mM].|.[bB]$", unit) else unit.lower()


def read_number(cell: str) -> tuple[float, str, bool, str]:
    """Return the fields of a `READING`."""
    text = unicodedata.normalize("NFKC", cell[:80]).strip().replace("−", "-")
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true"), "", False, ""
    if ":" in text and (clock := CLOCK.fullmatch(text.lower())):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups()[:4])
        hours = hours % 12 + 12 * (clock[5] == "pm") if clock[5] else hours
        value = ((24 * days + hours) * 60 + minutes) * 60 + seconds
        return value, "", False, "h:mm:ss" if clock[4] else "h:mm"
    match = NUMBER.fullmatch(DIGIT_GROUP_SPACE.sub("", text))
    decimals = [mark for mark, form in DIGITS.items() if match and form.fullmatch(match["digits"])]
    if not (match and decimals):
        return math.nan if is_missing(cell) else math.inf, "", False, ""
    digits = match["digits"]
    if len(decimals) == 2:
        decimals = [mark for mark in decimals if mark in digits] or [""]
        is_ambiguous = bool(decimals[0])
    else:
        is_ambiguous = False
    unit = f"{match['prefix'] or ''}{match['suffix'] or ''}".strip()
    is_negative = match["open"] or match["minus"] or "-" in text[: match.start("digits")]
    factor = (-1 if is_negative else 1) * (0.01 if unit == "%" else 1)
    value = float(digits.replace("." if decimals[0] == "," else ",", "").replace(",", "."))
    return factor * value, decimals[0], is_ambiguous, normalize_unit(unit)


def read_numbers(cells: Cells) -> Array:
    """Return a `READING` for each cell. Plain numbers need no Python code for each cell."""
    readings = np.zeros(len(cells), READING)
    readings["unit"] = ""
    if is_numeric(cells):
        readings["value"] = np.asarray(cells)
        return readings
    try:
        text = pc.ascii_lower(pc.ascii_trim_whitespace(cells.fill_null("")))
        text = pc.if_else(pc.is_in(text, pa.array(MISSING)), "nan", text)
        readings["value"] = np.asarray(pc.replace_substring(text, ",", ".").cast("float64"))
    except (pa.ArrowException, TypeError, ValueError):
        return map_distinct(read_number, cells, READING)
    for mark in DIGITS:
        readings["decimal"][np.asarray(pc.match_substring(text, mark))] = mark
    readings["is_ambiguous"] = pc.match_substring_regex(text, r"^[-+]?[1-9]\d?\d?[.,]\d{3}$")
    return readings


def find_proven_decimals(readings: Array) -> set[str]:
    return {
        mark for mark in DIGITS if (~readings["is_ambiguous"] & (readings["decimal"] == mark)).any()
    }


def infer_unit(readings: Array) -> str:
    """Return the commonest unit. A word must be in nearly all cells, or they are codes like 12A."""
    units = Counter(readings["unit"].tolist())
    unit = max(units, key=units.__getitem__, default="")
    return unit if unit in SYMBOLS or units[unit] >= 0.9 * len(readings) else ""


def parse_numbers(
    table: Table, name: str, column: Column, schema: Schema, use: SeparatorUse, advice: str = ""
) -> Array:
    """Return the values of a column, each of which depends only on its cell and on the schema.

    Args:
        table: The rows to parse.
        name: The column's name in `table`.
        column: The column as training inferred it.
        schema: Its `decimal` option replaces the column's decimal separator.
        use: Updated in place, for `check_separators`.
        advice: The remedy for an invalid cell. The default suits an input column.
    """
    cells = table.get_cells(name)
    if is_numeric(cells):
        values = np.asarray(cells)
    else:
        readings = read_numbers(cells)
        values = readings["value"]
        expected = schema.decimal or column.decimal
        low, high = column.magnitudes or (0, math.inf)
        is_other = readings["is_ambiguous"] & (readings["decimal"] != expected)
        # After training on values up to 9, a later 1,234 has only one plausible meaning.
        is_thousands = is_other & (
            bool(schema.decimal) | (1000 * abs(values) <= RANGE_FACTOR * high)
        )
        values[is_thousands] = np.round(1000 * values[is_thousands], 2)
        use.proven.update(find_proven_decimals(readings))
        for mark in DIGITS:
            is_assumed = readings["is_ambiguous"] & ((readings["decimal"] == mark) != is_thousands)
            if is_assumed.any():
                use.ambiguous.setdefault(mark, table.select(np.flatnonzero(is_assumed)[:1]))
        is_unusual = (abs(values) > RANGE_FACTOR * high) | (RANGE_FACTOR * abs(values) < low)
        for unit in set(readings["unit"][np.isfinite(values)].tolist()) - {column.unit}:
            is_invalid = is_unusual & (values != 0) & (unit not in CURRENCIES)
            is_invalid |= np.isfinite(values) & (not _is_compatible(unit, column))
            values[is_invalid & (readings["unit"] == unit)] = math.inf
    advice = advice or f"Correct or blank it, or train with --type '{name}=category' or --ignore."
    unit_suffix = f" in {column.unit}" if column.unit else ""
    problem = f"which is not a number{unit_suffix} like the others. {advice}"
    table.reject_cells(name, abs(values) > FLOAT32_MAX, problem)
    return values


def check_separators(
    table: Table, columns: dict[str, Column], schema: Schema, uses: dict[str, SeparatorUse]
) -> None:
    """Reject an ambiguous cell if the rest of the file contradicts the way that it was read."""
    file_decimals = set().union(*(use.proven for use in uses.values()))
    if not file_decimals and table.delimiter != schema.file_delimiter:
        file_decimals = {table.decimal or ","}
    for name, use in uses.items():
        expected = {schema.decimal} if schema.decimal else file_decimals or {columns[name].decimal}
        for mark, row in use.ambiguous.items():
            if (use.proven or expected) != {mark}:
                others = [other for other in (name, *uses) if uses[other].proven - {mark}]
                evidence = (
                    f" Column {others[0]!r} has decimals with the other separator."
                    if others
                    else ""
                )
                row.reject_cells(name, np.ones(1, bool), SEPARATOR_PROBLEM + evidence)


def _is_compatible(unit: str, column: Column) -> bool:
    """Whether a number in `unit` can belong in the column, as 2 does among values such as 3 kg."""
    if not unit:
        return column.unit.lower().lstrip("".join(CURRENCIES)) not in MULTIPLIERS
    return unit in SYMBOLS and (not column.unit or (":" in unit and ":" in column.unit))
