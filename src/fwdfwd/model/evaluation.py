"""Measurements of a model on labelled rows: its errors and its calibration."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Array, Split
from fwdfwd.model.calibration import Calibration, Exit, fit_scale
from fwdfwd.model.early_exit import MIN_EXIT_ROWS, average_layer_scores, fit_margins
from fwdfwd.model.model import Chunking, Model
from fwdfwd.model.probability_metrics import compute_probability_metrics
from fwdfwd.model.regression import RegressionModel
from fwdfwd.nn.networks import Inference, LayerChoice

log = logging.getLogger(__name__)

CLASS_METRICS = (
    "balanced_accuracy",
    "recall",
    "precision_by_class",
    "majority_class",
    "baseline_error",
    "baseline_log_loss",
)
MAX_PROBABILITY_SCORES = 1 << 25
MAX_CALIBRATION_SCORES = 1 << 21


@dataclass(frozen=True)
class LayerReport:
    """A layer's error by its own scores, and its mean score for true and for wrong labels."""

    error: float
    positive_goodness: float
    negative_goodness: float


@dataclass(frozen=True)
class Evaluation:
    """`error` is by the mode named in `inference`, and `errors` by every mode, in percent.

    `balanced_accuracy` is the mean of each class's `recall`. `baseline_error` is that of always
    predicting `majority_class`, the most frequent in these rows. Rows that the run was trained or
    validated on count only in `training_rows` and `training_error`, unless there are no others.

    `precision_by_class` has the classes that were predicted. `auc` and `log_loss` are None with
    early exit, or if rows × classes exceeds `MAX_PROBABILITY_SCORES`. `baseline_log_loss` is that
    of always predicting these rows' class frequencies.
    """

    error: float
    rows: int
    inference: Inference
    errors: dict[Inference, float]
    layers: list[LayerReport]
    balanced_accuracy: float
    recall: dict[str, float]
    majority_class: str
    baseline_error: float
    precision_by_class: dict[str, float]
    baseline_log_loss: float
    auc: float | None = None
    log_loss: float | None = None
    training_rows: int = 0
    training_error: float | None = None

    def with_training_rows(self, seen: "Evaluation") -> "Evaluation":
        return replace(self, training_rows=seen.rows, training_error=seen.error)


def evaluate_model(model: Model, split: Split, **options: Any) -> Any:
    """Return an `Evaluation` or a `RegressionEvaluation`, with the `options` of `evaluate`."""
    if isinstance(model, RegressionModel):
        return model.evaluate(split, **options)
    return evaluate(model, split, **options)


def evaluate(
    model: Model,
    split: Split,
    inference: Inference | None = None,
    voters: LayerChoice | None = None,
    early_exit: bool = False,
) -> Evaluation:
    """Measure `model` on `split` by every inference mode, and by each layer."""
    targets = model.task.encode_targets(split.labels)
    mode = model.make_scorer(inference, voters, early_exit)[1].mode
    unknown_labels = split.labels[targets.numpy() < 0]
    if len(unknown_labels):
        log.info(
            "Rows with a label that training never saw, such as %r, which count as errors: %d.",
            unknown_labels[0].item(),
            len(unknown_labels),
        )
    predictions: dict[Inference, Array] = {}
    layers: list[LayerReport] = []
    keeps_scores = len(split) * model.task.output_size <= MAX_PROBABILITY_SCORES and not early_exit
    reduce: Any = np.asarray if keeps_scores else lambda scores: scores.argmax(1)
    if "readout" in model.network.modes:
        scorer, chunking = model.make_scorer("readout")
        predictions["readout"] = model.map_chunks(scorer, split, chunking, reduce)
    if "goodness" in model.network.modes:
        predictions["goodness"], layers = _evaluate_layers(model, split, targets, voters, reduce)
    metrics: dict[str, Any] = {}
    if keeps_scores:
        metrics = compute_probability_metrics(torch.from_numpy(predictions[mode]), targets)
        predictions = {name: scores.argmax(1) for name, scores in predictions.items()}
    if early_exit:
        predictions["goodness"] = model.predict_indices(split, early_exit=True)
    errors = {
        name: model.task.compute_error(predicted, targets)
        for name, predicted in predictions.items()
    }
    return Evaluation(
        error=errors[mode],
        rows=len(targets),
        inference=mode,
        errors=errors,
        layers=layers,
        **metrics,
        **model.task.compute_metrics(predictions[mode], split.labels),
    )


