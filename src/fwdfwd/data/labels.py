"""Validation of labels, and detection of the rows that have none."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np

from fwdfwd.data.arrays import as_array
from fwdfwd.data.mapped import Array
from fwdfwd.errors import DataError

INTEGER = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(\.0+)?")
UNLABELLED_VALUES = {-1, "-1"}
MAX_LABEL_LENGTH = 200  # NumPy pads every label to the longest.


def parse_labels(cells: Sequence[str]) -> Array:
    """Convert labels from an untyped file to integers or booleans, if all of them are."""
    distinct = set(cells)
    if all(map(INTEGER.fullmatch, distinct)):
        return np.array([int(cell.partition(".")[0]) for cell in cells])
    if {cell.lower() for cell in distinct} <= {"true", "false"}:
        return np.array([cell.lower() == "true" for cell in cells])
    if len(longest := max(distinct, key=len)) > MAX_LABEL_LENGTH:
        raise DataError(f"Labels must name classes, but one is a text: {longest[:60]!r}…")
    return np.array(cells)


def normalize_spelling(label: object) -> str:
    """Remove typing variations: case, a final period, and ".0". One letter keeps its case."""
    text = unicodedata.normalize("NFKC", str(label)).strip()
    if match := INTEGER.fullmatch(text):
        return match[1]
    return text.casefold().removesuffix(".") if len(text) > 1 else text


def is_missing(label: object) -> bool:
    return label is None or str(label) in ("", "<NA>") or label != label


def find_labelled_rows(labels: Array, classes: Array | None = None) -> Array:
    """Return a mask of the labels that are not None, NaN, blank or, as in scikit-learn, −1.

    −1 is a class if it is in `classes` or, if those are not given, one of only two values.
    """
    mask = ~np.fromiter(map(is_missing, labels), bool, len(labels))
    values = set(labels[mask].tolist())
    if len(values) == 2 if classes is None else UNLABELLED_VALUES & set(classes.tolist()):
        return mask
    if classes is None and values == {-1, 0, 1}:
        message = "Rows labelled -1 count as unlabelled. If -1 is a class, give it another name."
        warnings.warn(message, stacklevel=2)
    mask[mask] = [label not in UNLABELLED_VALUES for label in labels[mask].tolist()]
    return mask


def extract_labels(y: object, row_count: int, needs_labels: bool) -> tuple[Array, Array]:
    """Return the validated labels that are present, and a mask of the rows that have one."""
    cells = np.empty(0) if needs_labels else np.asarray(y, object)
    if cells.shape not in ((row_count,), (row_count, 1)):
        return validate_labels(y, row_count), np.ones(row_count, bool)
    mask = find_labelled_rows(cells.ravel())
    return validate_labels(cells.ravel()[mask], int(mask.sum())), mask


def validate_labels(values: object, row_count: int) -> Array:
    """Return the labels as an array of shape (row_count,), in their own type."""
    # NumPy would turn a NaN in a list of strings into a class called "nan".
    y = as_array(np.array(values, object) if isinstance(values, list) else values, "labels")
    if y.ndim == 2 and y.shape[1] == 1:  # As Keras stores CIFAR's.
        y = y[:, 0]
    if y.ndim != 1:
        raise DataError(
            f"Labels must be one per row, but have shape {y.shape}. If one-hot, pass y.argmax(1)."
        )
    if len(y) != row_count:
        raise DataError(f"There are {row_count:,} rows of inputs but {len(y):,} labels.")
    if y.dtype.kind == "O":
        if any(isinstance(label, list | tuple | np.ndarray) for label in y):
            raise DataError("Labels must be one per row, but some are lists.")
        if any(map(is_missing, y)):
            raise DataError("Some labels are missing (None, NaN or blank). Drop those rows.")
        y = np.array(y.tolist())
    if y.dtype.kind == "S":
        y = np.char.decode(y, errors="backslashreplace")
    if y.dtype.kind == "f" and not (np.isfinite(y).all() and (y == y.round()).all()):
        raise DataError(
            "Labels must name classes, but some are NaN or not whole numbers. To predict a "
            "number, use the task regression."
        )
    if y.dtype.kind not in "bfiuU":
        raise DataError(f"Labels must be integers, strings or booleans, not {y.dtype.name}.")
    return y
