"""Regression: a distribution over ordered bins for each numeric target."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Array
from fwdfwd.errors import DataError
from fwdfwd.tasks.base import Task

# Evenly spaced bins give the lowest squared error, and quantiles resolve a skewed target's body.
QUANTILE_WEIGHT = 0.25
OUTLIER_FRACTION = 0.05  # At each end, of both the rows and the distinct values.
OUTLIER_GAP = 3  # In units of the range of the values on the near side of the gap.
MAX_OUTLIER_BINS = 2  # At each end.


@dataclass(frozen=True)
class Bins:
    """The discretisation of one target.

    Attributes:
        name: The target's column, or "y" and a number.
        values: The value of each bin, in ascending order.
        body: The start and the stop of the bins that are not for outliers.
    """

    name: str
    values: tuple[float, ...]
    body: tuple[int, int]

    @classmethod
    def fit(cls, name: str, targets: Array, bin_count: int) -> Self:
        """Return `bin_count` bins that span the training `targets` (rows,)."""
        distinct, counts = np.unique(targets, return_counts=True)
        start = len(distinct) - _find_upper_outliers(-distinct[::-1], counts[::-1])
        stop = _find_upper_outliers(distinct, counts)
        low, high = (
            np.unique(np.linspace(part[0], part[-1], MAX_OUTLIER_BINS)) if len(part) else part
            for part in (distinct[:start], distinct[stop:])
        )
        body = distinct[start:stop]
        if len(low) or len(high):
            count = len(targets) - counts[start:stop].sum()
            warnings.warn(
                f"{count:,} training values of {name!r} are far outside the range of the others, "
                f"{body[0]:.6g} to {body[-1]:.6g}. They count as outliers, which affect only the "
                "predictions of rows that probably are outliers too.",
                stacklevel=2,
            )
        if len(body) == 1:
            body = body + np.array([0, 1e-9 * max(1, abs(body[0]))])
        levels = QUANTILE_WEIGHT * np.linspace(0, 1, len(body))
        levels += (1 - QUANTILE_WEIGHT) * (body - body[0]) / np.ptp(body)
        values = np.interp(np.linspace(0, 1, bin_count - len(low) - len(high)), levels, body)
        return cls(
            name, tuple(np.r_[low, values, high].tolist()), (len(low), bin_count - len(high))
        )


class Regression(Task):
    """Its outputs are the bins of each target in turn, and a prediction is their expectation.

    A target becomes probabilities of its two nearest bins, whose expectation is the target itself.
    They are divided by the number of targets, so that one softmax over all outputs can learn them.

    Attributes:
        values: The value of each bin, of shape (targets, bins).
        is_body: A mask of the bins that are not for outliers, of the same shape.
    """

    name = "regression"
    classes = np.array([])

    def __init__(self, bins: Sequence[Bins]) -> None:
        self.bins = list(bins)
        self.group_count = len(bins)
        self.values = torch.tensor([target.values for target in bins], dtype=torch.float64)
        starts, stops = torch.tensor([target.body for target in bins]).T[:, :, None]
        indices = torch.arange(self.values.shape[1])
        self.is_body = (starts <= indices) & (indices < stops)

    @classmethod
    def fit(cls, targets: Array, names: Sequence[str], bin_count: int) -> Self:
        """Return the task of the training `targets` (rows, targets). `names` may be empty."""
        count = targets.shape[1]
        names = names or [f"y{index + 1}" if count > 1 else "y" for index in range(count)]
        pairs = zip(names, targets.T, strict=True)
        return cls([Bins.fit(name, column, bin_count) for name, column in pairs])

    @property
    def output_size(self) -> int:
        return self.values.numel()

    @property
    def target_names(self) -> list[str]:
        return [target.name for target in self.bins]

    def check_targets(self, targets: Array) -> None:
        """Raise a `DataError` unless `targets` has a column for each of this task's."""
        if targets.shape[1:] != (self.group_count,):
            raise DataError(
                f"Expected targets of shape (rows, {self.group_count}), got {targets.shape}."
            )

    def encode_targets(self, labels: Array) -> Tensor:
        """Convert targets (rows, targets) to probabilities (rows, output_size)."""
        self.check_targets(labels)
        indices = torch.arange(self.values.shape[1], dtype=torch.float32)
        pairs = zip(labels.T, self.values.numpy(), strict=True)
        positions = np.stack([np.interp(column, values, indices) for column, values in pairs], 1)
        distances = (torch.from_numpy(positions).float()[:, :, None] - indices).abs_()
        return distances.neg_().add_(1).clamp_min_(0).flatten(1).div_(self.group_count)

    def count_targets(self, targets: Tensor) -> Array:
        return np.zeros(0, int)  # They serve only class weights and a readout's refit.

    def to_probabilities(self, targets: Tensor) -> Tensor:
        return targets.clone()

    def get_error_weights(self) -> Tensor:
        """The bins' values, standardised over each target's body. Those of outliers are 0."""
        body = self.values.where(self.is_body, torch.nan)
        centred = body - body.nanmean(1, keepdim=True)
        return (centred / centred.square().nanmean(1, keepdim=True).sqrt()).nan_to_num().float()

    def compute_squared_errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        probabilities = logits.unflatten(1, self.values.shape).softmax(2)
        differences = probabilities - self.group_count * targets.unflatten(1, self.values.shape)
        return (differences * self.get_error_weights()).sum(2).square().mean(1)

    def compute_moments(self, logits: Tensor) -> Tensor:
        """Map `logits` (rows, output_size) to the mean and the deviation, (rows, 2, targets).

        The distribution is conditional on the likelier of the body and the outliers, since even
        a small probability of a distant outlier would dominate the mean.
        """
        values = self.values.to(logits.device)
        is_body = self.is_body.to(logits.device)
        probabilities = logits.double().unflatten(1, values.shape).softmax(2)
        is_inlier = (probabilities * is_body).sum(2, keepdim=True) >= 0.5
        probabilities = probabilities * (is_body == is_inlier)
        probabilities = probabilities / probabilities.sum(2, keepdim=True)
        means = (probabilities * values).sum(2)
        # The second term is the variance within a bin, which is all that a certain row has.
        widths = values.diff(dim=1)
        widths = torch.minimum(
            torch.cat([widths[:, :1], widths], 1), torch.cat([widths, widths[:, -1:]], 1)
        )
        squares = (values - means[:, :, None]).square() + widths.square() / 12
        return torch.stack([means, (probabilities * squares).sum(2).sqrt()], 1)


def _find_upper_outliers(distinct: Array, counts: Array) -> int:
    """Return the index of the first of the sorted values above a wide gap, or their number."""
    margin = int(OUTLIER_FRACTION * len(distinct))
    indices = np.arange(len(distinct) - margin, len(distinct))
    row_counts = counts[::-1].cumsum()[::-1]  # Of each value and all larger ones.
    indices = indices[row_counts[indices] <= OUTLIER_FRACTION * counts.sum()]
    gaps = distinct[indices] - distinct[indices - 1]
    is_wide = gaps > OUTLIER_GAP * (distinct[indices - 1] - distinct[margin])
    return int(indices[is_wide][0]) if is_wide.any() else len(distinct)
