"""Parquet files and partitioned directories. A large table is mapped from a scratch file."""

import re
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fwdfwd.data import mapped
from fwdfwd.data.tables.table import Table, check_cell_count
from fwdfwd.errors import DataError


def read_parquet(path: Path, files: list[Path], version: int) -> Table:
    """Concatenate the `files` of the table at `path`. A subdirectory year=2024 adds a column."""
    splits = {word for file in files for word in re.findall("train|test|valid", file.name.lower())}
    if path.is_dir() and len(splits) > 1:
        raise DataError(
            f"{path} mixes the files of {' and '.join(sorted(splits))} splits. Give each its own "
            "directory, or name one file, and pass the test split with --test."
        )
    try:
        metadata = list(map(pq.read_metadata, files))
        check_cell_count(sum(part.num_rows for part in metadata), path)
        size = sum(map(_estimate_size, metadata))
        if is_on_disk := size > mapped.LARGE_BYTES:
            content = mapped.map_scratch_file(lambda output: _decompress(files, output), size)
            stream = pa.BufferReader(pa.py_buffer(content))
            parts = [pa.ipc.open_stream(stream).read_all() for _ in files]
        else:
            parts = [pq.ParquetFile(file).read() for file in files]
        if path.is_dir():
            directories = [file.relative_to(path).parts[:-1] for file in files]
            parts = list(map(_add_partition_columns, parts, directories))
        table = pa.concat_tables(parts, promote_options="permissive")
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as a table: {error}") from None
    columns = table.columns if version > 1 else list(map(_convert_for_version_1, table.columns))
    return Table.from_columns(table.column_names, columns, path=path, is_on_disk=is_on_disk)


def _convert_for_version_1(cells: Any) -> Any:
    """Those runs learned durations in the file's own unit, and lists of strings without quotes."""
    if pa.types.is_duration(cells.type):
        return cells.cast("int64")
    if pa.types.is_nested(cells.type) and "string" in str(getattr(cells.type, "value_type", "")):
        joined = pc.binary_join(cells.cast(pa.list_(pa.string())), ", ")
        return pc.binary_join_element_wise("[", joined, "]", "")
    return cells


def _estimate_size(metadata: Any) -> int:
    stored = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    return max(stored, 4 * metadata.num_rows * metadata.num_columns)


def _decompress(files: list[Path], output: BinaryIO) -> None:
    for path in files:
        with pq.ParquetFile(path) as file, pa.ipc.new_stream(output, file.schema_arrow) as writer:
            batch_size = 1 + mapped.CHUNK_VALUES // file.metadata.num_columns
            for index in range(file.num_row_groups):
                for batch in file.iter_batches(batch_size, [index]):
                    writer.write_batch(batch)


def _add_partition_columns(table: Any, directories: tuple[str, ...]) -> Any:
    for name, _, value in (unquote(directory).partition("=") for directory in directories):
        if name not in table.column_names:
            value = "" if value == "__HIVE_DEFAULT_PARTITION__" else value
            table = table.append_column(name, pa.repeat(value, len(table)))
    return table
