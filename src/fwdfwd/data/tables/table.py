"""Named Arrow columns of uninterpreted cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fwdfwd.data.labels import normalize_spelling
from fwdfwd.data.mapped import Array
from fwdfwd.data.schema import format_names
from fwdfwd.errors import DataError

Cells = Any
"""An Arrow array or chunked array."""

MAX_CELLS = 500_000_000


@dataclass(frozen=True)
class Table:
    """A selection of the rows of some columns. Selecting copies no cells."""

    columns: Mapping[str, Cells]
    rows: Array  # Increasing indices into the columns.
    path: Path | None = None
    delimiter: str = ","  # Formats without one have decimal points, as a CSV with commas does.
    decimal: str = "."  # The decimal separator that the file suggests, or "" if it suggests none.
    is_typed: bool = True  # Whether the format distinguishes "1" from 1.
    is_on_disk: bool = False
    categories: frozenset[str] = frozenset()  # The categorical columns of a data frame.
    excluded: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_columns(cls, names: Sequence[object], arrays: Sequence[Cells], **fields: Any) -> Self:
        """Build a table of all rows. The fields of a struct become columns such as "a.b"."""
        data = pa.table(list(arrays), names=list(map(str, names)))
        while any(map(pa.types.is_struct, data.schema.types)):
            data = data.flatten()
        columns = dict(zip(data.column_names, data.columns, strict=True))
        table = cls(columns, np.arange(len(data)), **fields)
        if not len(table):
            raise DataError(f"{table.source} has no rows.")
        if len(columns) < data.num_columns:
            raise DataError(f"{table.source} has two columns with the same name.")
        return table

    @classmethod
    def from_frame(cls, frame: Any, names: Sequence[object] | None = None) -> Self:
        """Convert a pandas or Polars data frame, or a matrix whose columns have these `names`."""
        if names is not None:
            return cls.from_columns(names, list(map(to_arrow, frame.T)))
        names = list(frame.columns)
        if len(set(names)) < len(names):
            raise DataError("The data frame has two columns with the same name.")
        dtypes = zip(names, frame.dtypes, strict=True)
        categories = {str(name) for name, dtype in dtypes if "categor" in str(dtype).lower()}
        arrays = [_convert_series(frame[name]) for name in names]
        return cls.from_columns(names, arrays, categories=frozenset(categories))

    @property
    def source(self) -> str:
        return str(self.path or "the data frame")

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: Array | slice, exclusion_reason: str = "") -> Self:
        """Keep the `rows`, and count the others in `excluded` if there is an `exclusion_reason`."""
        selected_rows = self.rows[rows]
        count = len(self) - len(selected_rows)
        counts = {exclusion_reason: count} if exclusion_reason and count else {}
        return replace(self, rows=selected_rows, excluded={**self.excluded, **counts})

    def get_cells(self, name: str) -> Cells:
        """Return the selected cells as strings, numbers, timestamps, lists or bytes."""
        if len(self) == len(self.columns[name]):
            return _normalize_type(self.columns[name])
        start = int(self.rows[0]) if len(self) else 0
        cells = self.columns[name][start : self.rows[-1] + 1 if len(self) else 0]
        return _normalize_type(cells if len(cells) == len(self) else cells.take(self.rows - start))

    def find_column(self, name: str) -> str | None:
        """Return the column with this name, or else the only one that differs just in spelling."""
        names = [name] if name in self.columns else self._spellings.get(normalize_name(name), [])
        return names[0] if len(names) == 1 else None

    def require_columns(self, names: Sequence[str], advice: str) -> tuple[str, ...]:
        """Return a different column for each of the `names`, or raise an error with `advice`."""
        exact = self.columns.keys() & names
        matches = {name: self.find_column(name) for name in names}
        missing = [
            n for n, match in matches.items() if match is None or (match != n and match in exact)
        ]
        if missing:
            raise DataError(
                f"{self.source} has no column {format_names(missing)}. {advice} "
                f"Its columns are {format_names(list(self.columns))}."
            )
        return tuple(map(str, matches.values()))

    def reject_cells(self, name: str, mask: Array, problem: str) -> None:
        """Raise an error that gives the first cell in `mask`, if there is one."""
        if mask.any():
            first = self.select(np.flatnonzero(mask)[:1])
            value = to_strings(first.get_cells(name))[0].as_py()
            raise DataError(
                f"In column {name!r} of {self.source}, data row {first.rows[0] + 1:,} has "
                f"{value[:40]!r}, {problem}"
            )

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.columns:
            groups.setdefault(normalize_name(name), []).append(name)
        return groups


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Copy the rows of the `tables` into one, with the columns that all of them have."""
    columns = {}
    for name in tables[0].columns:
        if all(names := [table.find_column(name) for table in tables]):
            parts = list(map(Table.get_cells, tables, map(str, names)))
            columns[name] = to_arrow([cell for part in parts for cell in part.to_pylist()])
    return Table.from_columns(
        list(columns), list(columns.values()), categories=tables[0].categories
    )


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """Remove differences in case, spaces and underscores from a column's name."""
    return " ".join(normalize_spelling(name).casefold().replace("_", " ").split())


