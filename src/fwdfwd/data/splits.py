"""Division of a data set into training, validation and test rows."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fwdfwd.data.corpus import (
    MIN_PASSAGE_BYTES,
    estimate_overlap,
    hash_sentences,
    remove_passage,
    split_corpus,
)
from fwdfwd.data.dataset import Array, Dataset, Split
from fwdfwd.data.duplicates import (
    FEW_COLLISIONS,
    estimate_collisions,
    find_first_occurrences,
    find_members,
    hash_rows,
)
from fwdfwd.data.row_weights import apply_weights, sort_rows
from fwdfwd.data.rows import concatenate_rows
from fwdfwd.data.schema import VERSION, format_names
from fwdfwd.errors import DataError

log = logging.getLogger(__name__)

TEST_FRACTION = 0.2
CORPUS_TEST_FRACTION = 0.1
MAX_TEXT_OVERLAP = 0.1  # Unrelated texts can share some sentences, such as a licence's.


@dataclass(frozen=True)
class Splits:
    """`excluded` counts the rows or files that were left out, by reason.

    `seen_hashes` identify the training and validation rows, unless rows repeat by chance.
    """

    train: Split
    validation: Split | None
    test: Split | None
    unlabelled: Split | None = None
    excluded: Mapping[str, int] = field(default_factory=dict)
    seen_hashes: Array | None = None

    def get_labelled_splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split}

    def get_training_rows(self, needs_labels: bool) -> Split:
        """Return the rows that the layers learn from. Those with a label come first."""
        rows = self.train if needs_labels else concatenate_splits(self.train, self.unlabelled)
        assert rows
        return rows


def concatenate_splits(*splits: Split | None) -> Split | None:
    """Join the inputs and IDs of the splits that are not None. Labels are dropped."""
    if len(parts := [split for split in splits if split]) < 2:
        return replace(parts[0], y=None) if parts else None
    ids: list[Any] = [part.ids for part in parts]
    x = concatenate_rows([part.x for part in parts])
    if reader := parts[0].reader:  # The parts of a PyTorch data set share one, and have no IDs.
        row_numbers = np.concatenate([part.get_row_numbers() for part in parts])
        return Split(x, row_numbers=row_numbers, reader=reader)
    return Split(x, None, None if any(part is None for part in ids) else np.concatenate(ids))


def split_dataset(dataset: Dataset, test: Split | None, validation: Split | float) -> Splits:
    """Use the splits that are given, and hold out the others. `test` replaces the data set's."""
    train = dataset.main
    schema = dataset.schema
    excluded = dict(dataset.excluded)
    if schema.is_corpus:
        return _split_text(dataset, test, validation)
    if not schema.needs_labels and (train.y is None or (train.y == train.y[0]).all()):
        log.info("No labels tell classes apart, so the run will give features and no predictions.")
        return Splits(replace(train, y=None), None, None, dataset.unlabelled, excluded)
    if test and test.y is None and schema.needs_labels:
        raise DataError("The --test data has no labels. Add them, or leave out --test.")
    test = test or dataset.test
    if test and test.y is None:
        excluded["test rows without a label"] = len(test)
        test = None
    _check_labels(train)
    # Format 1 runs trained on rows that equal a held-out row, and must resume with the same rows.
    has_copies = schema.version > 1 and not train.repeats_by_chance
    if test is None:
        train, test = hold_out(train, TEST_FRACTION, copy=False, version=schema.version)
        log.info("No labelled test split given: holding out %d rows.", len(test or ()))
    if test:
        _check_shared_groups(train, test, schema.group)
        train = _remove_overlap(train, test, "test", excluded) if has_copies else train
    train, held_out = split_validation(train, validation, schema.version)
    if held_out and has_copies:
        train = _remove_overlap(train, held_out, "validation", excluded)
    if schema.needs_labels and dataset.unlabelled and dataset.unlabelled.kind != "text":
        excluded["unlabelled files"] = len(dataset.unlabelled)
    hashes = np.concatenate([s.hashes for s in (train, held_out) if s]) if has_copies else None
    return Splits(train, held_out, test, dataset.unlabelled, excluded, hashes)


