"""The interface of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fwdfwd.data.batches import NO_LABEL
from fwdfwd.data.dataset import Array

ClassWeight = Literal["none", "balanced"] | Mapping[str, float]


class Task:
    """Connects a network's scores to the user's targets.

    A network gives one score for each of `output_size` discrete outputs, and a target is the index
    of an output, or a probability for each. So a method need not know which task it trains on.

    Attributes:
        name: As summaries give it.
        classes: The name of each output, if the outputs are classes.
        bins: The `Bins` of each target, if the outputs are bins.
        group_count: The number of equal groups of outputs that each have their own distribution.
    """

    name: str
    classes: Array
    bins: Sequence[Any] = ()
    group_count = 1

    @property
    def output_size(self) -> int:
        return len(self.classes)

    def require_targets(self) -> None:
        """Raise a `DataError` if a model of this task has nothing to predict."""

    def encode_targets(self, labels: Array) -> Tensor:
        """Convert `labels` (rows,) to output indices, with `NO_LABEL` for an unknown label."""
        raise NotImplementedError

    def count_targets(self, targets: Tensor) -> Array:
        """Return the number of encoded `targets` for each output."""
        return np.bincount(targets[targets != NO_LABEL], minlength=self.output_size)

    def to_probabilities(self, targets: Tensor) -> Tensor:
        """Convert encoded `targets` to a new float32 tensor of shape (rows, output_size)."""
        one_hot = targets.new_zeros(len(targets), self.output_size, dtype=torch.float32)
        return one_hot.scatter_(1, targets[:, None], 1)

    def get_error_weights(self) -> Tensor | None:
        """Return a number for each output, (group_count, outputs), if the outputs are ordered."""
        return None

    def compute_squared_errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each row's Brier score, which ranks models with less noise than their errors."""
        is_true = torch.arange(self.output_size) == targets[:, None]
        return (logits.softmax(1) - is_true.float()).square().sum(1)

    def compute_loss(
        self, scores: Tensor, targets: Tensor, smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        """Compute the cross-entropy.

        Args:
            scores: Logits of shape (rows, output_size), or (rows, positions, output_size).
            targets: An index for each vector of logits, where `NO_LABEL` is ignored, or
                probabilities of shape (rows, output_size).
            smoothing: The probability that is spread evenly over all outputs.
            reduction: "mean", "sum", or "none" for a loss for each row.
        """
        if scores.ndim > 2:
            scores = scores.flatten(0, -2)
            targets = targets.flatten()
        ignore_index = -100 if targets.is_floating_point() else NO_LABEL
        return F.cross_entropy(
            scores,
            targets,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=smoothing,
        )

    def compute_sampling_weights(self, class_weight: ClassWeight, counts: Array) -> Tensor | None:
        """Return the relative sampling rate of each output's rows, or None for equal rates.

        Args:
            class_weight: The setting of that name.
            counts: The number of training rows for each output.
        """
        return None

    def compute_error(self, predicted: Array, targets: Tensor) -> float:
        """Return the headline metric of `predicted` output indices. Lower is better."""
        raise NotImplementedError

    def compute_metrics(self, predicted: Array, labels: Array) -> dict[str, Any]:
        """Return the other metrics of `predicted` output indices against the raw `labels`."""
        raise NotImplementedError

    def decode_predictions(self, predicted: Array) -> Array:
        """Convert output indices to values of the type of the training labels."""
        return self.classes[predicted]
