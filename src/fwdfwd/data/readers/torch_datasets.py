"""Read a PyTorch `Dataset` or `DataLoader` into arrays, and re-read it if its items are random."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data

from fwdfwd.core import rng
from fwdfwd.data.arrays import get_storage_dtype, validate_inputs
from fwdfwd.data.duplicates import hash_rows
from fwdfwd.data.mapped import Array, concatenate_chunks, concatenate_stream
from fwdfwd.data.progress import ProgressLogger
from fwdfwd.data.readers.torch_items import (
    check_row,
    convert_input,
    convert_label,
    is_batch,
    reject_mapping,
)
from fwdfwd.data.readers.torch_samplers import find_loader_keys
from fwdfwd.errors import DataError

CHUNK_ROWS = 64
PROBE_ROWS = 256
# It is not the run's seed, so that all runs of one data set have the same splits and fingerprints.
READ_SEED = 0


class Chunk(NamedTuple):
    """Consecutive rows: `inputs` of shape (rows, ...), and a label or None for each."""

    inputs: Array
    labels: list[Any]


@dataclass(eq=False)
class ItemReader:
    """Reads the items of a PyTorch data set as rows.

    Attributes:
        dataset: A map-style or an iterable data set.
        keys: The sorted indices of the items to read, or None if `dataset` is iterable.
        collate: A custom function from items to a batch, or None to stack the items.
        chunk_rows: The number of items to read, and to collate, at a time.
        is_batched: Whether `dataset` itself returns batches.
        reads_labels: If false, the label of an item is ignored.
        template: An empty array with the dtype and the row shape of the first chunk.
        labels: The label of each row, as `read_all` found it.
        uses_global_rng: Whether `read_all` advanced a global random generator.
    """

    dataset: Any
    keys: Sequence[int] | None
    collate: Callable[[Any], Any] | None = None
    chunk_rows: int = CHUNK_ROWS
    is_batched: bool = False
    reads_labels: bool = True
    template: Array | None = field(default=None, init=False)
    labels: list[Any] = field(default_factory=list, init=False, repr=False)
    uses_global_rng: bool = field(default=False, init=False)

    def read_all(self) -> tuple[Array, list[Any] | None]:
        """Read every row in index order, under a fixed seed. Large inputs go to a scratch file.

        Returns:
            Inputs of shape (rows, ...), and their labels, or None if no item has one.
        """
        with rng.fork_global_rng(READ_SEED, "dataset items"):
            first_draws = _draw_from_global_generators()
            rng.seed_global_rng(READ_SEED, "dataset items")
            chunks = self._iterate_all_inputs()
            if (first := next(chunks, None)) is None:
                raise DataError(f"The {type(self.dataset).__name__} is empty: it gave no items.")
            chunks = chain([first], chunks)
            if first.dtype == object:
                inputs = np.concatenate(list(chunks))
            elif self.keys is None:
                inputs = concatenate_stream(chunks)
            else:
                shape = len(self.keys), *first.shape[1:]
                inputs = concatenate_chunks(chunks, shape, first.dtype, on_disk=True)
            self.uses_global_rng = _draw_from_global_generators() != first_draws
        has_labels = any(label is not None for label in self.labels)
        return inputs, self.labels if has_labels else None

    def read_rows(self, indices: Array) -> Array:
        """Read the rows at `indices` again, drawing from the global generators as they are."""
        assert self.keys is not None
        chunks = list(self._iterate_chunks([self.keys[index] for index in indices.tolist()]))
        labels = chain.from_iterable(chunk.labels for chunk in chunks)
        for index, label in zip(indices.tolist(), labels, strict=True):
            if label != self.labels[index]:
                raise DataError(
                    f"The label of item {self.keys[index]} changed from {self.labels[index]!r} to "
                    f"{label!r}. Random transforms may change x, but not y."
                )
        return validate_inputs(np.concatenate([chunk.inputs for chunk in chunks]))

    @cached_property
    def needs_rereading(self) -> bool:
        """Whether each epoch must call `read_rows`, because the inputs are random."""
        name = type(self.dataset).__name__
        if self.keys is None:
            if self.uses_global_rng:
                warnings.warn(
                    f"{name} draws random numbers, but an IterableDataset is read only once, so "
                    "every epoch has the same draw. For augmentation, use a map-style Dataset.",
                    stacklevel=2,
                )
            return False
        hashes, labels = self._probe_items(1)
        other_hashes, other_labels = self._probe_items(2)
        if labels != other_labels:
            warnings.warn(
                f"{name} draws its labels at random, so every epoch uses the first draw.",
                stacklevel=2,
            )
            return False
        if hashes == other_hashes:
            return self.uses_global_rng  # The sample may have missed a rare transform.
        if hashes != self._probe_items(1)[0]:
            warnings.warn(
                f"{name} is random, but not through the global generators of torch, numpy.random "
                "or random, so the run cannot be repeated or resumed exactly.",
                stacklevel=2,
            )
        return True

    def _probe_items(self, seed: int) -> tuple[list[int], list[Any]]:
        """Return the hashes and the labels of evenly spaced rows, read under `seed`."""
        assert self.keys is not None
        hashes = []
        labels = []
        stride = -(-len(self.keys) // PROBE_ROWS)
        with rng.fork_global_rng(seed, "dataset probe"):
            for chunk in self._iterate_chunks(self.keys[::stride]):
                hashes += hash_rows(chunk.inputs).tolist()
                labels += chunk.labels
        return hashes, labels

    def _iterate_all_inputs(self) -> Iterator[Array]:
        progress_logger = ProgressLogger(
            "Reading the data set", None if self.keys is None else len(self.keys)
        )
        for chunk in self._iterate_chunks(self.keys):
            self.labels += chunk.labels
            progress_logger.advance(len(chunk.inputs))
            yield chunk.inputs

    def _iterate_chunks(self, keys: Sequence[int] | None) -> Iterator[Chunk]:
        with _report_file_errors(self.dataset):
            if keys is not None:
                for start in range(0, len(keys), self.chunk_rows):
                    yield self._read_chunk(keys[start : start + self.chunk_rows])
                return
            items = iter(self.dataset)
            if self.is_batched:
                yield from map(self._convert_batch, items)
                return
            for first in items:
                # The rest are fetched lazily, since a data set may reuse one buffer for its items.
                group = chain([first], islice(items, self.chunk_rows - 1))
                if self.collate:
                    yield self._convert_batch(list(group))
                else:
                    yield self._stack_rows(self._split_item(item) for item in group)

    def _read_chunk(self, keys: Sequence[int]) -> Chunk:
        if self.is_batched:
            chunk = self._convert_batch(self.dataset[list(keys)])
        elif not self.collate:
            chunk = self._stack_rows(self._split_item(self.dataset[key]) for key in keys)
        elif fetch_items := getattr(self.dataset, "__getitems__", None):
            chunk = self._convert_batch(fetch_items(list(keys)))
        else:
            chunk = self._convert_batch([self.dataset[key] for key in keys])
        if len(chunk.inputs) != len(keys):
            raise DataError(
                f"The DataLoader made a batch of {len(chunk.inputs)} rows from {len(keys)} items. "
                "collate_fn must keep every item, and index the rows by the first axis."
            )
        return chunk

    def _convert_batch(self, items: Any) -> Chunk:
        inputs, labels = self._split_item(self.collate(items) if self.collate else items)
        reject_mapping(inputs)
        if not is_batch(inputs) or not (labels is None or is_batch(labels, len(inputs))):
            raise DataError(
                "A DataLoader's batch must be (x, y) or x, where x and y have one element for "
                "each row along their first axis. Check collate_fn and batch_size."
            )
        labels = [None] * len(inputs) if labels is None else labels
        return self._stack_rows(zip(inputs, labels, strict=True))

    def _split_item(self, item: Any) -> tuple[Any, Any]:
        """Return the x and the y of an item or a batch. y is None if it is absent or ignored."""
        if not isinstance(item, tuple | list):
            return item, None
        if len(item) not in (1, 2):
            raise DataError(
                f"An item must be (x, y), (x,) or x, got a {type(item).__name__} of {len(item)} "
                "elements. x is one tensor, array, PIL image or string."
            )
        return item[0], item[1] if len(item) == 2 and self.reads_labels else None

    def _stack_rows(self, pairs: Iterable[tuple[Any, Any]]) -> Chunk:
        rows = []
        labels = []
        for x, y in pairs:
            row = convert_input(x)
            if self.template is None:
                dtype = object if row.dtype == object else get_storage_dtype(row.dtype)
                self.template = np.empty((0, *row.shape), dtype)
            check_row(row, self.template)
            rows.append(row)
            labels.append(convert_label(y))
        assert self.template is not None
        return Chunk(np.stack(rows, dtype=self.template.dtype), labels)


def is_torch_source(source: object) -> bool:
    """Return whether `source` is a PyTorch `Dataset` or `DataLoader`."""
    return isinstance(source, torch_data.Dataset | torch_data.DataLoader)


def create_item_reader(source: Any, reads_labels: bool) -> ItemReader:
    """Return a reader of a `Dataset`, or of the rows that a `DataLoader` covers."""
    is_loader = isinstance(source, torch_data.DataLoader)
    dataset = source.dataset if is_loader else source
    keys: Sequence[int] | None
    if isinstance(dataset, torch_data.IterableDataset):
        keys = None
    elif is_loader:
        keys = find_loader_keys(source)
    elif isinstance(dataset, Sized):
        keys = range(len(dataset))
    else:
        raise DataError(
            f"{type(dataset).__name__} has no __len__. Add one, or subclass IterableDataset."
        )
    reader = ItemReader(dataset, keys, reads_labels=reads_labels)
    if is_loader:
        reader.is_batched = source.batch_sampler is None
        if source.collate_fn not in (torch_data.default_collate, torch_data.default_convert):
            reader.collate = source.collate_fn
            reader.chunk_rows = get_batch_size(source) or CHUNK_ROWS
    return reader


def get_batch_size(loader: torch_data.DataLoader[Any]) -> int | None:
    """Return the batch size of `loader` or of its batch sampler, or None if neither has one."""
    owners = loader, loader.batch_sampler, loader.sampler
    sizes = (getattr(owner, "batch_size", None) for owner in owners)
    return next((size for size in sizes if isinstance(size, int)), None)


def _draw_from_global_generators() -> tuple[float, float, float]:
    return (
        torch.rand((), dtype=torch.float64, device="cpu").item(),
        np.random.rand(),
        random.random(),
    )


@contextmanager
def _report_file_errors(dataset: object) -> Iterator[None]:
    """Keep a data set's own OSError from being reported as a failure of the scratch file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{type(dataset).__name__} could not read an item: {error}") from error
