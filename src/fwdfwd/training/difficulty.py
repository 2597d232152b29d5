"""Nearest-neighbour estimates of a data set's difficulty, and the settings that they suggest.

The constants were fitted by cross-validation on about thirty small and medium tables.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SAMPLE_ROWS = 1000
NEIGHBOUR_COUNT = 15
SIGNIFICANT_DEVIATIONS = 3
BASE_RATE = 0.015
BASE_FAN_IN = 256
CLEAN_DECAY = 0.2
NOISY_DECAY = 2.5
DECAY_ROWS = 400
DECAY_CLASSES = 20


class Difficulty(NamedTuple):
    """The error rates of the nearest neighbour, and of a vote among `NEIGHBOUR_COUNT`."""

    nearest_error: float
    vote_error: float

    @property
    def noisiness(self) -> float:
        """From 0 to 1. The vote wins if labels are noisy, and loses if fine detail matters."""
        total = self.nearest_error + self.vote_error + 0.01
        return 1 / (1 + math.exp(-30 * ((self.nearest_error - self.vote_error) / total)))


def estimate_difficulty(features: Tensor, targets: Tensor) -> Difficulty:
    """Classify each row of `features` (rows, size) by the `targets` (rows,) of the others."""
    neighbour_count = min(NEIGHBOUR_COUNT, len(features) - 1)
    distances = _compute_distances(features, features)
    neighbours = targets[distances.topk(neighbour_count, largest=False).indices]
    if not neighbours.numel():
        return Difficulty(0, 0)
    # The most frequent label among the neighbours, and the nearest of those that tie.
    frequencies = (neighbours[:, :, None] == neighbours[:, None]).sum(2)
    votes = neighbours.gather(1, frequencies.argmax(1, keepdim=True))
    return Difficulty(*(float((p[:, 0] != targets).float().mean()) for p in (neighbours, votes)))


def suggest_values(
    row_count: int, fan_ins: Sequence[int], class_count: int, difficulty: Difficulty
) -> dict[str, Any]:
    """Return a value for each key that may be "auto".

    A layer with a large fan-in gets a lower rate. Few or noisy rows get more weight decay.
    """
    noisy_decay = max(CLEAN_DECAY, NOISY_DECAY * min(1, fan_ins[0] / 10))
    decay = CLEAN_DECAY * (noisy_decay / CLEAN_DECAY) ** difficulty.noisiness
    epochs = min(30, 800 * row_count**-0.4) * (0.5 if difficulty.nearest_error < 0.01 else 1)
    effective_rows = row_count / max(1, class_count / DECAY_CLASSES)
    return {
        "learning_rate": [_round(BASE_RATE * min(1, BASE_FAN_IN / size)) for size in fan_ins],
        "weight_decay": _round(decay * min(2, DECAY_ROWS / effective_rows) ** 0.9),
        "batch_size": 128 if row_count < 3000 else 256 if row_count < 50_000 else 512,
        "epochs": max(2, round(epochs)),
    }


def is_flip_invariant(features: Tensor, flipped: Tensor, targets: Tensor) -> bool:
    """Return whether flipped images match a neighbour of their class as often as the originals.

    It is false if any class is significantly worse, or if neighbours are no better than chance.
    """
    is_right = targets[_compute_distances(features, features).argmin(1)] == targets
    is_flipped_right = targets[_compute_distances(flipped, features).argmin(1)] == targets
    one_hot = F.one_hot(targets).float()
    groups = torch.cat([one_hot, torch.ones_like(one_hot[:, :1])], 1)  # Each class, and all rows.
    changes = torch.stack([is_right & ~is_flipped_right, is_flipped_right & ~is_right])
    losses, gains = changes.float() @ groups
    chance_count = len(features) * one_hot.mean(0).square().sum()
    beats_chance = is_right.sum() > chance_count + SIGNIFICANT_DEVIATIONS * chance_count.sqrt()
    is_level = losses - gains <= SIGNIFICANT_DEVIATIONS * (losses + gains).sqrt()
    return bool(beats_chance and is_level.all())


def _compute_distances(queries: Tensor, rows: Tensor) -> Tensor:
    """Return squared distances up to a constant for each query, with infinity on the diagonal."""
    return torch.addmm(rows.square().sum(1), queries, rows.T, alpha=-2).fill_diagonal_(torch.inf)


def _round(value: float) -> float:
    return float(f"{value:.2g}")
