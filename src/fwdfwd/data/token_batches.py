"""Training batches of a language model: windows of a sequence of tokens, which may be on disk."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fwdfwd.core import rng
from fwdfwd.data.batches import Batch
from fwdfwd.data.mapped import Array

GOLDEN_FRACTION = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class TokenBatches:
    """Each pass over the tokens divides them into windows at a new offset, and reorders those.

    A batch's inputs and labels have shape (batch_size, context_length), and differ by one position.

    Attributes:
        tokens: Shape (tokens,), with more than `context_length` of them.
        context_length: The number of predictions in a window.
        batch_size: The number of windows in a batch.
        epoch_tokens: An epoch is one pass, or this many tokens if that is fewer.
        epochs: The run's length. Its first pass may be partial, so that its last is whole.
        seed: With the pass, it determines the offset and the order.
        device: The device of the batches.
    """

    tokens: Array
    context_length: int
    batch_size: int
    epoch_tokens: int
    epochs: int
    seed: int
    device: torch.device

    def __len__(self) -> int:
        return min(
            self.pass_steps, -(-self.epoch_tokens // (self.batch_size * self.context_length))
        )

    @property
    def pass_steps(self) -> int:
        """The number of batches in a pass. Its last is filled up with windows of its first."""
        return -(-self._window_count // self.batch_size)

    @property
    def row_count(self) -> int:
        """The number of windows in an epoch."""
        return len(self) * self.batch_size

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        """Yield the batches of the epoch with index `epoch`."""
        offsets = np.arange(self.context_length + 1)
        first_step = epoch * len(self) + -self.epochs * len(self) % self.pass_steps
        for step in range(first_step, first_step + len(self)):
            starts = self._locate_windows(*divmod(step, self.pass_steps))
            windows = torch.from_numpy(self.tokens[starts[:, None] + offsets].astype(np.int64))
            windows = windows.to(self.device, non_blocking=True)
            yield Batch(windows[:, :-1].contiguous(), windows[:, 1:].contiguous())

    @property
    def _window_count(self) -> int:
        return (len(self.tokens) - 1) // self.context_length

    def _locate_windows(self, pass_index: int, batch_index: int) -> Array:
        """Return the index of each window's first token, of shape (batch_size,).

        A stride that is coprime to the number of windows visits each once. Unlike a stored
        permutation it needs no memory, and any part of a pass covers the corpus evenly.
        """
        window_count = self._window_count
        stride = round(GOLDEN_FRACTION * window_count)
        while math.gcd(stride, window_count) > 1:
            stride += 1
        offset = rng.derive_seed(self.seed, "windows", pass_index)
        indices = range(batch_index * self.batch_size, (batch_index + 1) * self.batch_size)
        starts = (offset + index * stride % window_count * self.context_length for index in indices)
        return np.array([start % (len(self.tokens) - self.context_length) for start in starts])
