"""Figures of a run's training history, and of its layers' outputs on the test rows."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fwdfwd.data.dataset import Array
from fwdfwd.data.readers.sources import Source
from fwdfwd.reports.inspection import (
    Inspection,
    NotApplicable,
    Subject,
    get_distinct_names,
    select_evenly_spaced,
)
from fwdfwd.reports.style import (
    BLUE,
    MARKERS,
    ORANGE,
    SEQUENTIAL_COLORMAP,
    SKY_BLUE,
    add_legend,
    create_figure,
    create_plot,
    escape_label,
    plot_by_epoch,
    use_report_style,
)
from fwdfwd.reports.terminology import get_mode_name, get_score_name
from fwdfwd.runs.records import ERROR, get_metric

MAX_PLOTTED_LAYERS = 8
MAX_CLASSES = 16


@use_report_style
def learning_curves(*subjects: Subject | Sequence[Subject]) -> Figure:
    """Plot the validation error, or a language model's loss, after each epoch of some runs."""
    groups: Any = (s if isinstance(s, list | tuple) else [s] for s in subjects)
    runs = [Inspection.from_subject(subject).run for group in groups for subject in group]
    names = get_distinct_names([run.path for run in runs])
    metric = next((get_metric(run.history[-1]) for run in runs if run.history), ERROR)
    figure, axes = create_plot("epoch", metric.format_label("validation"))
    for run, name, marker in zip(runs, names, cycle(MARKERS)):
        errors = [metric.get_value(epoch, "validation") for epoch in run.history]
        if errors and None not in errors:
            plot_by_epoch(axes, errors, escape_label(name, 44), marker)
    if not axes.lines:
        raise NotApplicable("There was no validation split.")
    if metric is ERROR:
        axes.set_ylim(bottom=0)
    if len(runs) > 1:
        add_legend(figure, axes)
    return figure


@use_report_style
def losses(run: Subject) -> Figure:
    """Plot the mean of each training loss over each epoch."""
    inspection = Inspection.from_subject(run)
    if not inspection.run.history:
        raise NotApplicable("The run has no history.")
    values = np.array([epoch.losses for epoch in inspection.run.history])
    names = inspection.method.get_loss_names(values.shape[1])
    return _plot_series(values, names, "training loss (nats)")


@use_report_style
def layer_curves(run: Subject) -> Figure:
    """Plot each layer's validation error or loss after each epoch, by its own scores."""
    history = Inspection.from_subject(run).run.history
    errors = [epoch.layer_errors or epoch.layer_losses for epoch in history]
    if not errors or min(map(len, errors)) < 2:
        raise NotApplicable("This needs several layers that each classify, and a validation split.")
    names = [f"layer {index + 1}" for index in range(len(errors[0]))]
    return _plot_series(np.array(errors), names, get_metric(history[-1]).format_label("validation"))


@use_report_style
def layer_errors(run: Subject) -> Figure:
    """Plot each layer's test error by its own scores, and that of the whole network."""
    run = Inspection.from_subject(run).run
    summary = run.summary
    if not (summary and len(summary.layers) > 1):
        raise NotApplicable(
            "This needs a finished run with several layers that each classify, and a test split."
        )
    errors = [layer.error for layer in summary.layers]
    figure, axes = plot_layer_bars(errors, "test error (%)", "%.2f")
    for (mode, error), style in zip(summary.test_errors.items(), ["--", ":"], strict=False):
        label = f"network by {get_mode_name(run.settings, mode)}: {error:.2f}"
        axes.axhline(error, color="black", linestyle=style, linewidth=1, label=label)
    add_legend(figure, axes)
    return figure


@use_report_style
def dead_units(run: Subject, data: Source = None) -> Figure:
    """Plot the percentage of each layer's units that are constant over a sample of test rows."""
    percentages = Inspection.from_subject(run, data).probe.dead_percentages
    figure, axes = plot_layer_bars(percentages, "dead units (%)", "%.1f")
    axes.set_ylim(0, max(10, 1.15 * max(percentages)))
    return figure


