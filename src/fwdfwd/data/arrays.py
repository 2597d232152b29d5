"""Validation of inputs in memory, and their conversion to the types that a `Split` holds."""

from typing import Any

import numpy as np
import torch

from fwdfwd.data import mapped
from fwdfwd.data.mapped import Array, concatenate_chunks, is_mapped, iterate_chunks
from fwdfwd.data.rows import Subset, is_sparse_matrix
from fwdfwd.errors import DataError

FLOAT32_MAX = float(np.finfo(np.float32).max)
SAMPLE_ROWS = 100


def validate_inputs(x: object) -> Any:
    """Return `x` as an array (rows,) of strings, a CSR array, or a numeric array (rows, ...)."""
    if is_text(x):
        return _validate_texts(x)
    return _validate_sparse(x) if is_sparse_matrix(x) else _validate_dense(x)


def get_storage_dtype(dtype: np.dtype[Any]) -> type:
    """Return the dtype in which a `Split` stores values of `dtype`."""
    if dtype == np.uint8:
        return np.uint8
    # Wide types stay wide until they are centred: float32 would round timestamps to minutes.
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def measure_scale(x: Any) -> tuple[float, bool] | None:
    """Return the median of the rows' largest magnitudes, and whether all values are integers.

    Both come from a sample. The result is None if `x` is not a numeric array, or the median is 0.
    """
    if not (isinstance(x, np.ndarray | Subset) and len(x.shape) > 1):
        return None
    sample = x[:: 1 + x.shape[0] // SAMPLE_ROWS]
    peak = float(np.median(abs(sample.reshape(len(sample), -1)).max(1)))
    return (peak, bool((sample == sample.round()).all())) if peak else None


def is_text(values: object) -> bool:
    """Return whether `values` is a list, a series or one column, with a string or only None."""
    if not isinstance(values, list | tuple):
        shape = getattr(values, "shape", None)
        if is_sparse_matrix(values):
            return False
        if isinstance(values, torch.Tensor) or not shape or tuple(shape[1:]) not in ((), (1,)):
            return False
        values = np.asarray(values)
        values = values.ravel().tolist() if values.dtype.kind in "OUT" else []
    if any(isinstance(value, str | bytes) for value in values):
        return True
    return bool(values) and all(value is None for value in values)


def as_array(values: object, name: str) -> Array:
    """Convert an array-like, or a tensor on any device, to NumPy. Errors call it `name`."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        return np.asarray(values)
    except ValueError as error:
        raise DataError(f"The {name} are not a rectangular array: {error}") from None


def _validate_texts(values: Any) -> Array:
    """A missing text becomes an empty string."""
    is_sequence = isinstance(values, list | tuple)
    texts = list(values) if is_sequence else np.asarray(values).ravel().tolist()
    for index, text in enumerate(texts):
        if text is None or (str(text) in ("nan", "<NA>") and not isinstance(text, str)):
            texts[index] = ""
        elif not isinstance(text, str):
            raise DataError(f"Texts must be strings, but row {index} is {type(text).__name__}.")
    return np.array(texts, object)


def _validate_dense(values: object) -> Array:
    x = as_array(values, "inputs")
    if x.ndim == 0:
        raise DataError(f"Inputs must be a dense array or a tensor, not {type(values).__name__}.")
    if x.ndim < 2 or x.size == 0:
        raise DataError(
            f"Inputs must be shaped (rows, features) or (rows, height, width), and not be empty, "
            f"but have shape {x.shape}. For a single row, pass x[None]."
        )
    if x.dtype.kind not in "biufO":
        raise DataError(f"Inputs must be real numbers, not {x.dtype.name}.")
    dtype = get_storage_dtype(x.dtype)
    if is_mapped(x) and x.nbytes > mapped.LARGE_BYTES:
        if not (x.dtype == dtype and x.flags.c_contiguous):
            x = concatenate_chunks(iterate_chunks(x), x.shape, dtype, on_disk=True)
    else:
        try:
            x = np.require(x, dtype, ["C", "W", "A"])
        except (TypeError, ValueError) as error:
            raise DataError(f"Inputs must be real numbers: {error}") from None
    if x.dtype != np.uint8:
        _check_finite(x)
    return x


def _check_finite(x: Array) -> None:
    bounds = ((float(chunk.min()), float(chunk.max())) for chunk in iterate_chunks(x))
    if all(-FLOAT32_MAX <= low <= high <= FLOAT32_MAX for low, high in bounds):  # False for NaN.
        return
    flat_chunks = (chunk.reshape(len(chunk), -1) for chunk in iterate_chunks(x))
    is_valid = np.concatenate([(abs(chunk) <= FLOAT32_MAX).all(1) for chunk in flat_chunks])
    invalid_rows = np.flatnonzero(~is_valid)
    raise DataError(
        f"Inputs hold NaN, infinity or values beyond float32 in {len(invalid_rows):,} of "
        f"{len(x):,} rows, first at index {invalid_rows[0]}. Fill or drop them, or pass a data "
        "frame, which may have missing values."
    )


def _validate_sparse(values: Any) -> Any:
    from scipy.sparse import csr_array

    if values.ndim != 2 or 0 in values.shape or values.dtype.kind not in "biuf":
        raise DataError("A sparse matrix must have rows and columns of real numbers.")
    dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    x = csr_array(values, dtype=dtype, copy=True)
    x.sum_duplicates()
    x.eliminate_zeros()
    if not (abs(x.data) <= FLOAT32_MAX).all():
        raise DataError("Inputs hold NaN, infinity or values beyond float32.")
    return x
