"""Dispatch from a name, a path or objects in memory to the reader of its format."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from torch.utils.data import DataLoader

from fwdfwd.data.arrays import is_text, measure_scale
from fwdfwd.data.dataset import Dataset, Split, check_text_size
from fwdfwd.data.readers import archives, corpora, images, torch_datasets
from fwdfwd.data.readers.array_files import read_array_directory, read_array_file
from fwdfwd.data.readers.decoding import decode_text
from fwdfwd.data.readers.directories import read_directory
from fwdfwd.data.readers.downloads import DOWNLOADS, fetch_dataset
from fwdfwd.data.schema import ReadOptions, Schema, format_names
from fwdfwd.data.splits import TEST_FRACTION, hold_out
from fwdfwd.data.targets import validate_targets
from fwdfwd.errors import DataError

Source = Any
"""A name, a path, a pair (x, y), a data frame with its labels, or, for prediction, x alone.

x is an array, a tensor, a sparse matrix, a data frame or a list of texts. A PyTorch `Dataset` or
`DataLoader` gives (x, y) or x for one row at a time.
"""

NAMES = ("digits", *DOWNLOADS)
TABLE_SUFFIX = re.compile(
    r"\.(xlsx|parquet)$|\.(csv|tsv|tab|psv|data?|test|txt|jsonl|ndjson)(\.gz|\.bz2)?$"
)


def read(source: Source, labelled: bool = True, schema: Schema = Schema()) -> Dataset:
    """Read a source. A name always means the built-in data: write ./mnist for a directory."""
    location = locate_source(source)
    if schema.is_corpus and location in (None, "digits"):
        return corpora.join_texts(source if location is None else None, schema)
    if torch_datasets.is_torch_source(source):
        return _read_torch_source(source, labelled, schema)
    if location is None:
        x, y = _as_pair(source)
        return read_arrays(x, y if labelled else None, labelled, schema)
    path = fetch_dataset(location) if location in DOWNLOADS else Path(location)
    if location != "digits" and not os.path.exists(path):  # noqa: PTH110  Path's raises if long.
        advice = "" if labelled else " To classify a text, use --text, or in Python pass a list."
        if schema.is_corpus:
            advice = " In Python, pass a text itself in a list: [text]."
        raise DataError(
            f"{str(source)[:200]} is neither a path that exists nor one of: {', '.join(NAMES)}."
            + advice
        )
    if schema.is_corpus:
        return corpora.read_corpus(path, schema)
    if is_table(source, labelled, schema):
        from fwdfwd.data.readers.table_files import read_table_file  # Arrow is slow to import.

        return read_table_file(path, find_parquet_files(path), labelled, schema)
    dataset = _read_digits() if location == "digits" else _read_path(path, labelled, schema)
    if not (schema.needs_labels or dataset.train):
        dataset = replace(dataset, train=dataset.unlabelled, unlabelled=None)
    if schema.columns and (rows := dataset.test or dataset.main).form == "numbers":
        return read_arrays(rows.x, rows.y, labelled, schema)
    if dataset.schema.id != "file":
        dataset = replace(dataset, schema=replace(schema, task=schema.task or dataset.schema.task))
    return _record_scale(_apply_task(dataset))


def read_arrays(x: Any, y: object, labelled: bool, schema: Schema) -> Dataset:
    """Read data in memory. For a model of a table, a matrix has the model's columns in order."""
    if not (hasattr(x, "columns") or (schema.columns and not is_text(x))):
        return _record_scale(Dataset.from_arrays(x, y, schema))
    from fwdfwd.data.tables.reader import convert_table
    from fwdfwd.data.tables.table import Table

    if schema.header is False and hasattr(x, "set_axis"):  # pandas numbers columns from 0.
        is_range = list(x.columns) == list(range(x.shape[1]))
        shifted = [str(name + 1) if isinstance(name, int) else name for name in x.columns]
        x = x.set_axis(schema.name_by_position(x.shape[1]) if is_range else shifted, axis=1)
    if hasattr(x, "columns"):
        return convert_table(
            x if isinstance(x, Table) else Table.from_frame(x), schema, labelled, y
        )
    matrix = np.asarray(x, object if isinstance(x, list) else None)
    if matrix.shape[1:] != (len(schema.columns),):
        raise DataError(
            f"The model takes a table, or rows of its {len(schema.columns)} columns in order, not "
            f"shape {matrix.shape}. They are {format_names(schema.input_names)}."
        )
    return convert_table(Table.from_frame(matrix, schema.input_names), schema, labelled, y)


def read_test(source: Source, labelled: bool = True, schema: Schema = Schema()) -> Split:
    """Read a source's test split if it has one, and otherwise all of it."""
    dataset = read(source, labelled, schema)
    return dataset.test or dataset.main


def locate_source(source: Source) -> str | None:
    """Return a name or an absolute path that finds the source again, or None for arrays."""
    if not isinstance(source, str | os.PathLike):
        return None
    return str(source if source in NAMES else Path(source).expanduser().absolute())


def is_plain_text(source: Source, **options: Unpack[ReadOptions]) -> bool:
    """Return whether `source` is one file of running text, and no option describes columns."""
    has_columns = any(options.get(key) for key in ("target", "column", "delimiter"))
    if has_columns or options.get("header") is not None:
        return False
    location = locate_source(source)
    if location is None or location in NAMES:
        return location == "shakespeare"
    return os.path.isfile(location) and corpora.is_running_text(Path(location))  # noqa: PTH113