def split_validation(
    rows: Split, validation: Split | float, version: int = VERSION
) -> tuple[Split, Split | None]:
    """Return the training rows, and the given `validation` rows or that fraction of `rows`."""
    if version > 2:
        rows = sort_rows(apply_weights(rows))
    if isinstance(validation, Split):
        return rows, validation
    return hold_out(rows, validation, copy=False, version=version)


def divide_into_folds(rows: Split, fold_count: int) -> Iterator[tuple[Split, Split]]:
    """Yield the training and the test rows of each fold. Related rows stay on one side.

    With `times`, the test rows are successive periods, and the training rows all earlier ones.
    """
    groups = _find_groups(rows, VERSION)
    first_indices, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if rows.times is None:
        # Dealing the groups in order of size and stratum balances both among the folds.
        random_keys = np.random.RandomState(0).random_sample(len(sizes))
        order = np.lexsort((random_keys, rows.strata[first_indices], sizes))
        folds = (np.argsort(order) % fold_count)[group_indices]
    else:
        times = _get_group_times(rows.times, groups)
        levels = np.arange(1, fold_count + 1) / (fold_count + 1)
        folds = np.searchsorted(np.quantile(times, levels, method="lower"), times) - 1
    if len(np.unique(folds[folds >= 0])) < fold_count:
        raise DataError(
            f"There are too few distinct rows, groups or times for {fold_count:,} folds."
        )
    for fold in range(fold_count):
        is_training = folds != fold if rows.times is None else folds < fold
        yield rows.take(is_training, copy=False), rows.take(folds == fold)


def hold_out(
    split: Split, fraction: float, copy: bool = True, version: int = VERSION
) -> tuple[Split, Split | None]:
    """Return the remaining rows, and a `fraction` of the rows: the latest, or some of each class.

    The choice ignores the run's seed, so that runs are compared on the same rows. `copy` is that of
    `Split.take`, and `version` that of the schema.
    """
    if not fraction:
        return split, None
    groups = _find_groups(split, version)
    if split.times is None:
        strata = np.unique(split.strata, return_inverse=True)[1]
        strata[groups[strata != strata[groups]]] = strata.max() + 1  # Groups with several labels.
        is_first = groups == np.arange(len(split))
        is_held = np.zeros(len(split), bool)
        is_held[is_first] = _sample_strata(strata[is_first], fraction)
        is_held = is_held[groups]
    else:
        times = _get_group_times(split.times, groups)
        is_held = (times >= np.quantile(times, 1 - fraction, method="higher")) & (
            times > times.min()
        )
    return (split.take(~is_held, copy), split.take(is_held)) if is_held.any() else (split, None)


def hold_out_text(text: Split, fraction: float) -> tuple[Split, Split | None]:
    """Return the start of a corpus, and its last `fraction` if that has two characters or more."""
    start, end = split_corpus(text.x, fraction)
    if len(end[:8].tobytes().decode(errors="ignore")) < 2:
        return text, None
    return Split(start), Split(end)


def _split_text(dataset: Dataset, test: Split | None, validation: Split | float) -> Splits:
    """The test text is the corpus's end, and the validation text comes just before it."""
    train = dataset.main
    excluded = dict(dataset.excluded)
    for name, given in ("test", test), ("validation", validation):
        if isinstance(given, Split) and len(given) >= MIN_PASSAGE_BYTES:
            remainder = remove_passage(train.x, given.x)
            if len(remainder) < len(train):
                excluded[f"training bytes that are the {name} text"] = len(given)
                train = Split(remainder)
            if not train:
                raise DataError(
                    f"The {name} text is the training text. Omit it to hold out a part."
                )
    if test is None:
        train, test = hold_out_text(train, CORPUS_TEST_FRACTION)
    held_out: Split | None
    if isinstance(validation, Split):
        held_out = validation
    else:
        train, held_out = hold_out_text(train, validation)
    hashes = hash_sentences(train.x)
    if test:
        warn_about_overlap(test, hashes, "the test text")
    return Splits(train, held_out, test, None, excluded, hashes if len(hashes) else None)


