"""Permutation importance: how much a model relies on each column of a table."""

from dataclasses import replace
from typing import Any

import numpy as np

from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.rows import Frame, is_sparse_matrix
from fwdfwd.errors import DataError
from fwdfwd.model.model import Model
from fwdfwd.model.regression import RegressionModel

MAX_COLUMNS = 500
MAX_SCORED_ROWS = 200_000  # Over all columns together.
SHUFFLED_ROWS = 2000  # For each column. Fewer rows are repeated, in other orders.
MIN_PROBABILITY = 1e-12


def supports_importances(rows: Split) -> bool:
    """Whether `rows` are a table of up to `MAX_COLUMNS` columns."""
    return rows.kind == "tables" and len(rows.x.shape) == 2 and rows.x.shape[1] <= MAX_COLUMNS


def compute_importances(model: Model, rows: Split) -> dict[str, float]:
    """Return the rise in log-loss, or in RMSE, when each column is shuffled, largest first.

    With several targets, each RMSE is in units of its target's standard deviation.

    Args:
        model: A trained model of a table.
        rows: Labelled rows that it was not trained on. An array's columns are numbered from 1.
    """
    if not supports_importances(rows):
        raise DataError(f"Importances are for tables of up to {MAX_COLUMNS} columns.")
    row_count = min(SHUFFLED_ROWS, MAX_SCORED_ROWS // rows.x.shape[1])
    sample = rows.take(np.arange(row_count) * len(rows) // row_count)
    x: Any = sample.x.toarray() if is_sparse_matrix(sample.x) else sample.x[:]
    if isinstance(x, Frame):
        names = [column.name for column in x.numeric_columns + x.word_columns]
        columns = [*x.numbers.T, *x.words.T]
    else:
        names = [str(number) for number in range(1, x.shape[1] + 1)]
        columns = list(x.T)
    sample = replace(sample, x=x)
    order = np.random.RandomState(0).permutation(row_count)
    baseline = _measure_loss(model, sample)
    importances = {}
    for name, column in zip(names, columns, strict=True):  # Each is a view of the sample's copy.
        original = column.copy()
        column[:] = original[order]
        importances[name] = _measure_loss(model, sample) - baseline
        column[:] = original
    return dict(sorted(importances.items(), key=lambda item: -item[1]))


def _measure_loss(model: Model, rows: Split) -> float:
    if isinstance(model, RegressionModel):
        targets = rows.labels
        errors = np.sqrt(np.square(model.predict(rows).reshape(targets.shape) - targets).mean(0))
        if len(errors) > 1:  # Otherwise the target with the largest unit would decide.
            errors /= np.where(np.ptp(targets, axis=0), targets.std(0), np.inf)
        return float(errors.mean())
    indices: Array = model.task.encode_targets(rows.labels).numpy()
    probabilities = model.compute_probabilities(rows)[indices >= 0, indices[indices >= 0]]
    return float(-np.log(probabilities.clip(MIN_PROBABILITY)).mean())
