"""Term weights and normalisation for sparse rows."""

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Array
from fwdfwd.kernels.sparse_rows import SparseRows

MIN_WEIGHT = 0.01  # A term that is equally common in every class can still matter in combination.


def normalise_rows(rows: SparseRows, values: Tensor) -> SparseRows:
    """Return `rows` with `values`, which are scaled in place to give each row an L2 norm of 1."""
    norms = torch.segment_reduce(values.square(), "sum", offsets=rows.offsets).sqrt()
    return rows.with_values(values.div_(rows.repeat_by_row(norms.clamp_min(1e-30))))


def compute_bayes_weights(rows: SparseRows, labels: Array, document_frequencies: Array) -> Array:
    """Compute each term's largest one-versus-rest log ratio of frequencies, with add-one smoothing.

    With two classes, this is the magnitude of Wang and Manning's log-count ratio.

    Args:
        rows: The terms that each document contains, of shape (rows, terms).
        labels: The documents' labels, of shape (rows,).
        document_frequencies: The number of rows that contain each term, of shape (terms,).

    Returns:
        Weights of at least `MIN_WEIGHT`, of shape (terms,).
    """
    term_count = len(document_frequencies)
    row_classes = torch.from_numpy(np.unique(labels, return_inverse=True)[1].astype(np.int32))
    # Only the (class, term) pairs that occur, so the cost does not grow with the class count.
    pairs = rows.repeat_by_row(row_classes.long() * term_count).add_(rows.columns).numpy()
    pairs, pair_counts = np.unique(pairs, return_counts=True)
    class_indices, term_indices = np.divmod(pairs, term_count)
    class_totals = np.bincount(class_indices, pair_counts)
    total_ratios = (class_totals.sum() - class_totals + term_count) / (class_totals + term_count)
    count_ratios = (pair_counts + 1) / (document_frequencies[term_indices] - pair_counts + 1)
    weights = np.full(term_count, MIN_WEIGHT)
    np.maximum.at(weights, term_indices, np.log(count_ratios * total_ratios[class_indices]))
    return weights
