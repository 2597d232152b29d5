"""An estimator's training state: on all rows at once, or on a stream of chunks."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fwdfwd import recipes
from fwdfwd.config.validation import RecipeValues, requires_labels, resolve_settings
from fwdfwd.data.dataset import Array, Dataset, Split
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.readers.sources import is_frame, read_arrays
from fwdfwd.data.rows import concatenate_rows
from fwdfwd.data.schema import Schema
from fwdfwd.data.splits import Splits, split_validation
from fwdfwd.data.tables.table import Table, concatenate_tables
from fwdfwd.methods import Settings
from fwdfwd.methods.step_state import Progress
from fwdfwd.model.model import Model
from fwdfwd.nn.components import get_custom_components
from fwdfwd.runs.custom_components import use_components
from fwdfwd.tasks import create_task
from fwdfwd.training.default_recipe import refine_default_recipe
from fwdfwd.training.setup import TrainingSetup, prepare_training
from fwdfwd.training.trainer import Trainer

WARMUP_ROWS = 2000  # A stream's features are final after this many rows.
MAX_REPEATED_STEPS = 200
SAMPLE_ROWS = 128
RATE_SCALE_AFTER_FIT = 0.3  # The full rates would undo the convergence at the end of `fit`.


class TrainingConfig(NamedTuple):
    """A recipe's name, its values for each kind of data, and the overrides of them."""

    recipe_name: str
    recipe: RecipeValues
    overrides: Mapping[str, Any]
    is_default_recipe: bool

    def refine(self, rows: Split) -> "TrainingConfig":
        """Return the config with the default recipe for `rows`, unless the user named one."""
        if not self.is_default_recipe:
            return self
        name = refine_default_recipe(self.recipe_name, rows, [self.overrides])
        return self._replace(recipe_name=name, recipe=recipes.load_recipe(name))

    def resolve(self, rows: Split) -> Settings:
        return resolve_settings(self.recipe[rows.recipe_section], self.overrides)