def to_arrow(values: Any) -> Cells:
    """Convert a list or a NumPy array. Values of several types become strings."""
    is_object = isinstance(values, list) or values.dtype == object
    types = set(map(type, values)) - {type(None)} if is_object else set()
    try:
        if len(types) < 2 or types == {int, float}:
            return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pa.array([_format_value(value).encode(errors="replace") for value in values], "string")


def to_strings(cells: Cells) -> Cells:
    """Convert any cells to strings: 1.0 to "1", and a missing value to ""."""
    if pa.types.is_string(cells.type) or pa.types.is_integer(cells.type):
        return cells.cast("string").fill_null("")
    return pa.array(list(map(_format_value, cells.to_pylist())), "string")


def encode_distinct(cells: Cells) -> tuple[list[str], Array]:
    """Return the distinct cells as strings, and each cell's index among them."""
    cells = to_strings(cells) if pa.types.is_nested(cells.type) else cells
    chunks = pa.chunked_array([cells]) if isinstance(cells, pa.Array) else cells
    encoded = chunks.dictionary_encode("encode").combine_chunks()
    return to_strings(encoded.dictionary).to_pylist(), np.asarray(encoded.indices)


def map_distinct(function: Callable[[str], Any], cells: Cells, dtype: Any = object) -> Array:
    """Apply `function` to the cells as strings, with one call for each distinct cell."""
    distinct, indices = encode_distinct(cells)
    return np.fromiter(map(function, distinct), dtype, len(distinct))[indices]


def check_cell_count(count: int, source: object) -> None:
    if count > MAX_CELLS:
        raise DataError(f"{source} claims {count:,} cells, and the limit is {MAX_CELLS:,}.")


def _convert_series(series: Any) -> Cells:
    is_polars = hasattr(series, "to_arrow") and str(series.dtype) != "Object"
    return series.to_arrow() if is_polars else to_arrow(series.to_numpy())


def _normalize_type(cells: Cells) -> Cells:
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return _normalize_type(cells.cast(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _normalize_type(cells.cast(kind.storage_type))
    if pa.types.is_decimal(kind):  # A direct cast does not round correctly.
        return cells.cast("string").cast("float64")
    if pa.types.is_duration(kind):
        return pa.array(np.asarray(cells) / np.timedelta64(1, "s"), from_pandas=True)
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        zone = getattr(kind, "tz", None)
        cells = cells.cast(pa.timestamp("us", zone), safe=False)
        return pc.strftime(cells, "%Y-%m-%dT%H:%M:%S%z") if zone else cells  # As a CSV has them.
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_nested(kind):
        return cells
    try:
        return cells.cast("string")
    except pa.ArrowException:  # Bytes that are not UTF-8, such as images.
        return cells


def _format_value(value: object) -> str:
    text = str(value.tolist() if isinstance(value, np.ndarray) else value)
    if text in ("None", "nan", "<NA>", "NaT") and not isinstance(value, str):
        return ""
    return text.removesuffix(".0") if isinstance(value, float) else text
