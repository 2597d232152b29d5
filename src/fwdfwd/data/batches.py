"""Training batches. The rows stay on the device or on disk, and are prepared on demand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.data.preprocessing.augmentation import Augmentation
from fwdfwd.data.preprocessing.features import Features, Unscaled
from fwdfwd.data.selections import RereadRows, Selection
from fwdfwd.kernels.sparse_rows import Rows

# Several small batches are prepared as one chunk, since each PyTorch call has a fixed cost.
CHUNK_VALUES = 1 << 20
CHUNK_ROWS = 4096
NOISE_POOL_SIZE = 1 << 18
NO_LABEL = -1


class Batch(NamedTuple):
    """`inputs` of shape (batch_size, features), dense or sparse, and `labels` (batch_size,).

    For a language model, both are tokens of shape (batch_size, positions). For a regression,
    `labels` are probabilities of shape (batch_size, outputs).
    """

    inputs: Rows
    labels: Tensor


@dataclass(frozen=True)
class Batches:
    """Shuffles, augments and preprocesses the training rows for each epoch.

    Attributes:
        raw: The rows before `features`.
        labels: The encoded target of each row. Those with `NO_LABEL` come last.
        features: The fitted preprocessing.
        size: The batch size.
        seed: With the epoch, it determines the order, the noise and any augmentation.
        dtype: The dtype of dense inputs.
        noise: The standard deviation of Gaussian noise that is added to the features.
        augment: A random transform of raw images.
        weights: The relative sampling rate of each labelled row. An epoch keeps its length.
        is_supervised: If false, `weights` apply only after `select_labelled`.
    """

    raw: Selection
    labels: Tensor
    features: Features | Unscaled
    size: int
    seed: int = 0
    dtype: torch.dtype = torch.float32
    noise: float = 0.0
    augment: Augmentation | None = None
    weights: Tensor | None = None
    is_supervised: bool = True

    def __len__(self) -> int:
        return -(-len(self.raw) // self.size)

    @property
    def row_count(self) -> int:
        """The number of rows in an epoch."""
        return len(self.labels)

    @property
    def device(self) -> torch.device:
        return self.labels.device

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        """Yield the batches of the epoch with index `epoch`. Only the last may be partial."""
        generator = rng.make_generator(self.seed, "batches", epoch, self.device)
        weights = self.weights if self.is_supervised else None
        resampled = None if weights is None else self._resample_indices(weights, epoch)
        rows = self._cached_features or self.raw
        index_chunks = rows.shuffle_indices(self._chunk_rows, generator, resampled)
        noise_rows = self._draw_noise_rows(generator)
        is_reread = isinstance(rows, RereadRows)
        for chunk_index, indices in enumerate(index_chunks):
            with rng.fork_global_rng(self.seed, f"dataset items {epoch}", chunk_index, is_reread):
                inputs: Any = rows[indices]
            if not isinstance(self.features, Unscaled):
                inputs = self._prepare_dense_inputs(inputs, noise_rows, generator)
            yield from map(Batch, inputs.split(self.size), self.labels[indices].split(self.size))

    def select_labelled(self) -> Self:
        """Return batches of only the rows that have a label."""
        row_count = int((self.labels != NO_LABEL).sum())
        raw = self.raw.select_first(row_count)
        return replace(self, raw=raw, labels=self.labels[:row_count], is_supervised=True)

    def _resample_indices(self, weights: Tensor, epoch: int) -> Tensor:
        """Systematic resampling: a row's count is within 1 of the expectation for its weight."""
        generator = rng.make_generator(self.seed, "class weights", epoch)
        order = torch.randperm(len(self.raw), generator=generator)
        cumulative_weights = weights.double()[order].cumsum(0)
        total_weight = cumulative_weights[-1]
        if not total_weight:  # A stream's chunk may contain only classes of weight 0.
            return order
        points = (torch.arange(len(order), dtype=torch.float64) + 0.5) * (total_weight / len(order))
        return order[torch.searchsorted(cumulative_weights, points)]

    def _draw_noise_rows(self, generator: torch.Generator) -> Tensor | None:
        """Return overlapping windows of one pool of noise, since a draw per value is slow."""
        if not self.noise:
            return None
        width = self.features.output_size
        pool_size = min(len(self.raw) * width, NOISE_POOL_SIZE) + width
        pool = torch.empty(pool_size, device=generator.device)
        return pool.normal_(std=self.noise, generator=generator).unfold(0, width, 1)

    def _prepare_dense_inputs(
        self, inputs: Tensor, noise_rows: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        if not self._cached_features:
            inputs = self.features(self.augment(inputs, generator) if self.augment else inputs)
        if noise_rows is not None:
            indices = torch.randint(
                len(noise_rows), [len(inputs)], generator=generator, device=inputs.device
            )
            inputs += noise_rows.index_select(0, indices)
        return inputs.to(self.dtype)

    @cached_property
    def _chunk_rows(self) -> int:
        row_size = max(self.raw.row_size, self.features.size)
        return self.size * max(1, min(CHUNK_ROWS, CHUNK_VALUES // row_size) // self.size)

    @cached_property
    def _cached_features(self) -> Selection | None:
        """The features of all rows, if they are constant, and small or smaller than raw rows."""
        if self.augment or isinstance(self.features, Unscaled) or isinstance(self.raw, RereadRows):
            return None
        width = self.features.output_size
        is_small = 4 * width < self.raw.row_bytes or len(self.raw) * width <= 4 * CHUNK_VALUES
        return self.raw.map_rows(self.features, width, self._chunk_rows) if is_small else None
