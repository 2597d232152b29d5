"""Resolves the settings that depend on the data and the machine, so that a config states them."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.core.device import select_precision
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.ramps import find_bin_edges
from fwdfwd.data.rows import Frame, is_sparse_matrix
from fwdfwd.data.selections import Selection
from fwdfwd.errors import SettingsError
from fwdfwd.methods.settings import Settings
from fwdfwd.model.model import Model
from fwdfwd.training.difficulty import (
    SAMPLE_ROWS,
    estimate_difficulty,
    is_flip_invariant,
    suggest_values,
)

log = logging.getLogger(__name__)

MIN_SELECTED_COLUMNS = 1000
MAX_RAMPS = 600
BIN_SAMPLE_ROWS = 6000
MAX_SUBWORD_TEXT_LENGTH = 300  # In characters. For longer texts, subwords only cost time.


def resolve_model_settings(settings: Settings, train: Split, device: torch.device) -> Settings:
    """Resolve the settings that the features and the network are built from."""
    _check_data(settings, train)
    values: dict[str, Any] = {}
    # A custom component may hold float32 weights, so it gets bfloat16 only on request.
    is_custom = settings.precision == "auto" and settings.get_custom_components()
    if settings.is_sparse or is_custom:
        values["precision"] = "float32"
    else:
        values["precision"] = select_precision(settings.precision, device)
    if settings.vectors == "learned" and settings.subwords == "auto":
        is_short = np.mean([len(text) for text in train.x]) < MAX_SUBWORD_TEXT_LENGTH
        values["subwords"] = 4 if is_short else 0
    if settings.select == "auto":
        values["select"] = max(MIN_SELECTED_COLUMNS, 2 * len(train))
    if settings.bins:
        values["bins"] = _resolve_bins(settings, train, values.get("select", settings.select))
    return settings.model_copy(update=values | settings.resolve_for_data(train))


def resolve_training_settings(
    settings: Settings, model: Model, rows: Selection, targets: Tensor
) -> Settings:
    """Resolve the remaining settings, from the fitted features of `model` on `rows`."""
    if settings.flip == "auto" and (shape := settings.get_image_shape(model.shape)):
        indices, features = _sample_features(model, rows)
        _, flipped = _sample_features(
            model, rows, lambda raw: shape.flatten(shape.to_planes(raw).flip(3))
        )
        flip = is_flip_invariant(features, flipped, targets[indices])
        if flip:
            log.info("Mirror images look like their own class: flip=true.")
        else:
            log.info("Mirror images may not look like their own class: flip=false.")
        settings = settings.model_copy(update={"flip": flip})
    if settings.auto:
        indices, features = _sample_features(model, rows)
        difficulty = estimate_difficulty(features, targets[indices])
        fan_ins = [features.shape[1], *settings.widths[:-1]]
        suggested = suggest_values(len(rows), fan_ins, model.task.output_size, difficulty)
        values = {key: suggested[key] for key in settings.auto}
        settings = settings.model_copy(update=values | {"auto": frozenset()})
    return resolve_epochs(settings, -(-len(rows) // settings.batch_size))


def resolve_epochs(settings: Settings, steps_per_epoch: int) -> Settings:
    """Raise `epochs` until the run has `min_steps`."""
    epochs = max(settings.epochs, -(-settings.min_steps // steps_per_epoch))
    if epochs > settings.epochs:
        log.info(
            "Little data: training %d epochs, to reach min_steps=%d.", epochs, settings.min_steps
        )
    return settings.model_copy(update={"epochs": epochs, "min_steps": 0})


def _resolve_bins(settings: Settings, train: Split, selected_count: int) -> list[int]:
    """Return the number of ramps for each numeric column. One with two values needs none."""
    if train.kind != "tables":
        raise SettingsError(f"bins is for tables, and this is {train.kind}.")
    x = train.x.numbers if isinstance(train.x, Frame) else train.x
    column_count = math.prod(x.shape[1:])
    if isinstance(settings.bins, list):
        if len(settings.bins) != column_count:
            raise SettingsError(
                f"bins lists {len(settings.bins)} values for {column_count} numeric columns."
            )
        return settings.bins
    bin_count = min(settings.bins, MAX_RAMPS // max(1, column_count))
    if bin_count < 2 or 0 < selected_count < max(column_count, MIN_SELECTED_COLUMNS):
        return []
    sample = x[:: 1 + len(train) // BIN_SAMPLE_ROWS]
    sample = sample.toarray() if is_sparse_matrix(sample) else sample.reshape(len(sample), -1)
    counts = (len(find_bin_edges(column[column == column], bin_count)) - 1 for column in sample.T)
    return [count if count > 1 else 0 for count in counts]


def _sample_features(
    model: Model, rows: Selection, transform: Callable[[Any], Any] = lambda raw: raw
) -> tuple[Tensor, Tensor]:
    """Return the indices of a fixed sample of `rows`, and their features after `transform`."""
    indices = torch.randperm(len(rows), generator=rng.make_generator(0, "probe"))[:SAMPLE_ROWS]
    features = [model.features(transform(rows[chunk])) for chunk in indices.split(100)]
    return indices, torch.cat(features)


def _check_data(settings: Settings, train: Split) -> None:
    if settings.is_language_model != (train.kind == "corpus"):
        raise SettingsError(
            "A language model needs a recipe with a tokenizer, such as lm, the method blocks or "
            "backprop, and a text without labels, given to `train` or `sweep`."
        )
    for requirement in settings.get_image_requirements():
        if train.form != "numbers" or train.kind == "sparse":
            raise SettingsError(
                f"{requirement} needs images, and this is {train.form}. Choose another recipe."
            )
        if train.kind != "images" or sum(size > 1 for size in train.x.shape[1:]) > 3:
            raise SettingsError(
                f"{requirement} needs images, shaped (rows, height, width) with or without "
                f"channels, at least 2 pixels a side, but a row has shape {train.x.shape[1:]}. "
                "Reshape the data, or choose another recipe."
            )
    auto_keys = settings.auto | ({"flip"} if settings.flip == "auto" else set())
    if auto_keys and not settings.needs_labels:
        raise SettingsError(f"{min(auto_keys)} cannot be auto, which needs labels.")
    if settings.vectors == "columns":
        if train.kind != "sparse":
            raise SettingsError("vectors=columns is for a wide sparse matrix, and this is not one.")
    elif bool(settings.vectors) != (train.kind == "text"):
        raise SettingsError(f"Text needs vectors, and only text takes it. This is {train.kind}.")
    if settings.has_vector_file and not Path(str(settings.vectors)).is_file():
        raise SettingsError(
            f"vectors: should be learned, word2vec or a file, not {settings.vectors!r}."
        )
    settings.check_data(train)
    if settings.is_sparse and settings.auto:
        raise SettingsError(f"{min(settings.auto)} cannot be auto with a learned embedding.")
    if settings.is_sparse and settings.precision == "bfloat16":
        raise SettingsError("A learned embedding trains in float32. Set precision=auto.")
