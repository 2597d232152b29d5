"""Stopping on validation rows: training ends with the state of its best epoch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Split
from fwdfwd.model.model import Chunking, Model

MAX_ROWS = 5000
TOLERANCE_ROWS = 100
SCALES = 0.15, 0.3, 0.45, 0.65, 1.0, 1.5
MAX_COMPARISONS = 16  # Each costs time, and is another chance to fit the validation rows' noise.
SPACING_EXPONENT = 1.7  # Comparisons are denser at the start, where noisy data has its optimum.


class BestState:
    """A copy, on the CPU, of the latest state whose validation loss is about the lowest so far.

    On few rows, the lowest loss is often an early state's by chance. So a later state replaces
    the copy unless its loss is higher by a multiple of the standard error of the difference.

    Args:
        state: The method's `state_dict`, which gives the shapes.
        row_count: The number of validation rows.
        tolerance: That multiple at `TOLERANCE_ROWS` rows. It is smaller at more.

    Attributes:
        losses: Each row's loss under the state with the lowest total.
    """

    def __init__(self, state: Mapping[str, Any], row_count: int, tolerance: float) -> None:
        self.tolerance = tolerance * (TOLERANCE_ROWS / row_count) ** 0.5
        self.losses = torch.full([min(row_count, MAX_ROWS)], torch.inf, dtype=torch.float64)
        self.tensors = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in state.items()}

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint needs."""
        return {"best_losses": self.losses} | {f"best.{k}": t for k, t in self.tensors.items()}

    def update(self, state: Mapping[str, Any], losses: Tensor) -> None:
        """Copy `state` unless its `losses` (rows,) are significantly above the lowest."""
        if losses.sum() <= self.losses.sum():
            self.losses.copy_(losses)
        differences = losses - self.losses
        standard_error = differences.std(correction=0) / len(losses) ** 0.5
        if differences.mean() <= self.tolerance * standard_error:
            for name, tensor in self.tensors.items():
                tensor.copy_(state[name].cpu())

    def restore(self, state: Mapping[str, Any]) -> None:
        """Overwrite the tensors of `state` with the copy, if there is one."""
        for name, tensor in self.tensors.items() if self.losses.isfinite().all() else ():
            state[name].copy_(tensor)


class ValidationLoss:
    """Measures the task's squared error on `rows`, whose features it computes only once.

    Args:
        model: The model in training.
        rows: The validation split. A large one is subsampled.
        class_weights: The weight of each class, or None.
    """

    def __init__(self, model: Model, rows: Split, class_weights: Tensor | None) -> None:
        rows = rows.subsample(MAX_ROWS)
        self.model = model
        self.chunks = list(model.iterate_chunks(rows, Chunking(model.network.inference)))
        self.targets = model.task.encode_targets(rows.labels)
        self.weights = compute_row_weights(rows, self.targets, class_weights)

    @torch.no_grad()
    def measure(self) -> Tensor:
        """Return the weighted loss of each row, (rows,), at the best scale of the logits.

        Calibration follows training, so overconfidence alone is no reason to stop.
        """
        logits = torch.cat([self.model.compute_logits(chunk).cpu() for chunk in self.chunks])
        compute_errors = self.model.task.compute_squared_errors
        errors = torch.stack([compute_errors(s * logits, self.targets) for s in SCALES]).double()
        losses = errors if self.weights is None else errors * self.weights
        return losses[losses.sum(1).argmin()]


def compute_row_weights(
    rows: Split, targets: Tensor, class_weights: Tensor | None
) -> Tensor | None:
    """Multiply the sample weights of `rows` by those of their classes. None means all equal."""
    weights = None if rows.weights is None else torch.tensor(rows.weights)
    if class_weights is None:
        return weights
    return class_weights[targets[: len(rows)]] * (1 if weights is None else weights)


def list_compared_epochs(epoch_count: int) -> set[int]:
    """Return the indices of the epochs after which the loss is measured. They include the last."""
    fractions = (np.arange(1, MAX_COMPARISONS + 1) / MAX_COMPARISONS) ** SPACING_EXPONENT
    return set((np.ceil(epoch_count * fractions).astype(int) - 1).tolist())