@dataclass
class Session:
    """Drives a `Trainer`. Targets are indices in `classes`, or numbers if `classes` is None.

    A stream's first rows may say little about its scales and terms. So they are kept in
    `warmup_chunks`. Training restarts from them whenever they have doubled, up to `WARMUP_ROWS`.

    Settings refer to a custom component by name, and a later registration may reuse that name. So
    the session keeps its own `components`, to continue training and to save with.
    """

    config: TrainingConfig
    classes: Sequence[Any] | None
    device: torch.device
    step_count: int = 0
    rate_scale: float = 1.0
    warmup_chunks: list[tuple[Any, Array]] | None = field(default_factory=list)
    row_count_at_restart: int = 0
    sample_rows: Split | None = None  # Training rows for `export` to verify on.
    seen_hashes: Array | None = None  # Of the rows given to `fit`, for `evaluate`.
    components: dict[str, Any] = field(default_factory=dict)
    float64_model: Model | None = None  # The cache of `get_precise_model`.
    needs_labels: bool = field(init=False)
    schema: Schema = field(init=False)
    trainer: Trainer = field(init=False)

    def __post_init__(self) -> None:
        self.needs_labels = requires_labels(self.config.recipe, self.config.overrides)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled model must not expose training rows, and the copy can be rebuilt.
        return vars(self) | {"sample_rows": None, "float64_model": None}

    @property
    def settings(self) -> Settings:
        return self.trainer.settings

    @property
    def model(self) -> Model:
        return self.trainer.model

    def get_precise_model(self) -> Model:
        """Return a model that computes in float64 if it can, so that batching changes no result.

        Built-in layers follow the dtype of their input. Blocks need a copy of their weights.
        """
        if not getattr(self.settings, "blocks", None) or self.device.type == "mps":
            return self.model
        if self.float64_model is None:
            self.float64_model = _convert_to_float64(self.model)
        return self.float64_model

    def fit(self, x: Any, targets: Array, weights: Array | None) -> list[list[float]]:
        """Train as the recipe specifies, and return each epoch's losses."""
        dataset = self._read_rows(x, targets)
        rows = dataset.main
        if weights is not None:
            rows = replace(rows, weights=weights[rows.get_row_numbers() - 1])
        self.config = self.config.refine(rows)
        settings = self.config.resolve(rows)
        has_targets = rows.y is not None
        validation = Inputs(dataset, None, None, None).read_validation(settings.validation)
        if has_targets and not rows.repeats_by_chance:
            self.seen_hashes = rows.hashes
        train, held_out = split_validation(rows, validation if has_targets else 0)
        setup = self._create_trainer(settings, replace(dataset, train=train), held_out)
        history = self.trainer.fit(setup)
        row_count = len(setup.splits.get_training_rows(settings.needs_labels))
        self.step_count = len(history) * math.ceil(row_count / self.settings.batch_size)
        self.warmup_chunks = None
        self.rate_scale = RATE_SCALE_AFTER_FIT
        return history

    def partial_fit(self, x: Any, targets: Array) -> list[float]:
        """Train on these rows once, and return the losses."""
        self.float64_model = None
        with use_components(self.components):
            return self._train_stream(x, targets)

    def _train_stream(self, x: Any, targets: Array) -> list[float]:
        is_first = self.warmup_chunks == []
        chunk = self._read_rows(x, targets, None if is_first else self.schema)
        if self.warmup_chunks is not None:
            self.warmup_chunks.append((_concatenate_chunks([x]), targets))
            row_count = sum(len(chunk_targets) for _, chunk_targets in self.warmup_chunks)
            if row_count >= min(2 * self.row_count_at_restart, WARMUP_ROWS):
                return self._restart(row_count)
        self.model.check_format(chunk.main)
        self.trainer.target_counts += self.model.task.count_targets(torch.from_numpy(targets))
        if chunk.main.y is not None:  # The model has not trained on these rows yet.
            self.trainer.calibrate(chunk.main)
        return self._train_chunk(TrainingSetup(self.settings, self.model, _get_splits(chunk)))

    def _restart(self, row_count: int) -> list[float]:
        assert self.warmup_chunks
        inputs, targets = zip(*self.warmup_chunks, strict=True)
        dataset = self._read_rows(_concatenate_chunks(inputs), np.concatenate(targets))
        settings = self.config.resolve(dataset.main)
        settings.check_streaming()
        repeated_steps = min(self.step_count, MAX_REPEATED_STEPS)
        setup = self._create_trainer(settings, dataset)
        self.row_count_at_restart = row_count
        if row_count >= WARMUP_ROWS:
            self.warmup_chunks = None
        losses = self._train_chunk(setup)
        while self.step_count < repeated_steps:  # So that a restart loses no progress.
            losses = self._train_chunk(setup)
        return losses

    def _create_trainer(
        self, settings: Settings, dataset: Dataset, validation: Split | None = None
    ) -> TrainingSetup:
        splits = _get_splits(dataset, validation)
        task = None if self.classes is None else create_task(self.classes)
        setup = prepare_training(
            settings, splits, dataset.schema, self.device, task, use_cache=False
        )
        self.components = self.components or _copy_components(settings)
        self.schema = dataset.schema
        self.trainer = Trainer(setup, self.device)
        if self.device.type != "mps" and not self.settings.uses_global_rng:
            self.model.dtype = torch.float64  # scikit-learn requires equal results in any batch.
        self.step_count = 0
        row_count = len(splits.train)
        self.sample_rows = splits.train.take(np.arange(0, row_count, 1 + row_count // SAMPLE_ROWS))
        return setup

    def _train_chunk(self, setup: TrainingSetup) -> list[float]:
        batches = self.trainer.make_batches(setup)
        steps = range(self.step_count, self.step_count + len(batches))
        self.step_count = steps.stop
        # Adam's steps do not shrink with the batch, so a few rows would count as a full one.
        batch_fraction = min(1, len(batches.labels) / self.settings.batch_size)
        self.trainer.method.rate_scale = self.rate_scale * batch_fraction**0.5
        return self.trainer.train_epoch(batches, steps.start, list(map(_get_progress, steps)))

    def _read_rows(self, x: Any, targets: Array, schema: Schema | None = None) -> Dataset:
        if self.classes is None:
            return read_arrays(x, targets, True, Schema(task="regression"))
        schema = schema or Schema(task="classification", needs_labels=self.needs_labels)
        labels = np.array(self.classes if schema.needs_labels else [*self.classes, None])
        return read_arrays(x, labels[targets], True, schema)  # `NO_LABEL` indexes the final None.


def _copy_components(settings: Settings) -> dict[str, Any]:
    """Return the custom components of `settings` by name, with a copy of each module."""
    components = {name: get_custom_components()[name] for name in settings.get_custom_components()}
    return {
        name: copy.deepcopy(component) if isinstance(component, torch.nn.Module) else component
        for name, component in components.items()
    }


def _convert_to_float64(model: Model) -> Model:
    """Return a float64 copy of `model`, or `model` itself if its network requires float32."""
    try:
        network = copy.deepcopy(model.network).double()
        example = torch.zeros(2, model.features.output_size, device=model.device).double()
        with torch.no_grad():
            network(example)
    except (RuntimeError, TypeError):
        return model
    converted = type(model)(model.features, network, model.task, model.calibration, model.encoder)
    converted.dtype = torch.float64
    return converted


def _get_splits(dataset: Dataset, validation: Split | None = None) -> Splits:
    return Splits(dataset.main, validation, None, dataset.unlabelled)


def _get_progress(step: int) -> Progress:
    """Keep a stream's end ahead by the square root of `step`, so that its rate decays slowly."""
    return Progress(step, step + 50 + round(10 * math.sqrt(step)))


def _concatenate_chunks(chunks: Sequence[Any]) -> Any:
    """Return a copy of `chunks`, concatenated."""
    if isinstance(chunks[0], Table) or is_frame(chunks[0]):
        return concatenate_tables(
            [chunk if isinstance(chunk, Table) else Table.from_frame(chunk) for chunk in chunks]
        )
    return concatenate_rows(chunks)
