"""Sample weights, and an order of rows that makes weights equal to repetitions."""

from dataclasses import replace

import numpy as np

from fwdfwd.data.dataset import Split
from fwdfwd.data.duplicates import (
    hash_rows,
)
from fwdfwd.data.rows import Frame, is_on_disk, is_sparse_matrix
from fwdfwd.errors import DataError

MAX_MEAN_REPETITIONS = 4


def apply_weights(rows: Split) -> Split:
    """Drop the rows of weight 0. Small whole weights become repetitions, which equal them."""
    weights = rows.weights
    if weights is None:
        return rows
    if not weights.any():
        raise DataError("Every sample weight is zero, so there is no row to learn from.")
    if (weights % 1).any() or weights.sum() > MAX_MEAN_REPETITIONS * len(rows):
        return rows.take(weights > 0, copy=False)
    if rows.groups is None and rows.times is None:  # The copies of a row must stay in one split.
        keys = np.arange(len(rows)) if rows.repeats_by_chance else rows.hashes
        rows = replace(rows, groups=keys)
    indices = np.repeat(np.arange(len(rows)), weights.astype(np.int64))
    return replace(rows.take(indices, copy=False), weights=None)


def sort_rows(rows: Split) -> Split:
    """Sort a table in memory by its contents, so that the order of its rows changes no model."""
    x = rows.x
    if rows.kind != "tables" or len(x.shape) > 2 or rows.y is None or rows.reader or is_on_disk(x):
        return rows
    if isinstance(x, Frame) or is_sparse_matrix(x):
        hashes = rows.hashes
    else:  # An array must sort as a data frame of the same numbers does.
        hashes = hash_rows(Frame(x, np.empty((len(rows), 0), object), ()))
    return rows.take(np.lexsort((*np.atleast_2d(rows.y.T), hashes)), copy=False)


def resample_rows(rows: Split) -> Split:
    """Return as many rows without weights, each drawn in proportion to its weight."""
    if rows.weights is None or not rows.weights.any():
        return rows
    totals = rows.weights.cumsum()
    points = (np.arange(len(rows)) + 0.5) * (totals[-1] / len(rows))
    return replace(rows.take(np.searchsorted(totals, points)), weights=None)
