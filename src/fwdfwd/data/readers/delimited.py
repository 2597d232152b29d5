"""CSV, TSV and other delimited text, parsed by Arrow."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fwdfwd.data.readers.headers import MAX_TITLE_ROWS, count_expected_names, name_columns
from fwdfwd.data.schema import Schema
from fwdfwd.data.tables import numbers
from fwdfwd.data.tables.table import Cells, Table, check_cell_count, normalize_name
from fwdfwd.errors import DataError

DELIMITERS = "\t;,|"
NO_DELIMITER = "\x1e"  # For a file with one column, whose cells may have unquoted commas.
HEAD_LINES = 100
BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 1 << 26
NULL_VALUES = [  # "none" can be a category among numeric codes.
    form for cell in numbers.MISSING - {"none"} for form in (cell, cell.upper(), cell.title())
]


def read_delimited(data: bytes, path: Path, schema: Schema) -> Table:
    """Parse UTF-8 with Unix line ends. Cells are strings, except in columns of plain numbers."""
    lines = [line.decode().removesuffix("\n") for line in islice(io.BytesIO(data), HEAD_LINES)]
    if not any(map(str.strip, lines)):
        raise DataError(f"{path} has no rows.")
    header_index, delimiter = _find_header(lines, schema, path)
    if delimiter == " ":  # Any run of spaces is one delimiter.
        data = re.sub(rb"[ \t]+", b" ", re.sub(rb"(?m)^[ \t]+|[ \t]+$", b"", data))
        lines = [" ".join(line.split()) for line in lines]
    rows = _split_lines(lines[header_index:], delimiter)
    width = len(rows[:2][-1])
    if not any(any(row[min(width, len(rows[0])) :]) for row in rows):
        rows[0] = (rows[0] + [""] * width)[:width]  # Only one side has a trailing delimiter.
    elif len(rows) > 2 and all(
        row[0] == str(n) and len(row) == len(rows[0]) + 1 for n, row in enumerate(rows[1:], 1)
    ):
        rows[0].insert(0, "")  # R leaves its row numbers out of the header.
    names, has_header = name_columns(rows, schema, path)
    if has_header:
        header_index += 1 + "".join(rows.pop(0)).count("\n")
    if not rows:
        raise DataError(f"{path} has no rows. A table needs a header, and rows under it.")

    columns = map(pa.array, zip_longest(*rows, fillvalue=""))
    samples = dict(zip(names, columns, strict=False))
    decimal = _infer_decimal(samples, delimiter)
    start = sum(len(line.encode()) + 1 for line in lines[:header_index])
    parser = _Parser(data, start, names, delimiter, path)
    table = parser.parse(_find_plain_columns(samples, decimal, schema), decimal)
    check_cell_count(table.num_rows * table.num_columns, path)
    return Table.from_columns(
        names, table.columns, path=path, delimiter=delimiter, decimal=decimal, is_typed=False
    )


@dataclass
class _Parser:
    """Arrow's reader for `data[start:]`, with errors that give line numbers."""

    data: bytes
    start: int
    names: list[str]
    delimiter: str
    path: Path

    def parse(self, number_names: list[str], decimal: str) -> Any:
        invalid_rows: list[str] = []
        table = self._try_parse([], number_names=number_names, decimal=decimal or ".")
        if table is None:  # Some cell is not a plain number, or some row is longer than a block.
            table = self._try_parse(invalid_rows, MAX_ROW_BYTES)
        if b'"' in self.data and (table is None or any(map(_has_line_break, table.columns))):
            if self.delimiter == "\t":  # If each line is a whole row, quotation marks are text.
                unquoted = self._try_parse([], MAX_ROW_BYTES, quote=False)
                if unquoted is not None:
                    return unquoted
            self._check_quotes()
        if table is None:
            raise self._explain_failure(invalid_rows)
        return table

    def _try_parse(
        self,
        invalid_rows: list[str],
        block_size: int = BLOCK_BYTES,
        number_names: list[str] | None = None,
        decimal: str = ".",
        quote: bool = True,
    ) -> Any:
        def handle_invalid_row(row: Any) -> str:
            if not row.text.strip(f" {self.delimiter}"):
                return "skip"
            invalid_rows.append(row.text)
            return "error"

        is_one_column = len(self.names) == 1  # Its blank lines are rows, except at the end.
        end = len(self.data.rstrip()) if is_one_column else len(self.data)
        types = dict.fromkeys(self.names, "string") | dict.fromkeys(number_names or (), "float64")
        with suppress(pa.ArrowInvalid):
            return pyarrow.csv.read_csv(
                pa.BufferReader(memoryview(self.data)[self.start : end]),
                pyarrow.csv.ReadOptions(column_names=self.names, block_size=block_size),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char='"' if quote else False,
                    newlines_in_values=b'"' in self.data,
                    ignore_empty_lines=not is_one_column,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types, null_values=NULL_VALUES, decimal_point=decimal
                ),
            )

    def _explain_failure(self, invalid_rows: list[str]) -> DataError:
        if not invalid_rows:
            return DataError(f"{self.path} has a row of over {MAX_ROW_BYTES >> 20} MiB.")
        text = b"\n" + self.data + b"\n"
        offset = min(text.find(f"\n{row}\n".encode(), self.start) for row in invalid_rows)
        return DataError(
            f"The rows of {self.path} do not all have as many cells as the first, which has "
            f"{len(self.names)}: see line {self._count_lines(offset):,}. Remove any title or "
            "footer, quote texts that contain the delimiter, or pass --delimiter."
        )

    def _check_quotes(self) -> None:
        """Arrow accepts an unclosed quotation mark, and merges the following rows into its cell."""
        cell_character = rf"[^{re.escape(self.delimiter)}\n]"
        quoted = rf'(?<!{cell_character})"(?:(?:[^"]++|"")*+"(?!{cell_character})|[^"\n]*+")'
        pattern = re.compile(rf'(?:[^"]++|{quoted}|(?<={cell_character})")*+'.encode())
        if (match := pattern.match(self.data, self.start)) and match.end() < len(self.data):
            line_number = self._count_lines(match.end())
            raise DataError(
                f"A quotation mark on line {line_number:,} of {self.path} is never closed."
            )

    def _count_lines(self, offset: int) -> int:
        return self.data.count(b"\n", 0, offset) + 1


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    """Split the first lines of a file, which show its structure. Blank lines are dropped."""
    rows = []
    with suppress(csv.Error):  # A cell exceeds the module's limit. The rows before it suffice.
        shortened = (re.sub(r"([^\t;,|\"]{200})[^\t;,|\"]+", r"\1", line) + "\n" for line in lines)
        for row in csv.reader(shortened, delimiter=delimiter):
            rows += [row] if len(row) > 1 or "".join(row).strip() else []
    return rows or [[""]]


