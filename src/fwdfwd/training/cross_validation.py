"""Cross-validation: a model for each fold, trained in memory and then discarded."""

import logging
import statistics
import warnings
from dataclasses import asdict, replace
from typing import Any

import torch
from pydantic import BaseModel

from fwdfwd.data.dataset import Dataset, Split
from fwdfwd.data.splits import divide_into_folds, split_dataset
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.methods import Settings
from fwdfwd.model.evaluation import evaluate_model
from fwdfwd.training.setup import prepare_training
from fwdfwd.training.trainer import Trainer

log = logging.getLogger(__name__)

MAX_FOLDS = 100
METRICS = "error", "balanced_accuracy", "auc", "log_loss", "rmse", "mae", "r2"


class FoldValues(BaseModel):
    """A metric's value in each fold, and their mean and sample standard deviation."""

    mean: float
    std: float
    values: list[float]


def check_fold_count(fold_count: object) -> None:
    """Raise a `SettingsError` unless `fold_count` is None or a valid number of folds."""
    if not (fold_count is None or (type(fold_count) is int and 2 <= fold_count <= MAX_FOLDS)):
        raise SettingsError(f"folds must be from 2 to {MAX_FOLDS}, got {fold_count!r}.")


def cross_validate(
    dataset: Dataset,
    validation: Split | float,
    settings: Settings,
    fold_count: int,
    device: torch.device,
) -> dict[str, FoldValues]:
    """Return each of the `METRICS` that every fold has, by name.

    Args:
        dataset: Its main split is divided into folds. Any test split is not used.
        validation: The validation rows, or the fraction of each fold's training rows to hold out.
        settings: Any "auto" value is resolved, and all preprocessing is fitted, in each fold.
        fold_count: The number of folds.
        device: The device to train on.
    """
    if dataset.main.y is None:
        raise DataError("Cross-validation needs rows with a label or a target.")
    evaluations: list[dict[str, Any]] = []
    for train, test in divide_into_folds(dataset.main, fold_count):
        log.info("Cross-validation: fold %d of %d.", len(evaluations) + 1, fold_count)
        with warnings.catch_warnings(action="ignore"):  # The run itself emits the same ones.
            splits = split_dataset(replace(dataset, train=train), test, validation)
            setup = prepare_training(settings, splits, dataset.schema, device, use_cache=False)
            trainer = Trainer(setup, device)
            trainer.fit(setup)
        evaluations.append(asdict(evaluate_model(setup.model, test)))
    columns = {name: [evaluation.get(name) for evaluation in evaluations] for name in METRICS}
    return {name: _summarise(values) for name, values in columns.items() if None not in values}


def _summarise(values: list[Any]) -> FoldValues:
    return FoldValues(mean=statistics.fmean(values), std=statistics.stdev(values), values=values)