@use_report_style
def goodness(run: Subject, data: Source = None) -> Figure:
    """Plot histograms of each layer's goodness, or head's score, for positives and negatives."""
    inspection = Inspection.from_subject(run, data)
    settings = inspection.run.settings
    positive = inspection.probe.positive_scores
    negative = inspection.probe.negative_scores
    if positive is None or negative is None:
        raise NotApplicable(f"The {settings.method} method has no goodness.")
    thresholds = inspection.method.get_thresholds(len(inspection.run.history) / settings.epochs)
    x_label = get_score_name(settings)
    if getattr(settings, "goodness", None) == "mean-square":
        x_label += " (mean h²)"
    indices = select_evenly_spaced(len(positive), MAX_PLOTTED_LAYERS)
    column_count = min(2, len(indices))
    row_count = math.ceil(len(indices) / column_count)
    figure = create_figure(max(3.0, 1.5 * row_count + 0.3))
    for number, index in enumerate(indices, 1):
        axes = figure.add_subplot(row_count, column_count, number, title=f"layer {index + 1}")
        _plot_score_histograms(axes, positive[index].numpy(), negative[index].numpy())
        if thresholds:
            axes.axvline(
                thresholds[index], color="black", linestyle="--", linewidth=1, label="threshold"
            )
        if number > len(indices) - column_count:
            axes.set_xlabel(x_label)
        if (number - 1) % column_count == 0:
            axes.set_ylabel("rows (%)")
    add_legend(figure, axes)
    return figure


@use_report_style
def confusion(run: Subject, data: Source = None) -> Figure:
    """Plot the confusion matrix. With over 16 classes, it shows those with the most errors."""
    inspection = Inspection.from_subject(run, data)
    labels = inspection.true_labels
    predictions = inspection.probabilities.argmax(1)
    classes = inspection.run.classes
    is_wrong = labels != predictions
    confused = np.concatenate([labels[is_wrong], predictions[is_wrong]])
    error_counts = np.bincount(confused, minlength=len(classes))
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CLASSES])
    counts = (labels[:, None] == indices).T.astype(int) @ (predictions[:, None] == indices)
    percentages = 100 * counts / np.bincount(labels, minlength=len(classes))[indices, None].clip(1)

    x_label = "predicted class"
    if len(indices) < len(classes):
        x_label += f" ({len(indices)} of {len(classes)})"
    figure, axes = create_plot(x_label, "true class", 4.2 if len(indices) > 4 else 3.2)
    image = axes.imshow(percentages, cmap=SEQUENTIAL_COLORMAP, vmin=0, vmax=100)
    figure.colorbar(image, label="share of the true class (%)", shrink=0.7)
    tick_labels = [escape_label(name, 16) for name in classes[indices]]
    tick_options: dict[str, Any] = {}
    if max(map(len, tick_labels)) * len(tick_labels) > 30:
        tick_options = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(indices)), tick_labels, **tick_options)
    axes.set_yticks(range(len(indices)), [escape_label(name, 20) for name in classes[indices]])
    size = min(10, 75 / len(indices))
    for row, column in zip(*counts.nonzero(), strict=True):
        color = "white" if percentages[row, column] > 55 else "black"
        text = str(counts[row, column])
        axes.text(column, row, text, color=color, ha="center", va="center", size=size)
    return figure


def _plot_series(values: Array, names: list[str], y_label: str) -> Figure:
    """Plot each column of `values` (epochs, series) under its name."""
    figure, axes = create_plot("epoch", y_label)
    indices = select_evenly_spaced(values.shape[1], MAX_PLOTTED_LAYERS)
    for marker, index in zip(MARKERS, indices, strict=False):
        plot_by_epoch(axes, values[:, index], names[index], marker)
    axes.set_ylim(bottom=min(0, values.min()))  # A custom method's loss can be negative.
    add_legend(figure, axes)
    return figure


def _plot_score_histograms(axes: Axes, positive: Array, negative: Array) -> None:
    low, high = np.quantile([positive, negative], [0.002, 0.998])
    bins = np.linspace(low, max(high, low + 0.001 * abs(low) + 1e-6), 40)
    for values, color, name in (positive, BLUE, "positive"), (negative, ORANGE, "negative"):
        counts, _ = np.histogram(values.clip(bins[0], bins[-1]), bins)
        axes.stairs(100 * counts / len(values), bins, fill=True, alpha=0.6, color=color, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(4))


def plot_layer_bars(values: list[float], y_label: str, value_format: str) -> tuple[Figure, Axes]:
    """Plot one value for each layer, labelled in `value_format`."""
    figure, axes = create_plot("layer", y_label)
    bars = axes.bar(range(1, len(values) + 1), values, width=0.6, color=SKY_BLUE)
    if len(values) <= MAX_PLOTTED_LAYERS:
        axes.bar_label(bars, fmt=value_format, padding=2)
    axes.set_xticks(select_evenly_spaced(len(values), MAX_PLOTTED_LAYERS) + 1)
    axes.set_xlim(0.2, len(values) + 0.8)
    axes.margins(y=0.15)
    return figure, axes