def get_loader_batch_size(source: Source) -> int | None:
    """Return the batch size of `source` if it is a `DataLoader` that has one, and else None."""
    return torch_datasets.get_batch_size(source) if isinstance(source, DataLoader) else None


def is_frame(x: object) -> bool:
    return hasattr(x, "columns") and hasattr(x, "to_numpy")


def is_table(source: Source, labelled: bool = True, schema: Schema = Schema()) -> bool:
    """To predict with a model of text, a .txt file is one text unless it starts like a table."""
    if (location := locate_source(source)) is None:
        return is_frame(_as_pair(source)[0])
    if os.path.isdir(location):  # noqa: PTH112
        return location not in NAMES and bool(find_parquet_files(Path(location)))
    if location.lower().endswith(".txt") and not (labelled or schema.columns or schema.delimiter):
        with Path(location).open("rb") as file:
            line = file.readline(4096).replace(b"\0", b"").decode(errors="ignore").casefold()
        cells = {cell.strip('\ufeff"\r\n ') for cell in re.split("[\t;,|]", line)}
        return schema.header is False or not cells.isdisjoint(map(str.casefold, schema.text))
    return bool(TABLE_SUFFIX.search(location.lower()))


def check_options(schema: Schema, *sources: Source) -> None:
    """Reject options for tables if none of the `sources` is one."""
    names = schema.target, schema.text, schema.ignore, schema.id, schema.group, schema.time
    formats = (
        schema.sample_weight,
        schema.types,
        schema.delimiter,
        schema.decimal,
        schema.date_format,
    )
    if schema.is_corpus and schema.task:
        raise DataError("--task has no effect on a language model, which predicts the next token.")
    if any(names + formats) and (schema.is_corpus or not any(map(is_table, sources))):
        raise DataError(
            "--target, --column and other options that describe columns are for tables."
        )


def find_parquet_files(path: Path) -> list[Path]:
    """Return the files of a directory, or of its subdirectories such as year=2024, in order."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    children = [child for child in path.iterdir() if child.name[0] not in "._"]
    if any(child.is_dir() and "=" not in child.name for child in children):
        return []
    files = [file for child in children for file in find_parquet_files(child)]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def _as_pair(source: Source) -> tuple[Any, Any]:
    is_pair = isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], str)
    return source if is_pair else (source, None)


def _apply_task(dataset: Dataset) -> Dataset:
    """Convert labels to numbers for a regression, as for subdirectories that are named by age."""

    def convert(split: Split | None) -> Split | None:
        if split is None or split.y is None:
            return split
        return replace(split, y=validate_targets(split.y, len(split)))

    if dataset.schema.task != "regression":
        return dataset
    return replace(dataset, train=convert(dataset.train), test=convert(dataset.test))


def _record_scale(dataset: Dataset) -> Dataset:
    if dataset.schema.value_scale or not dataset.train:
        return dataset
    scale = measure_scale(dataset.train.x)
    return replace(dataset, schema=replace(dataset.schema, value_scale=scale))


def _read_torch_source(source: Source, labelled: bool, schema: Schema) -> Dataset:
    reader = torch_datasets.create_item_reader(source, labelled)
    x, y = reader.read_all()
    if y is None and labelled and schema.needs_labels:
        raise DataError(
            f"The items of the {type(reader.dataset).__name__} have no labels. Return (x, y) "
            "pairs. The unsupervised recipe trains without labels."
        )
    dataset = read_arrays(x, y, labelled, schema)
    return replace(
        dataset,
        train=replace(dataset.main, reader=reader),
        unlabelled=replace(dataset.unlabelled, reader=reader) if dataset.unlabelled else None,
    )


def _read_path(path: Path, labelled: bool, schema: Schema) -> Dataset:
    name = path.name.lower()
    if path.is_dir() and (dataset := read_array_directory(path, labelled, schema)):
        return dataset
    if path.is_dir() or name.endswith(archives.SUFFIXES):
        return read_directory(path, labelled, schema)
    if name.endswith((".npz", ".npy")):
        return read_array_file(path, labelled, schema)
    check_text_size(path.stat().st_size, path)
    if name.endswith(".txt"):
        return Dataset(Split.from_arrays([decode_text(path.read_bytes(), path, schema.encoding)]))
    if images.is_image(name) and not labelled:
        x, schema = images.load_images([path], [str(path)], schema)
        return Dataset(
            Split(x, ids=np.array([path.name], object)), schema=replace(schema, id="file")
        )
    raise DataError(
        f"Cannot read {path}. Pass an .npz or .npy file, a table, a directory of IDX files, or a "
        f"directory or archive ({', '.join(archives.SUFFIXES)}) of images or .txt files by class. "
        "Convert or rename a table to .csv, .tsv, .xlsx, .jsonl or .parquet."
    )


def _read_digits() -> Dataset:
    # `sklearn.datasets.load_digits` reads this file, but takes longer to import than to train on.
    package = find_spec("sklearn")
    assert package is not None
    path = Path(str(package.origin)).parent / "datasets/data/digits.csv.gz"
    table = np.loadtxt(path, np.uint8, delimiter=",")
    digits = Split.from_arrays(table[:, :-1].reshape(-1, 8, 8), table[:, -1])
    return Dataset(*hold_out(digits, TEST_FRACTION))
