"""Measurements of a run on its test rows, from which its figures are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fwdfwd import api
from fwdfwd.core import rng
from fwdfwd.core.outputs import StrPath
from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.readers.sources import Source
from fwdfwd.errors import DataError, FwdFwdError
from fwdfwd.methods import Method
from fwdfwd.nn import Dense, random_negatives
from fwdfwd.runs.run import Run
from fwdfwd.training.setup import build_method, get_model_spec

# A large split, or a split for a large network, is subsampled to stay within these limits.
MAX_ROWS = 25_000
MAX_MULTIPLICATIONS = 6e10
MAX_CHARACTERS = 1e7
MAX_PROBE_ROWS = 1000
MAX_PROBE_VALUES = 1 << 25
MIN_ROWS = 20
DEAD_UNIT_TOLERANCE = 1e-6  # Of the range of a unit's activation.


class NotApplicable(FwdFwdError):
    """A figure is undefined for this run, as goodness is for backprop."""


class MissingTestRowsError(DataError):
    """The run's test rows are unavailable. The message has no directory or cell value."""


class Probe(NamedTuple):
    """The method's diagnostics on a sample of the test rows.

    Attributes:
        rows: The sample.
        row_numbers: The number that identifies each row in a report, (rows,).
        true_labels: Class indices, (rows,).
        wrong_labels: A random other class for each row, (rows,).
        positive_scores: Goodness or a head's score, (layers, rows), if the method has either.
        negative_scores: The same for the negative samples.
        dead_percentages: The percentage of each layer's units that are constant over the rows.
        labelled_inputs: See `Diagnostics`.
    """

    rows: Split
    row_numbers: Array
    true_labels: Tensor
    wrong_labels: Tensor
    positive_scores: Tensor | None
    negative_scores: Tensor | None
    dead_percentages: list[float]
    labelled_inputs: Tensor | None

    def select_examples(self, max_count: int) -> Array:
        """Return the indices of up to `max_count` rows, each of a different class."""
        first_indices = np.unique(self.true_labels.numpy(), return_index=True)[1]
        return first_indices[select_evenly_spaced(len(first_indices), max_count)]


class Mistake(NamedTuple):
    """A misclassified row, by its index in `Inspection.rows`. `probability` is the prediction's."""

    row_index: int
    true_class: str
    predicted_class: str
    probability: float