def measure_errors(model: Model, split: Split) -> tuple[float, list[float]]:
    """Return the error by the default mode, and each layer's if the same pass gives them."""
    targets = model.task.encode_targets(split.labels)
    network = model.network
    if network.inference != "goodness":
        return model.task.compute_error(model.predict_indices(split), targets), []

    def compute_outputs(inputs: Tensor) -> Tensor:
        layer_scores = network.compute_layer_scores(inputs)
        return torch.stack([network.sum_votes(layer_scores), *layer_scores], 1)

    chunking = Chunking("goodness")
    predicted = model.map_chunks(compute_outputs, split, chunking, lambda s: s.argmax(2))
    error, *layer_errors = (model.task.compute_error(column, targets) for column in predicted.T)
    return error, layer_errors


def compute_raw_scores(model: Model, split: Split) -> tuple[Tensor, Tensor]:
    """Return uncalibrated scores (rows, outputs, classes) and targets (rows,).

    The outputs are each layer's scores, and then any readout's. A large split is subsampled.
    """
    network = model.network

    def compute_outputs(inputs: Tensor) -> Tensor:
        outputs = []
        if "goodness" in network.modes:
            outputs.append(network.compute_layer_scores(inputs).float())
        if "readout" in network.modes:
            outputs.append(network.compute_readout_scores(inputs)[None].float())
        return torch.cat(outputs).transpose(0, 1)

    split = split.subsample(max(1000, MAX_CALIBRATION_SCORES // network.output_size))
    scores = model.map_chunks(compute_outputs, split, Chunking(network.modes[-1]))
    return torch.from_numpy(scores), model.task.encode_targets(split.labels)


def fit_calibration(
    model: Model, scores: Tensor, targets: Tensor, class_weights: Tensor | None, prior: Calibration
) -> Calibration:
    """Fit each mode's scale, and the early-exit margins, on held-out rows.

    Args:
        model: The trained model.
        scores: The scores from `compute_raw_scores`.
        targets: The targets from it.
        class_weights: The sampling weights of training, (classes,).
        prior: The training scales. It is returned if no row has a known, weighted class.
    """
    weights = (targets >= 0) * (1.0 if class_weights is None else class_weights[targets])
    is_used = weights > 0
    if not is_used.any():
        return prior
    network = model.network
    scales: dict[Inference, float] = {}
    exits = None

    def fit_mode(values: Tensor, mode: Inference) -> float:
        return fit_scale(values[is_used], targets[is_used], weights[is_used], prior.scales[mode])

    def fit_depth(depth: int) -> float:
        return fit_mode(average_layer_scores(network, list(layer_scores[:depth])), "goodness")

    if "readout" in network.modes:
        scales["readout"] = fit_mode(scores[:, -1], "readout")
    if "goodness" in network.modes:
        layer_scores = scores.transpose(0, 1)[: len(network.layers)]
        scales["goodness"] = fit_depth(len(layer_scores))
        if len(scores) >= MIN_EXIT_ROWS and network.supports_early_exit:
            margins = fit_margins(network, layer_scores)
            exits = [Exit(margin, fit_depth(depth)) for depth, margin in enumerate(margins, 1)]
    return Calibration(scales, exits)


def _evaluate_layers(
    model: Model,
    split: Split,
    targets: Tensor,
    voters: LayerChoice | None,
    reduce: Callable[[Array], Array],
) -> tuple[Array, list[LayerReport]]:
    """Return the result of `reduce` for the voters' logits, and a report on each layer."""
    scale = model.calibration.scales["goodness"] / len(model.network.get_voting_layers(voters))
    statistics: list[Tensor] = []
    start = 0

    def compute_votes(inputs: Tensor) -> Tensor:
        nonlocal start
        layer_scores = model.network.compute_layer_scores(inputs)
        chunk_targets = targets[start : start + len(inputs)]
        statistics.append(_compute_row_statistics(layer_scores.cpu(), chunk_targets))
        start += len(inputs)
        return scale * model.network.sum_votes(layer_scores, voters)

    predicted = model.map_chunks(compute_votes, split, Chunking("goodness"), reduce)
    return predicted, [LayerReport(*means) for means in torch.cat(statistics, 1).mean(1).tolist()]


def _compute_row_statistics(layer_scores: Tensor, targets: Tensor) -> Tensor:
    """Reduce (layers, rows, classes) to each row's term in a `LayerReport`, (layers, rows, 3)."""
    is_true = torch.arange(layer_scores.shape[2]) == targets[:, None]
    errors = 100 * (layer_scores.argmax(2) != targets).double()
    positive = (layer_scores * is_true).sum(2)
    negative = (layer_scores.sum(2) - positive) / (~is_true).sum(1)
    return torch.stack([errors, positive, negative], 2)