def _find_header(lines: list[str], schema: Schema, path: Path) -> tuple[int, str]:
    """Return the line with the most expected names, or else the first, and its delimiter."""
    indices = [index for index, line in enumerate(lines) if line.strip()]
    head = "".join(lines)
    delimiters = "\t" if ".tsv" in path.name.lower() and "\t" in head else DELIMITERS
    if re.fullmatch(r'"[^"]*"( "[^"]*")+', lines[indices[0]]):  # As R writes tables.
        delimiters = " "
    if schema.delimiter and schema.delimiter in head:
        delimiters = schema.delimiter
    scores = {}
    for index in indices[: 1 if schema.header is False else MAX_TITLE_ROWS]:
        for delimiter in delimiters:
            if index == indices[0] or count_expected_names(
                lines[index].replace('"', "").split(delimiter), schema
            ):
                header, *rows = _split_lines(lines[index : index + 10], delimiter)
                name_count = 0 if schema.header is False else count_expected_names(header, schema)
                is_regular = 1 < len(header) == len((rows or [header])[0])
                key = index, delimiter if len(header) > 1 else NO_DELIMITER
                scores[key] = name_count, is_regular, -index, len(header) > 1
    index, delimiter = max(scores, key=scores.__getitem__)
    if schema.header is False and len(schema.text) == 1 and schema.file_columns:
        rows = _split_lines(lines[index:], delimiter)
        if any(len(row) != len(schema.file_columns) or row[-1][:1] == " " for row in rows):
            return index, NO_DELIMITER  # Each line is one text, and its commas are punctuation.
    return index, delimiter


def _infer_decimal(samples: dict[str, Cells], delimiter: str) -> str:
    if delimiter == ",":
        return "."
    readings = list(map(numbers.read_numbers, samples.values()))
    if len(proven := set().union(*map(numbers.find_proven_decimals, readings))) == 1:
        return proven.pop()
    has_commas = any((column["decimal"] == ",").any() for column in readings)
    return "" if has_commas or delimiter == ";" else "."


def _find_plain_columns(samples: dict[str, Cells], decimal: str, schema: Schema) -> list[str]:
    """Return the columns that Arrow may convert to numbers as it reads, which is twice as fast."""
    if not decimal or schema.decimal not in (None, decimal):
        return []
    if schema.file_columns:
        plain = "number", decimal, ""
        names = [c.name for c in schema.columns if (c.kind, c.decimal, c.unit) == plain]
    else:
        named = *schema.target_names, schema.id, schema.group, *schema.text, *dict(schema.types)
        declared = filter(None, named)
        excluded = set(map(normalize_name, declared))
        names = [name for name in samples if normalize_name(name) not in excluded]
    pattern = re.compile(rf"-?(0|[1-9]\d{{0,14}})([{decimal}]\d+)?(e[-+]\d+)?|NA|")
    return [
        n for n in names if n in samples and all(map(pattern.fullmatch, samples[n].to_pylist()))
    ]


def _has_line_break(cells: Cells) -> bool:
    return cells.type == "string" and bool(pc.any(pc.match_substring(cells, "\n")).as_py())
