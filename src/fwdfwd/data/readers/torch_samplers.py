"""Finds the rows of a `Dataset` that a `DataLoader`'s sampler covers."""

import copy
from collections.abc import Iterable, Sequence, Sized
from itertools import chain
from typing import Any

from torch.utils import data as torch_data

from fwdfwd.core import rng
from fwdfwd.errors import DataError

SAMPLER_ADVICE = (
    "Each epoch covers a fixed set of rows. Remove the sampler, and to rebalance the classes set "
    'class_weight, as in class_weight="balanced". To select rows, use a Subset.'
)


def find_loader_keys(loader: torch_data.DataLoader[Any]) -> Sequence[int]:
    """Return the sorted indices that `loader` covers, whatever its `shuffle` and `drop_last`."""
    sampler: Any = loader.batch_sampler
    if sampler is None:
        if not isinstance(loader.sampler, torch_data.BatchSampler):
            raise DataError(
                "A DataLoader of a map-style Dataset needs a batch_size or a batch sampler, got "
                "batch_size=None. If each item is one row, pass loader.dataset."
            )
        sampler = loader.sampler
    if not _iterates_like(sampler, torch_data.BatchSampler):
        return _enumerate_keys(sampler, loader.dataset, is_batched=True)
    sampler = sampler.sampler
    name = type(sampler).__name__
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        raise DataError(f"{name} draws rows by weight. {SAMPLER_ADVICE}")
    if isinstance(sampler, torch_data.DistributedSampler) and sampler.num_replicas > 1:
        raise DataError(
            f"{name} gives this process 1/{sampler.num_replicas} of the rows, but `processes` "
            "divides the layers, and one process reads all rows. Remove the sampler."
        )
    # PyTorch's own samplers are not iterated, since that would advance a user's `generator`.
    if _iterates_like(sampler, torch_data.RandomSampler):
        if sampler.replacement:
            raise DataError(f"{name} draws rows with replacement. {SAMPLER_ADVICE}")
        if sampler.num_samples < len(sampler.data_source):
            raise DataError(f"{name} draws {sampler.num_samples} random rows. {SAMPLER_ADVICE}")
        return range(len(sampler.data_source))
    if _iterates_like(sampler, torch_data.SequentialSampler):
        return range(len(sampler.data_source))
    if _iterates_like(sampler, torch_data.SubsetRandomSampler):
        return sorted(_validate_keys(sampler.indices, loader.dataset, name))
    return _enumerate_keys(sampler, loader.dataset, is_batched=False)


def _iterates_like(sampler: object, sampler_class: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is sampler_class.__iter__


def _enumerate_keys(sampler: Any, dataset: object, is_batched: bool) -> list[int]:
    """Return the indices of a custom sampler, which are sorted if their order is random."""
    name = type(sampler).__name__
    if getattr(sampler, "drop_last", False):
        sampler = copy.copy(sampler)
        sampler.drop_last = False
    passes = []
    for seed in range(2):
        with rng.fork_global_rng(seed, "sampler"):
            keys = chain.from_iterable(sampler) if is_batched else sampler
            passes.append(_validate_keys(keys, dataset, name))
    if sorted(passes[0]) != sorted(passes[1]):
        raise DataError(f"{name} gives different rows in each epoch. {SAMPLER_ADVICE}")
    return passes[0] if passes[0] == passes[1] else sorted(passes[0])


def _validate_keys(keys: Iterable[Any], dataset: object, sampler_name: str) -> list[int]:
    indices: dict[int, None] = {}  # An ordered set.
    for key in keys:
        if not hasattr(key, "__index__"):
            raise DataError(f"{sampler_name} must give integer indices, got {type(key).__name__}.")
        index = int(key)
        if index < 0 and isinstance(dataset, Sized):
            index += len(dataset)
        if index in indices:  # This also ends an infinite sampler.
            raise DataError(f"{sampler_name} gives row {index} more than once. {SAMPLER_ADVICE}")
        indices[index] = None
    return list(indices)