@dataclass
class Inspection:
    """Lazily computed measurements of a run. Figures that share one read the data only once.

    Args:
        run: The run.
        data: Rows to use instead of the run's test split.
    """

    run: Run
    data: Source = None

    @classmethod
    def from_subject(cls, subject: "Subject", data: Source = None) -> "Inspection":
        """Inspect a run, or load one from its directory. An `Inspection` is returned as it is."""
        if isinstance(subject, Inspection):
            return subject
        return cls(subject if isinstance(subject, Run) else api.load(subject, device="cpu"), data)

    @cached_property
    def method(self) -> Method:
        """The run's method, for its loss names, thresholds and diagnostics.

        Building it allocates the optimizers' state, so other measurements must not use it.
        """
        settings = self.run.settings
        model = self.run.model
        return build_method(settings, model.network, get_model_spec(settings, model)).eval()

    @cached_property
    def test_split(self) -> Split:
        """The rows of `data`, or else the run's test split, if its file is unchanged.

        A run without labels reports no error, so it can also use rows that it was trained on.
        """
        manifest = self.run.manifest
        if not self.run.model.task.output_size and (self.data is not None or manifest.data):
            return self.run.read_rows(manifest.data if self.data is None else self.data)[0]
        if self.data is not None:
            return self.run.get_test_rows(self.data)
        if not (source := manifest.test or manifest.data):
            raise MissingTestRowsError("The run trained on arrays: pass them as `data`.")
        rows = self.run.get_test_rows(source)
        if rows.fingerprint != manifest.fingerprints.get("test"):
            name = Path(source).name
            raise MissingTestRowsError(f"The run had no test split, or {name} has changed since.")
        return rows

    @cached_property
    def rows(self) -> Split:
        """The test rows that are classified: those of known classes, or a sample of them."""
        network = self.run.model.network
        split = self.test_split
        multiply_count = sum(layer.multiply_count for layer in network.layers)
        row_cost = network.count_passes(network.inference) * multiply_count
        max_rows = min(MAX_ROWS, MAX_MULTIPLICATIONS / max(1, row_cost))
        if split.kind == "text":
            max_rows = min(max_rows, MAX_CHARACTERS * len(split) / (1 + sum(map(len, split.x))))
        indices = np.flatnonzero(self._encode_labels(split).numpy() >= 0)
        return split.take(indices[select_evenly_spaced(len(indices), max(MIN_ROWS, int(max_rows)))])

    @cached_property
    def row_numbers(self) -> Array:
        """The 1-based number that identifies each of `rows` in a report."""
        assert self.rows.row_numbers is not None  # `take` sets them.
        return self.rows.row_numbers

    @cached_property
    def true_labels(self) -> Array:
        """The class indices of `rows`, (rows,)."""
        self.run.model.task.require_targets()
        if not self.has_classes:
            raise NotApplicable("A regression has no classes.")
        return self._encode_labels(self.rows).numpy()

    @cached_property
    def probabilities(self) -> Array:
        """The predicted probabilities of `rows`, (rows, classes)."""
        return self.run.model.compute_probabilities(self.rows)

    def find_mistakes(self, max_count: int) -> list[Mistake]:
        """Return the wrong predictions that gave the true class the lowest probability."""
        labels = self.true_labels
        predictions = self.probabilities.argmax(1)
        classes = self.run.classes
        indices = np.flatnonzero(predictions != labels)
        order = np.argsort(self.probabilities[indices, labels[indices]], kind="stable")
        return [
            Mistake(
                row_index=index,
                true_class=str(classes[labels[index]]),
                predicted_class=str(classes[predictions[index]]),
                probability=self.probabilities[index].max(),
            )
            for index in indices[order[:max_count]].tolist()
        ]

    @cached_property
    @torch.no_grad()
    def probe(self) -> Probe:
        model = self.run.model
        network = model.network
        row_size = network.estimate_row_size(network.inference)
        max_rows = max(MIN_ROWS, min(MAX_PROBE_ROWS, MAX_PROBE_VALUES // row_size))
        indices = select_evenly_spaced(len(self.rows), max_rows)
        rows = self.rows.take(indices)
        model.check_format(rows)
        inputs = model.features(model.encode_rows(rows))
        true_labels = self._encode_labels(rows)
        generator = rng.make_generator(0, "report")
        wrong_labels = random_negatives(true_labels, max(2, network.output_size), generator)
        labels = torch.stack([true_labels, wrong_labels]).to(model.device)
        diagnostics = self.method.compute_diagnostics(inputs, labels)
        scores = diagnostics.goodness
        return Probe(
            rows=rows,
            row_numbers=self.row_numbers[indices],
            true_labels=true_labels,
            wrong_labels=wrong_labels,
            positive_scores=None if scores is None else scores[:, 0].float().cpu(),
            negative_scores=None if scores is None else scores[:, 1].float().cpu(),
            dead_percentages=[
                _compute_dead_percentage(layer.split_units(activations))
                for layer, activations in zip(network.layers, diagnostics.activations, strict=True)
            ],
            labelled_inputs=diagnostics.labelled_inputs,
        )

    def get_label_scores(self) -> tuple[Tensor, Tensor]:
        """Return the probe's scores for the true and for the wrong labels, each (layers, rows)."""
        settings = self.run.settings
        positive = self.probe.positive_scores
        negative = self.probe.negative_scores
        if self.run.model.task.bins:
            raise NotApplicable("A regression has no true and wrong labels.")
        if positive is None or negative is None or not settings.needs_labels:
            raise NotApplicable(f"The layers of the {settings.method} method do not score labels.")
        return positive, negative

    @property
    def has_classes(self) -> bool:
        return bool(len(self.run.classes))

    @property
    def has_images(self) -> bool:
        model = self.run.model
        return not model.encoder and sum(size > 1 for size in model.shape) in (2, 3)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of a row, without axes of size 1."""
        if not self.has_images:
            raise NotApplicable("The data is not images.")
        return tuple(size for size in self.run.model.shape if size > 1)

    def _encode_labels(self, rows: Split) -> Tensor:
        if not self.has_classes:
            return torch.zeros(len(rows), dtype=torch.int64)
        return self.run.model.task.encode_targets(rows.labels)


Subject = Run | StrPath | Inspection


class WeightSummary(NamedTuple):
    minimum: float
    maximum: float
    mean: float
    variance: float


def summarise_weights(run: Run) -> list[WeightSummary]:
    """Return statistics of each layer in `get_layer_weights`."""
    weights = get_layer_weights(run).values()
    return [WeightSummary(*map(float, (w.min(), w.max(), w.mean(), w.var()))) for w in weights]


def get_layer_weights(run: Run) -> dict[int, Tensor]:
    """Return the flattened hidden weights of each layer that has any, by its number from 1."""
    return {
        number: torch.cat([weight.detach().flatten() for weight in weights])
        for number, layer in enumerate(run.model.network.layers, 1)
        if (weights := layer.get_hidden_weights())
    }


def get_first_dense_layer(run: Run) -> Dense:
    """Return the first layer, or raise `NotApplicable` if it has no single weight matrix."""
    layer = run.model.network.layers[0]
    if not isinstance(layer, Dense):
        raise NotApplicable("The first layer is a block, which has no single weight matrix.")
    return layer


def get_label_input_mask(run: Run) -> Tensor:
    """Return whether each input of the first layer holds the label, (inputs,)."""
    mask = torch.zeros(len(get_first_dense_layer(run).weight), dtype=torch.bool)
    mask[list(run.model.network.get_label_inputs())] = True
    return mask


def select_evenly_spaced(length: int, max_count: int) -> Array:
    """Return all indices below `length`, or `max_count` evenly spaced ones."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)


def get_distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest suffixes of `paths` that distinguish them."""
    segments = [path.resolve().parts for path in paths]
    depth = next(n for n in count(1) if len({s[-n:] for s in segments}) == len(set(segments)))
    return ["/".join(path_segments[-depth:]) for path_segments in segments]


def _compute_dead_percentage(activations: Tensor) -> float:
    """Return the percentage of the columns of `activations` (samples, units) that are constant."""
    minimum, maximum = activations.float().aminmax(dim=0)
    return 100 * float((maximum - minimum < DEAD_UNIT_TOLERANCE).float().mean())
