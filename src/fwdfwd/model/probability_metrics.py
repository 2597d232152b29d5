"""Metrics of a classifier's probabilities."""

import numpy as np
import torch
from torch import Tensor


def compute_probability_metrics(logits: Tensor, targets: Tensor) -> dict[str, float | None]:
    """Return "log_loss" in nats, and "auc", over the rows whose class the model knows.

    The AUC is the mean, over the classes that occur, of the area under the ROC curve of that class
    against all others. It is None if only one occurs.

    Args:
        logits: Calibrated scores, (rows, classes).
        targets: Class indices, (rows,). They are negative for an unknown class.
    """
    log_probabilities = logits[targets >= 0].double().log_softmax(1)
    targets = targets[targets >= 0]
    log_loss = float(-log_probabilities[torch.arange(len(targets)), targets].mean())
    classes = targets.unique().tolist()
    if len(classes) < 2:
        return {"log_loss": log_loss, "auc": None}
    columns = log_probabilities.T.contiguous().numpy()
    areas = [_compute_auc(columns[index], (targets == index).numpy()) for index in classes]
    return {"log_loss": log_loss, "auc": float(np.mean(areas))}


def _compute_auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Importing scikit-learn for this would take longer than a small run."""
    negatives = np.sort(scores[~is_positive])
    positives = scores[is_positive]
    counts = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(counts / (2 * len(positives) * len(negatives)))
