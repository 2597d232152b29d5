"""Conversion and checks of the items of a PyTorch data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from fwdfwd.data.arrays import as_array
from fwdfwd.data.labels import is_missing
from fwdfwd.data.mapped import Array
from fwdfwd.errors import DataError


def convert_input(x: Any) -> Array:
    """Return a copy of one item's x. A string becomes an array of shape (), of dtype object."""
    if isinstance(x, str):
        return np.array(x, object)
    reject_mapping(x)
    if isinstance(x, Image.Image) and x.mode[0] not in "IF":  # Those have 16 or 32 bits.
        x = x.convert("L" if x.mode in ("1", "L", "LA") else "RGB")
    if isinstance(x, torch.Tensor):
        x = x.to_dense()
    row = np.array(as_array(x, "inputs of an item"), ndmin=1)
    if row.dtype.kind not in "biuf" or not row.size:
        raise DataError(
            "An item's x must be a non-empty tensor or array of real numbers, a PIL image or a "
            f"string, got {type(x).__name__} of dtype {row.dtype} and shape {row.shape}."
        )
    return row


def convert_label(y: Any) -> Any:
    """Return one item's y as a Python scalar, or None if it is missing."""
    if isinstance(y, Mapping):
        raise DataError(f"An item's y must be one class label, got a dict with keys {list(y)}.")
    if isinstance(y, torch.Tensor | np.ndarray | np.generic | list | tuple):
        values = as_array(y, "labels of an item")
        if values.size != 1:
            raise DataError(
                f"An item's y must be one class label, got shape {values.shape}. If it is one-hot, "
                "return y.argmax()."
            )
        y = values.item()
    return None if is_missing(y) else y


def check_row(row: Array, template: Array) -> None:
    if (row.dtype == object) != (template.dtype == object):
        raise DataError("Some items have a string as x and others have numbers. Use one of them.")
    if row.shape != template.shape[1:]:
        raise DataError(
            f"Every item's x must have the same shape, got {template.shape[1:]} and {row.shape}. "
            "Resize, crop or pad the items to a fixed size, in the Dataset or in collate_fn."
        )
    if not np.can_cast(row.dtype, template.dtype):
        raise DataError(
            f"Every item's x must have the same dtype, got {row.dtype} after values that are "
            f"stored as {template.dtype}."
        )


def reject_mapping(x: object) -> None:
    if isinstance(x, Mapping):
        raise DataError(
            f"Items must be (x, y) pairs or x alone, got a dict with keys {list(x)}. Return a "
            "tuple from __getitem__, or from a DataLoader's collate_fn."
        )


def is_batch(values: Any, row_count: int | None = None) -> bool:
    has_rows = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    return has_rows and len(values) > 0 and row_count in (None, len(values))
