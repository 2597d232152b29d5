"""Dispatch from a table's file name to the reader of its format."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fwdfwd.data.dataset import Dataset, check_text_size
from fwdfwd.data.readers.decoding import decode_text
from fwdfwd.data.readers.delimited import BLOCK_BYTES, read_delimited
from fwdfwd.data.readers.headers import drop_filler_rows
from fwdfwd.data.readers.parquet import read_parquet
from fwdfwd.data.readers.workbooks import read_workbook
from fwdfwd.data.schema import Schema
from fwdfwd.data.tables.reader import convert_table
from fwdfwd.data.tables.table import Table, check_cell_count, normalize_name, to_arrow
from fwdfwd.errors import DataError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2"}


def read_table_file(
    path: Path, parquet_files: list[Path], labelled: bool, schema: Schema
) -> Dataset:
    """Read the table at `path`, which consists of `parquet_files` if there are any."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if parquet_files:
        table = read_parquet(path, parquet_files, schema.version)
    elif path.suffix.lower() == ".xlsx":
        table = drop_filler_rows(read_workbook(path, schema), labelled)
    elif suffixes & {".jsonl", ".ndjson"} and not suffixes & {".csv", ".tsv"}:
        table = _parse_json_lines(_read_utf8(path, schema.encoding), path, schema)
    else:
        table = read_delimited(_read_utf8(path, schema.encoding), path, schema)
        table = drop_filler_rows(table, labelled)
    try:
        return convert_table(table, schema, labelled)
    except DataError as error:
        if ".txt" in suffixes and labelled and not schema.target:
            error.add_note("To train a language model on it as running text, pass --recipe lm.")
        raise


def _read_utf8(path: Path, encoding: str | None) -> bytes:
    """Return a file's decompressed text as UTF-8 with Unix line ends."""
    check_text_size(path.stat().st_size, path)
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        buffer = bytearray()
        try:
            with pa.input_stream(path, compression) as stream:
                while block := stream.read(BLOCK_BYTES):
                    buffer += block
                    check_text_size(len(buffer), path)
        except OSError as error:
            raise DataError(f"{path} is truncated or corrupt: {error}") from None
        data = bytes(buffer)
    else:
        data = path.read_bytes()
    if b"\0" in data[:4] or not _is_utf8(data):
        data = decode_text(data, path, encoding).encode()
    data = data.removeprefix(b"\xef\xbb\xbf")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    return re.sub(rb"\r+\n|\r", b"\n", data) if b"\r" in data else data


def _is_utf8(data: bytes) -> bool:
    """Validate in place. A Python string could take four times the memory."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _parse_json_lines(data: bytes, path: Path, schema: Schema) -> Table:
    """Arrow's own reader would reject a column with values of several types."""
    rows = []
    for number, line in enumerate(data.split(b"\n"), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise DataError(f"Line {number} of {path} is not JSON: {error}") from None
        if rows and not isinstance(rows[-1], dict):
            raise DataError(f'Line {number} of {path} is not an object such as {{"text": "…"}}.')
    rows = list(map(_flatten_object, rows))
    names = list(dict.fromkeys(name for row in rows for name in row))
    spellings = {normalize_name(name): name for name in reversed((*schema.file_columns, *names))}
    aliases = {n: spellings[normalize_name(n)] for n in names if n not in schema.file_columns}
    # Each row may spell a key anew. Spellings that occur in one row are different keys.
    if aliases := {
        a: b for a, b in aliases.items() if a != b and not any(a in r and b in r for r in rows)
    }:
        rows = [{aliases.get(name, name): value for name, value in row.items()} for row in rows]
        names = list(dict.fromkeys(aliases.get(name, name) for name in names))
    check_cell_count(len(rows) * len(names), path)
    arrays = [to_arrow([row.get(name) for row in rows]) for name in names]
    return Table.from_columns(names, arrays, path=path)


def _flatten_object(row: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            fields |= {f"{name}.{key}": item for key, item in _flatten_object(value).items()}
        else:
            fields[name] = value
    return fields
