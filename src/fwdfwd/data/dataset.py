"""Validated inputs and labels: a `Split` of rows, and the `Dataset` that a source holds."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from fwdfwd.data import duplicates
from fwdfwd.data.arrays import validate_inputs
from fwdfwd.data.fingerprints import format_shape_and_labels, serialize_inputs
from fwdfwd.data.labels import extract_labels, validate_labels
from fwdfwd.data.mapped import CHUNK_VALUES
from fwdfwd.data.rows import Array as Array
from fwdfwd.data.rows import Frame, Subset, is_on_disk, is_sparse_matrix, move_rows, view_rows
from fwdfwd.data.schema import Schema
from fwdfwd.data.selections import InMemoryRows, MemoryMappedRows, RereadRows, RowReader, Selection
from fwdfwd.data.targets import get_strata, holds_measurements, validate_targets
from fwdfwd.errors import DataError
from fwdfwd.kernels.sparse_rows import Rows, SparseRows

Kind = Literal["images", "tables", "text", "sparse", "corpus"]
Form = Literal["numbers", "text", "running text", "a table with named columns"]

MAX_BYTES = 32 << 30  # Of an array that must be read into memory.
MAX_TEXT_BYTES = 4 << 30  # Of a table, or of all the texts in a directory or archive.
# A sparse matrix that is narrower or denser has the kind "tables".
MIN_SPARSE_COLUMNS = 500
MAX_SPARSE_DENSITY = 0.05


@dataclass(frozen=True)
class Split:
    """Inputs, and optional arrays of shape (rows,) that describe them.

    Attributes:
        x: An array (rows, ...) of uint8, float32 or float64, an array (rows,) of strings, a SciPy
            CSR array, a `Frame` or a `Subset`. A corpus is an array (bytes,) of uint8.
        y: The class labels, or numeric targets of shape (rows, targets).
        ids: The identifiers or file names, which predictions carry.
        row_numbers: Each row's number in the source, counted from 1.
        groups: Rows with equal values stay in one split.
        times: These order the rows for splitting.
        reader: Reads the source's rows again, if it is a PyTorch data set.
        weights: The sample weights, which apply to training and validation rows.
    """

    x: Any
    y: Array | None = None
    ids: Array | None = None
    row_numbers: Array | None = None
    groups: Array | None = None
    times: Array | None = None
    reader: RowReader | None = None
    weights: Array | None = None

    @classmethod
    def from_arrays(
        cls, x: object, y: object = None, name: str = "", is_regression: bool = False
    ) -> "Split":
        """Validate and convert inputs `x` (rows, ...) and labels `y`. Errors start with `name`."""
        try:
            inputs = validate_inputs(x)
            validate = validate_targets if is_regression else validate_labels
            return cls(inputs, None if y is None else validate(y, inputs.shape[0]))
        except DataError as error:
            raise DataError(f"{name}: {error}" if name else error) from None

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def labels(self) -> Array:
        """`y`. Raises `DataError` if there is none."""
        if self.y is None:
            raise DataError(
                "The data has no labels: y in (x, y) or an .npz, an IDX labels file, or a "
                "subdirectory for each class. The recipes unsupervised and lm train without them."
            )
        return self.y

    @property
    def has_numeric_targets(self) -> bool:
        return self.y is not None and self.y.ndim == 2

    @property
    def strata(self) -> Array:
        """The class labels, or in their place a few ranges of a numeric target."""
        return get_strata(self.labels)

    def get_classes(self) -> list[Any]:
        """Return the distinct class labels, in ascending order."""
        return [] if self.y is None or self.has_numeric_targets else np.unique(self.y).tolist()

    @property
    def form(self) -> Form:
        """The type of the inputs, as messages name it."""
        if isinstance(self.x, Frame):
            return "a table with named columns"
        if len(self.x.shape) > 1:
            return "numbers"
        return "running text" if self.kind == "corpus" else "text"

    @property
    def kind(self) -> Kind:
        """The kind of the inputs, which selects a section of a recipe."""
        row_count, *row_shape = self.x.shape
        if not row_shape:
            return "corpus" if self.x.dtype == np.uint8 else "text"
        if is_sparse_matrix(self.x) and row_shape[0] >= MIN_SPARSE_COLUMNS:
            is_sparse = 0 < self.x.nnz < MAX_SPARSE_DENSITY * row_count * row_shape[0]
            return "sparse" if is_sparse else "tables"
        return "images" if sum(size > 1 for size in row_shape) > 1 else "tables"

    @property
    def recipe_section(self) -> str:
        """The key of these rows' settings in the result of `recipes.load_recipe`."""
        return f"{self.kind} regression" if self.has_numeric_targets else self.kind

    def require_form(self, form: Form, name: str) -> None:
        """Raise a `DataError` that starts with `name` unless the inputs have `form`."""
        if self.form != form:
            raise DataError(f"{name} is {self.form}, but the model takes {form}.")

    def to_tensor(self, device: torch.device, rows: slice = slice(None)) -> Rows:
        """Return `rows` of numeric inputs on `device`. On the CPU they share the array's memory."""
        x = self.x[rows]
        if is_sparse_matrix(x):
            return move_rows(SparseRows.from_scipy(x), device)
        return move_rows(torch.from_numpy(x if x.flags.writeable else x.copy()), device)

    def to_selection(self, encode: Callable[[Any], Rows] | None = None) -> Selection:
        """Return the inputs on the CPU: the outputs of `encode`, or else a view of them."""
        if is_on_disk(self.x):
            return MemoryMappedRows(self.x, encode or torch.from_numpy)
        if isinstance(self.x, Subset) and not encode:
            return InMemoryRows(torch.from_numpy(self.x.array), torch.from_numpy(self.x.indices))
        return InMemoryRows(encode(self.x) if encode else self.to_tensor(torch.device("cpu")))

    def to_reread_selection(self, encode: Callable[[Any], Rows] | None = None) -> RereadRows:
        """Like `to_selection`, but every access reads the rows from `reader`."""
        assert self.reader
        indices = self.get_row_numbers() - 1
        row_size = math.prod(self.x.shape[1:])
        return RereadRows(self.reader, indices, row_size, encode or torch.from_numpy)

    def get_row_numbers(self) -> Array:
        """Return each row's number in the source, counted from 1."""
        return np.arange(1, len(self) + 1) if self.row_numbers is None else self.row_numbers

    def take(self, rows: Array, copy: bool = True) -> "Split":
        """Return a split of some of the rows.

        Args:
            rows: Indices, or a mask of shape (rows,).
            copy: If false, a numeric array gives a view. A large selection from disk always does.
        """
        is_numeric_array = isinstance(self.x, np.ndarray | Subset) and len(self.x.shape) > 1
        if is_on_disk(self.x) or (is_numeric_array and not copy):
            x = view_rows(self.x, rows)
            if copy and math.prod(x.shape) <= CHUNK_VALUES:
                x = x[:]
        else:
            x = self.x[rows]

        def select(array: Array | None) -> Array | None:
            return None if array is None else array[rows]

        subset = Split(
            x,
            y=select(self.y),
            ids=select(self.ids),
            row_numbers=self.get_row_numbers()[rows],
            groups=select(self.groups),
            times=select(self.times),
            reader=self.reader,
            weights=select(self.weights),
        )
        if "hashes" in vars(self):
            vars(subset)["hashes"] = self.hashes[rows]
        return subset

    def subsample(self, max_rows: int) -> "Split":
        """Return this split, or `max_rows` evenly spaced rows of a larger one."""
        if len(self) <= max_rows:
            return self
        return self.take(np.arange(max_rows) * len(self) // max_rows)

    @cached_property
    def hashes(self) -> Array:
        """A uint64 hash of each row's inputs."""
        return duplicates.hash_rows(self.x)

    @cached_property
    def repeats_by_chance(self) -> bool:
        """Whether equal rows are independent observations, and not copies."""
        return self.kind == "tables" and duplicates.repeats_by_chance(self.x, self.hashes)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the values, which is independent of their file format. Runs store it."""
        digest = hashlib.sha256()
        for text in format_shape_and_labels(self.x.shape, self.y):
            digest.update(text.encode())
        for buffer in serialize_inputs(self.x):
            digest.update(buffer)
        for keys in self.groups, self.times, self.weights:
            if keys is not None:
                digest.update(keys.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Dataset:
    """The contents of a source.

    Attributes:
        train: The training split, or all rows if the source has no splits.
        test: The source's own test split.
        unlabelled: The rows without a label, if other rows have one.
        schema: The options that the source was read with, and what was inferred from it.
        excluded: The number of rows or files that were left out, by reason.
    """

    train: Split | None
    test: Split | None = None
    unlabelled: Split | None = None
    schema: Schema = Schema()
    excluded: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, x: object, y: object, schema: Schema, name: str = "") -> "Dataset":
        """Validate inputs and labels. Unless the schema `needs_labels`, some may be missing."""
        schema = resolve_task(schema, y)
        is_regression = schema.task == "regression"
        if schema.needs_labels or is_regression or y is None:
            return cls(Split.from_arrays(x, y, name, is_regression), schema=schema)
        rows = Split.from_arrays(x, None, name)
        return cls.from_partial_labels(rows, *extract_labels(y, len(rows), False), schema)

    @classmethod
    def from_partial_labels(
        cls, rows: Split, labels: Array | None, has_label: Array, schema: Schema
    ) -> "Dataset":
        """Give `labels` to the rows in the mask `has_label`. The others become `unlabelled`."""
        if has_label.all() or not has_label.any():
            return cls(replace(rows, y=labels if has_label.any() else None), schema=schema)
        return cls(replace(rows.take(has_label), y=labels), None, rows.take(~has_label), schema)

    @property
    def main(self) -> Split:
        """`train`. Raises `DataError` if there is none."""
        if self.train is None:
            raise DataError(
                "The data has a test split or unlabelled rows, but no training one: x_train or x "
                "in an .npz, or train-images-idx3-ubyte or train/ in a directory."
            )
        return self.train


def resolve_task(schema: Schema, y: object) -> Schema:
    """Return `schema` with the task of the targets `y`, unless it has one or `y` is None."""
    if y is None or not schema.infers_task:
        return schema
    return replace(schema, task="regression" if holds_measurements(y) else "classification")


def check_size(shape: tuple[int, ...], item_size: int, name: str) -> None:
    """Reject an array of over `MAX_BYTES` by the `shape` in its header, before it is allocated."""
    byte_count = math.prod(shape) * item_size
    if byte_count > MAX_BYTES:
        raise DataError(
            f"{name} claims {byte_count / 2**30:,.0f} GiB, and the limit is {MAX_BYTES >> 30} GiB. "
            "Larger data trains from .npy or Parquet files, which stay on disk."
        )


def check_text_size(byte_count: int, name: object) -> None:
    """Reject a table or texts of over `MAX_TEXT_BYTES`."""
    if byte_count > MAX_TEXT_BYTES:
        raise DataError(f"{name} holds over {MAX_TEXT_BYTES >> 30} GiB, which is the limit.")
