"""An estimator's labels: checked as scikit-learn does, and encoded as class indices."""

from typing import Any

import numpy as np
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite

from fwdfwd.data.batches import NO_LABEL
from fwdfwd.data.dataset import Array
from fwdfwd.data.labels import find_labelled_rows, is_missing
from fwdfwd.errors import DataError

# scikit-learn's estimator checks match this wording.
MISSING_Y_MESSAGE = "FFClassifier requires y to be passed, but the target y is None."


def read_labels(
    y: Any, x: Any, needs_labels: bool, classes: Array | None = None
) -> tuple[Array, Array]:
    """Validate `y`, in which labels may be missing unless `needs_labels` is set.

    Returns:
        The labels that are present, and a mask of shape (rows,) of the rows that have one.
    """
    if needs_labels:
        labels = _validate_labels(y)
        return labels, np.ones(len(labels), bool)
    if y is None:
        row_count = x.shape[0] if hasattr(x, "shape") else len(x)
        return np.empty(0, int), np.zeros(row_count, bool)
    values = column_or_1d(np.asarray(y, object), warn=True)
    is_labelled = find_labelled_rows(values, classes)
    if not is_labelled.any():
        return np.empty(0, int), is_labelled
    return _validate_labels(values[is_labelled].tolist()), is_labelled


def encode_labels(labels: Array, is_labelled: Array, classes: Array) -> Array:
    """Return each row's index in `classes`, or `NO_LABEL`, given the result of `read_labels`."""
    indices = np.full(len(is_labelled), NO_LABEL)
    if is_labelled.any():
        indices[is_labelled] = np.searchsorted(classes, labels)
    return indices


def to_json_classes(classes: Array) -> list[Any]:
    """Convert `classes` to the types that a manifest stores: numbers, booleans or strings."""
    values = classes.tolist()
    if all(isinstance(value, float) for value in values):
        return values
    if classes.dtype.kind in "biuO" and all(type(value) in (bool, int) for value in values):
        return values
    return [str(value) or "''" for value in values]


def _validate_labels(y: Any) -> Array:
    if y is None:
        raise DataError(MISSING_Y_MESSAGE)
    # As objects, so that a NaN among strings does not become a class called "nan".
    has_text = isinstance(y, list) and any(isinstance(label, str) for label in y)
    labels = column_or_1d(np.array(y, object) if has_text else y, warn=True)
    if labels.dtype != object:
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels if labels.dtype.kind == "f" else [0])
        return labels
    if any(is_missing(label) for label in labels if not isinstance(label, str)):  # "" is a class.
        raise DataError("Some labels are missing (None or NaN). Drop those rows.")
    try:
        classes = np.unique(labels)
    except TypeError:
        raise DataError("Labels must be of one type that can be sorted.") from None
    if any(isinstance(label, float) and label % 1 for label in classes):
        raise DataError("Unknown label type: continuous. Use FFRegressor.")
    return np.array(y) if has_text else labels
