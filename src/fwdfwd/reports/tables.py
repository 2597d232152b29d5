"""The figures of a regression, and the importances of a table's columns."""

import numpy as np
from matplotlib.figure import Figure

from fwdfwd.data.readers.sources import Source
from fwdfwd.model.importance import MAX_COLUMNS, compute_importances, supports_importances
from fwdfwd.reports.inspection import Inspection, NotApplicable, Subject, select_evenly_spaced
from fwdfwd.reports.style import BLUE, create_figure, create_plot, escape_label, use_report_style

MAX_POINTS = 2000
MAX_TARGETS = 4
MAX_BARS = 20


@use_report_style
def predicted_against_true(run: Subject, data: Source = None) -> Figure:
    """Plot a regression's predictions against the true values of the test rows."""
    inspection = Inspection.from_subject(run, data)
    bins = inspection.run.model.task.bins[:MAX_TARGETS]
    if not bins:
        raise NotApplicable("This run is not a regression.")
    split = inspection.test_split
    rows = split.take(select_evenly_spaced(len(split), MAX_POINTS))
    predictions = inspection.run.model.predict(rows).reshape(len(rows), -1)
    figure = create_figure(3.6 * len(bins))
    for index, axes in enumerate(figure.subplots(len(bins), squeeze=False)[:, 0]):
        true_values = rows.labels[:, index]
        name = escape_label(bins[index].name, 30)
        points = true_values, predictions[:, index]
        axes.scatter(*points, s=8, color=BLUE, alpha=0.4, linewidths=0, rasterized=True)
        limits = [np.min(points), np.max(points)]
        axes.plot(limits, limits, color="black", linestyle="--", linewidth=1)
        axes.set(xlabel=f"true {name}", ylabel=f"predicted {name}")
        axes.locator_params(nbins=5)
    return figure


@use_report_style
def importances(run: Subject, data: Source = None) -> Figure:
    """Plot how much the test loss rises when each column is shuffled, for the top columns."""
    inspection = Inspection.from_subject(run, data)
    model = inspection.run.model
    rows = inspection.test_split
    if not (model.task.output_size and supports_importances(rows)):
        raise NotApplicable(f"This needs a table with a target, and up to {MAX_COLUMNS} columns.")
    items = list(compute_importances(model, rows).items())[:MAX_BARS]
    label = "rise in RMSE" if model.task.bins else "rise in log-loss (nats)"
    label += " (standard deviations)" if len(model.task.bins) > 1 else ""
    figure, axes = create_plot(label, "", 0.9 + 0.22 * len(items))
    axes.barh(range(len(items)), [value for _, value in items], color=BLUE)
    axes.set_yticks(range(len(items)), [escape_label(name, 24) for name, _ in items])
    axes.invert_yaxis()
    return figure
