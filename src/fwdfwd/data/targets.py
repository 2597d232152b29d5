"""Numeric targets, which have shape (rows, targets) where class labels have shape (rows,)."""

import numpy as np

from fwdfwd.data.arrays import FLOAT32_MAX, as_array
from fwdfwd.data.mapped import Array
from fwdfwd.errors import DataError

FEW_VALUES = 20
STRATUM_COUNT = 4


def validate_targets(values: object, row_count: int) -> Array:
    """Return finite float64 targets of shape (row_count, targets)."""
    try:
        y = as_array(values, "targets").astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"The targets of a regression must be numbers: {error}") from None
    if y.ndim not in (1, 2) or len(y) != row_count or not y.size:
        raise DataError(
            f"Targets must have shape ({row_count},) or ({row_count}, targets), got {y.shape}."
        )
    if not (abs(y) <= FLOAT32_MAX).all():
        raise DataError("Some targets are missing (None or NaN) or infinite. Drop those rows.")
    return y.reshape(row_count, -1)


def is_continuous(values: Array) -> bool:
    """Whether finite numbers cannot be class labels: they have fractions, or seldom repeat."""
    distinct, counts = np.unique(values, return_counts=True)
    return bool((distinct % 1).any() or (len(distinct) > FEW_VALUES and np.median(counts) <= 2))


def holds_measurements(y: object) -> bool:
    """Whether `y`, which was passed with an array of inputs, is the target of a regression."""
    values = as_array(y, "labels")
    if values.dtype.kind not in "fiu":
        return False
    values = values[np.isfinite(values)]
    is_numbering = values.dtype.kind != "f" and is_class_numbering(values)
    return is_continuous(values) and not is_numbering


def is_class_numbering(values: Array) -> bool:
    """Whether the distinct `values` are consecutive integers that start at −1, 0 or 1."""
    distinct = np.unique(values)
    return len(distinct) > 0 and distinct[0] in (-1, 0, 1) and bool((np.diff(distinct) == 1).all())


def get_strata(y: Array) -> Array:
    """Return class labels unchanged, or for targets, the quartile that each row's first is in."""
    if y.ndim == 1:
        return y
    edges = np.quantile(y[:, 0], np.arange(1, STRATUM_COUNT) / STRATUM_COUNT, method="lower")
    return np.searchsorted(np.unique(edges), y[:, 0])