def warn_about_overlap(text: Split, training_hashes: Array, name: str) -> None:
    """Warn if much of `text`, which messages call `name`, is also in a training corpus."""
    if (overlap := estimate_overlap(text.x, training_hashes)) > MAX_TEXT_OVERLAP:
        message = f"About {overlap:.0%} of {name} is in the training text, so its loss is too low."
        warnings.warn(message, stacklevel=3)


def _get_group_times(times: Array, groups: Array) -> Array:
    """Return, for each row, the earliest time in its group."""
    earliest = times.copy()
    np.minimum.at(earliest, groups, times)
    return earliest[groups]


def _find_groups(split: Split, version: int) -> Array:
    """Return, for each row, the first of the rows that must be in the same split."""
    if split.groups is not None:
        return find_first_occurrences(split.groups)
    if version == 1:
        is_chance = split.kind == "tables" and estimate_collisions(split.x) >= FEW_COLLISIONS
    else:
        is_chance = split.times is not None or split.repeats_by_chance
    if is_chance:
        return np.arange(len(split))
    if version == 1:
        label_indices = np.unique(split.labels, return_inverse=True)[1].astype(np.uint64)
        return find_first_occurrences(hash_rows(split.x, exact=True) + label_indices)
    return find_first_occurrences(split.hashes)


def _sample_strata(strata: Array, fraction: float) -> Array:
    """Return a mask of a `fraction` of each stratum, which never includes all of one."""
    _, strata, counts = np.unique(strata, return_inverse=True, return_counts=True)
    # Rounding the cumulative sum distributes the remainders among small strata.
    quotas = np.minimum(np.diff(np.round(counts.cumsum() * fraction), prepend=0), counts - 1)
    # NumPy freezes this generator's stream, so a stored run finds the same rows in any version.
    order = np.lexsort((np.random.RandomState(0).random_sample(len(strata)), strata))
    ranks = np.empty(len(strata), np.int64)
    ranks[order] = np.arange(len(strata)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks < quotas[strata]


def _remove_overlap(train: Split, held_out: Split, name: str, excluded: dict[str, int]) -> Split:
    """Drop the training rows that equal a held-out row, and count them in `excluded`."""
    is_shared = find_members(train.hashes, held_out.hashes)
    if is_shared.all():
        message = f"The {name} data contains the training data, so its error is too low."
        warnings.warn(message, stacklevel=5)
    elif is_shared.any():
        excluded[f"training rows that duplicate a {name} row"] = int(is_shared.sum())
        return train.take(~is_shared, copy=False)
    return train


def _check_shared_groups(train: Split, test: Split, name: str | None) -> None:
    if train.groups is None or test.groups is None:
        return
    if count := find_members(test.groups, train.groups).sum():
        warnings.warn(
            f"{count:,} test rows share their {name!r} with training rows, so the error is too low "
            "for new groups. Leave out --test to hold out whole groups.",
            stacklevel=5,
        )


def _check_labels(train: Split) -> None:
    if train.has_numeric_targets:
        if not np.ptp(train.labels, axis=0).all():
            raise DataError("A target has the same value in every row, so it cannot be learned.")
        return
    classes, counts = np.unique(train.labels, return_counts=True)
    if len(classes) < 2:
        raise DataError(f"Training needs two classes or more, but every label is {classes[0]}.")
    if len(classes) == len(train) > 20:
        raise DataError(
            "Every row has a label of its own. Labels must name classes, not rows. If they are "
            "measurements, pass --task regression."
        )
    if len(classes) > max(20, len(train) / 3):
        warnings.warn(
            f"{len(classes):,} classes in {len(train):,} rows: are the labels measurements? "
            "Each value is taken as a class, unless you pass --task regression.",
            stacklevel=3,
        )
    if names := [str(name) for name in classes[counts == 1]]:
        log.info("Classes of one row, which is not held out: %s.", format_names(names, 5))
