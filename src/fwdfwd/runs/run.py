"""A trained run, as `fwdfwd.train` and `fwdfwd.load` return it."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from fwdfwd.data.dataset import Array, Dataset, Split
from fwdfwd.data.duplicates import find_members
from fwdfwd.data.readers.sources import Source, check_options, is_frame, is_table, read
from fwdfwd.data.schema import FileOptions, Names, Schema
from fwdfwd.data.splits import TEST_FRACTION, concatenate_splits, hold_out
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.methods.settings import Settings
from fwdfwd.model.evaluation import evaluate_model
from fwdfwd.model.importance import compute_importances
from fwdfwd.model.input_checks import check_inputs
from fwdfwd.model.model import Model
from fwdfwd.model.regression import RegressionModel
from fwdfwd.nn.networks import Inference, LayerChoice
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.predictions import (
    Embedding,
    Estimates,
    Predictions,
    PredictOptions,
    partition_options,
)
from fwdfwd.runs.records import Epoch, Manifest, Summary

log = logging.getLogger(__name__)

SplitName = Literal["train", "test"] | None


@dataclass(frozen=True)
class Run:
    """A trained model, with the records of its training.

    Each method takes `data` as `fwdfwd.train` does, and uses its test split if it has one. Each
    also takes the options of `fwdfwd.train` that describe a file, such as `decimal`, for a file
    that differs from the training data.

    Attributes:
        path: The run directory.
        summary: The final metrics. It is None if training is unfinished, or an estimator saved
            the run.
        history: The metrics of each epoch.
        settings: The settings, with every "auto" resolved.
        manifest: The recipe's name, the data's location and the input schema.
        model: The `torch.nn.Module` from raw rows to scores.
    """

    path: Path
    summary: Summary | None
    history: list[Epoch] = field(repr=False)
    settings: Settings = field(repr=False)
    manifest: Manifest = field(repr=False)
    model: Model = field(repr=False)

    @property
    def classes(self) -> Array:
        """The training labels' distinct values, of shape (classes,)."""
        return self.model.task.classes

    @property
    def task(self) -> str:
        """One of "classification", "regression", "language modelling" and "features"."""
        return self.model.task.name

    @property
    def columns(self) -> dict[str, str]:
        """How each column of a table was read, or why it was left out."""
        return self.manifest.input_schema.describe_columns()

    def predict(self, data: Source, **options: Unpack[PredictOptions]) -> Array:
        """Predict each row's class, or its numeric targets.

        Args:
            data: The rows. Labels are not needed.
            **options: See `PredictOptions`.

        Returns:
            Shape (rows,), in the type of the training labels, or (rows, targets) for several.
        """
        file_options, model_options = partition_options(options)
        return self.model.predict(self.read_rows(data, **file_options)[0], **model_options)

    def predict_interval(
        self, data: Source, level: float | None = 0.9, **options: Unpack[PredictOptions]
    ) -> Estimates:
        """Predict numeric targets, with an interval that is calibrated on the validation rows.

        Args:
            data: The rows. Targets are not needed.
            level: The probability that a target is inside its interval, or None for no interval.
            **options: See `PredictOptions`.
        """
        if not isinstance(self.model, RegressionModel):
            raise SettingsError(
                f"An interval is for a regression, and this run's task is {self.task}."
            )
        file_options, model_options = partition_options(options)
        rows, ids = self.read_rows(data, **file_options)
        if level is None:
            return Estimates(self.model.predict(rows, **model_options), None, None, ids)
        values, low, high = self.model.predict_interval(rows, level, **model_options)
        return Estimates(values, low, high, ids)

    def predict_proba(self, data: Source, **options: Unpack[PredictOptions]) -> Array:
        """Predict calibrated probabilities.

        Args:
            data: The rows. Labels are not needed.
            **options: See `PredictOptions`.

        Returns:
            Shape (rows, classes), in the order of `classes`.
        """
        return self.classify(data, **options).probabilities

    def classify(self, data: Source, **options: Unpack[PredictOptions]) -> Predictions:
        """Return classes, probabilities and IDs in one pass, for the arguments of `predict`."""
        file_options, model_options = partition_options(options)
        rows, ids = self.read_rows(data, **file_options)
        probabilities = self.model.compute_probabilities(rows, **model_options)
        labels = self.model.task.decode_predictions(probabilities.argmax(1))
        return Predictions(labels, probabilities, ids)

    def scores(
        self,
        data: Source,
        *,
        inference: Inference | None = None,
        voters: LayerChoice | None = None,
        **options: Unpack[FileOptions],
    ) -> Array:
        """Compute uncalibrated scores: logits, or summed goodness.

        Args:
            data: The rows. Labels are not needed.
            inference: See `PredictOptions`.
            voters: See `PredictOptions`.
            **options: Options that describe a file.

        Returns:
            Shape (rows, classes), in the order of `classes`.
        """
        return self.model.compute_scores(self.read_rows(data, **options)[0], inference, voters)

    def transform(
        self, data: Source, *, split: SplitName = None, **options: Unpack[FileOptions]
    ) -> Array:
        """Concatenate every layer's activations, each at unit RMS.

        A convolution's activations are averaged over its spatial axes.

        Args:
            data: The rows. Labels are not needed.
            split: "test", or "train" for all other rows. The default is "test" if it exists.
            **options: Options that describe a file.

        Returns:
            Shape (rows, features).
        """
        return self.embed(data, split=split, **options).features

    def embed(
        self, data: Source, *, split: SplitName = None, **options: Unpack[FileOptions]
    ) -> Embedding:
        """Return the features of `transform`, and the rows' IDs."""
        rows, ids = self.read_rows(data, split, **options)
        return Embedding(self.model.transform(rows), ids)

    def evaluate(
        self, data: Source, *, target: Names | None = None, **options: Unpack[PredictOptions]
    ) -> Any:
        """Measure the error on the rows that training did not use, and separately on the others.

        Args:
            data: Labelled rows.
            target: A table's label column, if its name differs from that in training.
            **options: See `PredictOptions`.

        Returns:
            An `Evaluation`, or a `RegressionEvaluation`.
        """
        file_options, model_options = partition_options(options)
        unseen_rows, seen_rows = self._partition_rows(data, target, file_options)
        if not seen_rows:
            assert unseen_rows
            return evaluate_model(self.model, unseen_rows, **model_options)
        seen = evaluate_model(self.model, seen_rows, **model_options)
        unseen = evaluate_model(self.model, unseen_rows, **model_options) if unseen_rows else seen
        return unseen.with_training_rows(seen)

    def compute_importances(self, data: Source) -> dict[str, float]:
        """Return the rise in log-loss, or in RMSE, when each column of a table is shuffled.

        It uses the rows of `data` that `evaluate` does. The most important column is first.
        """
        return compute_importances(self.model, self.get_test_rows(data))

    def generate_text(self, prompt: str = "", **options: Any) -> str:
        """Return `prompt` and a language model's continuation of it.

        Args:
            prompt: The start of the text.
            **options: `length` in tokens (500), `temperature` (0.8), `top_k`, `seed`, and
                `block_count`, to run only the first blocks.
        """
        return "".join(self.stream_text(prompt, **options))

    def stream_text(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Like `generate_text`, but yield `prompt`, and then each piece as it is generated."""
        raise SettingsError(f"{self.path} is not a language model. Train one with the recipe lm.")

    def get_test_rows(self, data: Source) -> Split:
        """Return the rows on which `evaluate` measures its `error`."""
        unseen_rows, seen_rows = self._partition_rows(data, None, {})
        rows = unseen_rows or seen_rows
        assert rows
        return rows

    def read_rows(
        self, data: Source, split: SplitName = None, **options: Unpack[FileOptions]
    ) -> tuple[Split, dict[str, Array]]:
        """Return the test split, or else all other rows, and their IDs. Labels are not read."""
        dataset = self._read_dataset(data, False, None, options)
        splits = {
            "train": concatenate_splits(dataset.train, dataset.unlabelled),
            "test": dataset.test,
        }
        rows = splits.get(split or ("test" if dataset.test else "train"))
        if not rows:
            available_names = ", ".join(name for name, candidate in splits.items() if candidate)
            raise DataError(f"The data has no split {split!r}. It has: {available_names}.")
        check_inputs(self.model, self.manifest.input_schema, rows)
        return rows, {} if rows.ids is None else {dataset.schema.id or "id": rows.ids}

    def _partition_rows(
        self, data: Source, target: Names | None, options: FileOptions
    ) -> tuple[Split | None, Split | None]:
        """Return the labelled rows that training did not see, and those that it did."""
        self.model.task.require_targets()
        schema = self.manifest.input_schema
        dataset = self._read_dataset(data, True, target, options)
        rows = dataset.test if dataset.test and dataset.test.y is not None else dataset.train
        rows = rows or dataset.test or dataset.main
        if rows.fingerprint != self.manifest.fingerprints.get("data"):
            check_inputs(self.model, schema, rows)
            hashes = RunDirectory(self.path).read_training_row_hashes()
            is_seen = np.zeros(1, bool) if hashes is None else find_members(rows.hashes, hashes)
            if not is_seen.any():
                return rows, None
            if not is_seen.all():
                return rows.take(~is_seen, copy=False), rows.take(is_seen, copy=False)
        elif self.manifest.test_split == "held out":
            seen_rows, unseen_rows = hold_out(
                rows, TEST_FRACTION, copy=False, version=schema.version
            )
            log.info(
                "This is the run's own data: using the %d rows it held out.", len(unseen_rows or ())
            )
            return unseen_rows, seen_rows
        message = "The run was trained or validated on all of these rows, so the error is too low."
        warnings.warn(message, stacklevel=3)
        return None, rows

    def _read_dataset(
        self, data: Source, labelled: bool, target: Names | None, options: FileOptions
    ) -> Dataset:
        training_schema = self.manifest.input_schema
        check_options(Schema().with_options(target=target, **options), data)
        schema = training_schema.with_options(target=target, **options)
        if not (self.model.encoder or training_schema.image_column) and is_frame(data):
            data = data.to_numpy()
        elif not (self.model.encoder or training_schema.image_shape) and is_table(
            data, labelled, schema
        ):
            raise DataError(
                "This run was trained on arrays, so it has no names to match a table's columns by. "
                "Pass data of the kind that it was trained on."
            )
        dataset = read(data, labelled, schema)
        if dataset.schema.image_shape and not training_schema.image_shape:
            raise DataError(
                "This run was not trained on pixels from 0 to 255, so it cannot take image files."
            )
        for reason, count in dataset.excluded.items():
            log.info("Excluded %s: %s.", reason, f"{count:,}")
        return dataset
