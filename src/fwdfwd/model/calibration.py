"""Temperature scaling: softmax(scale × scores), with the scale fitted on validation rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fwdfwd.nn.networks import Inference

PRIOR_ROWS = 5  # The weight of the uncalibrated probabilities, in validation rows.
SMOOTHING_ROWS = 50  # Platt's 2 would make a model underconfident on a small split.
CROSS_ENTROPY_ROWS = 100  # The row count at which both estimates of the scale have equal weight.
SEARCH_FACTOR = 1000  # The scale is searched within this factor of the training scale.
BISECTION_STEPS = 14

Array = NDArray[np.floating]


class Exit(NamedTuple):
    """A row exits after a layer if its top score exceeds the next by more than `margin`."""

    margin: float
    scale: float


@dataclass(frozen=True)
class Calibration:
    """A scale for each mode, and an exit for each layer but the last, if rows could set them."""

    scales: dict[Inference, float]
    exits: list[Exit] | None = None


def fit_scale(scores: Tensor, labels: Tensor, weights: Tensor, training_scale: float) -> float:
    """Return the scale that calibrates `scores` on held-out rows.

    It is a weighted mean of two estimates. Minimum cross-entropy has the lower variance, but label
    noise biases it toward underconfidence. Matching mean confidence to accuracy has no such bias,
    so its weight grows with the row count.

    Args:
        scores: Logits or goodness, (rows, classes).
        labels: Class indices, (rows,).
        weights: Positive row weights, (rows,).
        training_scale: The scale of the training loss, which is the prior when rows are few.
    """
    row_count, class_count = scores.shape
    centered = (scores - scores.amax(1, keepdim=True)).numpy()
    classes = np.arange(class_count)
    is_true = classes == labels.numpy()[:, None]
    is_predicted = classes == centered.argmax(1)[:, None]
    # As in Platt's method, smoothing keeps a split without errors from implying certainty.
    smoothing = 1 / (row_count + SMOOTHING_ROWS)
    targets = np.where(is_true, 1 - smoothing, smoothing / (class_count - 1))
    prior = _compute_softmax(training_scale * centered)
    targets = (row_count * targets + PRIOR_ROWS * prior) / (row_count + PRIOR_ROWS)

    def match_mean(statistic: Array) -> float:
        """Bisect for the scale at which `statistic` has the same mean as under `targets`."""
        weighted = statistic * weights.numpy()[:, None]
        expected = (weighted * targets).sum()
        low = training_scale / SEARCH_FACTOR
        high = training_scale * SEARCH_FACTOR
        for _ in range(BISECTION_STEPS):
            middle = (low * high) ** 0.5
            if (weighted * _compute_softmax(middle * centered)).sum() > expected:
                high = middle
            else:
                low = middle
        return (low * high) ** 0.5

    # The gradient of the cross-entropy is zero where the mean score matches.
    estimates = [match_mean(centered), match_mean(is_predicted)]
    return float(np.average(estimates, weights=[CROSS_ENTROPY_ROWS, row_count]))


def _compute_softmax(centered_logits: Array) -> Array:
    odds = np.exp(centered_logits)
    return odds / odds.sum(1, keepdims=True)
