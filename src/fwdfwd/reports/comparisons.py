"""Figures that compare a sweep's cells. Points are means over seeds, and bars one deviation."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fwdfwd.reports.inspection import NotApplicable
from fwdfwd.reports.style import (
    MARKERS,
    SEQUENTIAL_COLORMAP,
    add_legend,
    create_plot,
    escape_label,
    plot_by_epoch,
    use_report_style,
)
from fwdfwd.sweeps.measures import MEASURES, list_measures
from fwdfwd.sweeps.results import (
    Cell,
    Sweep,
    format_value,
    get_common_metric,
    sort_cells,
)

MEASURE_LABELS = {
    key: measure.title[0].lower() + measure.title[1:] for key, measure in MEASURES.items()
} | {"train_seconds": "training time (s)"}
MAX_LINES = 6
MAX_VALUES = 24
MAX_SERIES = 12

Series = dict[str, dict[str, Cell]]
"""Cells by the name of their series, and then by their value of the plotted setting."""


@use_report_style
def by_setting(cells: Sweep | Sequence[Cell], measure: str | None = None) -> Figure:
    """Plot a measure against the setting with the most values, with a series for the others.

    Args:
        cells: A sweep with one grid, or the cells of a grid.
        measure: "validation_error", "test_error", "epochs_to_converge" or "train_seconds". A
            language model has "validation_bits_per_byte", "validation_loss" and "test_loss". The
            default is the one that ranks the cells.
    """
    cells = _get_finished_cells(cells)
    measure = measure or list_measures(get_common_metric(cells))[0]
    values_by_key = {
        key: list(dict.fromkeys(format_value(cell.values[key]) for cell in cells))
        for key in cells[0].values
    }
    if not values_by_key:
        raise NotApplicable("No setting was varied.")
    key = max(values_by_key, key=lambda name: len(values_by_key[name]))
    values = values_by_key[key]
    other_keys = [name for name in values_by_key if name != key]
    legend_title = ", ".join(other_keys)
    series: Series = {}
    for cell in cells:
        name = ", ".join(format_value(cell.values[other_key]) for other_key in other_keys)
        series.setdefault(name, {})[format_value(cell.values[key])] = cell
    if len(series) > MAX_SERIES or len(values) > MAX_VALUES:
        best_cells = {cell.label: cell for cell in sort_cells(cells)[:MAX_SERIES]}
        return _plot_dots({"": best_cells}, list(best_cells), "best cells", "", measure)
    if len(series) <= MAX_LINES and all(type(c.values[key]) in (int, float) for c in cells):
        return _plot_lines(series, key, legend_title, measure)
    plot = _plot_dots if len(series) <= 3 else _plot_heat_map
    return plot(series, values, key, legend_title, measure)


@use_report_style
def cell_curves(cells: Sweep | Sequence[Cell]) -> Figure:
    """Plot the mean validation error after each epoch, for the six best cells."""
    best_cells = sort_cells(_get_finished_cells(cells))[:MAX_LINES]
    figure, axes = create_plot("epoch", get_common_metric(best_cells).format_label("validation"))
    for marker, cell in zip(MARKERS, best_cells, strict=False):
        curve = np.mean([run.curve for run in cell.runs if run.curve], 0)
        label = ", ".join(map(format_value, cell.values.values())) or cell.grid
        plot_by_epoch(axes, curve, escape_label(label, 48), marker)
    _select_scale(axes, "y", np.concatenate([line.get_ydata() for line in axes.lines]))
    if best_cells[0].values:
        add_legend(figure, axes, escape_label(", ".join(best_cells[0].values), 50))
    return figure


@use_report_style
def plot_test_curves(cells: Sequence[Cell]) -> Figure:
    """Plot each cell's mean test error by epoch, over the authors' logged curve if it has one."""
    cells = [cell for cell in cells if any(run.test_curve for run in cell.runs)]
    if not cells:
        raise NotApplicable("No run recorded its test error by epoch.")
    figure, axes = create_plot("epoch", MEASURE_LABELS["test_error"])
    has_several_grids = len({cell.grid for cell in cells}) > 1
    for marker, cell in zip(MARKERS, cells, strict=False):
        curve = np.mean([run.test_curve for run in cell.runs if run.test_curve], 0)
        prefix = [cell.grid.partition(": ")[2]] if has_several_grids else []
        label = escape_label(", ".join([*prefix, *map(format_value, cell.values.values())]), 48)
        line = plot_by_epoch(axes, curve, label, marker, max_markers=13)
        if cell.logged_curve:
            epochs = range(1, len(cell.logged_curve) + 1)
            axes.plot(epochs, cell.logged_curve, "--", color=line.get_color(), alpha=0.6, zorder=1)
    _select_scale(axes, "y", np.concatenate([line.get_ydata() for line in axes.lines]), 3)
    if any(cell.logged_curve for cell in cells):
        axes.plot([], [], "--", color="grey", label="the authors' logs")
    keys = dict.fromkeys(key for cell in cells for key in cell.values)
    add_legend(figure, axes, None if has_several_grids else ", ".join(keys))
    return figure


def _get_finished_cells(cells: Sweep | Sequence[Cell]) -> list[Cell]:
    if isinstance(cells, Sweep):
        if len(cells.grids) > 1:
            raise NotApplicable("The sweep has several grids. Pass one of sweep.grids.")
        cells = cells.cells
    finished = [cell for cell in cells if any(run.summary for run in cell.runs)]
    if not finished:
        raise NotApplicable("No run finished.")
    return finished


def _plot_lines(series: Series, key: str, legend_title: str, measure: str) -> Figure:
    figure, axes = create_plot(key, MEASURE_LABELS[measure])
    all_points = []
    for marker, (name, cells) in zip(MARKERS, series.items(), strict=False):
        points = sorted((cell.values[key], *cell.spread(measure)) for cell in cells.values())
        all_points += points
        values, means, deviations = zip(*points, strict=True)
        label = escape_label(name, 40)
        axes.errorbar(values, means, deviations, marker=marker, capsize=2, label=label)
    values, means, _ = zip(*all_points, strict=True)
    _select_scale(axes, "x", values)
    _select_scale(axes, "y", means)
    if legend_title:
        add_legend(figure, axes, legend_title)
    return figure


def _plot_dots(
    series: Series, values: list[str], key: str, legend_title: str, measure: str
) -> Figure:
    figure, axes = create_plot(MEASURE_LABELS[measure], key, 1.2 + 0.35 * max(3, len(values)))
    all_means: list[float] = []
    for index, (name, cells) in enumerate(series.items()):
        offset = 0.2 * (index - (len(series) - 1) / 2)
        positions = [values.index(value) + offset for value in cells]
        means, deviations = zip(*(cell.spread(measure) for cell in cells.values()), strict=True)
        label = escape_label(name, 40)
        axes.errorbar(means, positions, xerr=deviations, fmt=MARKERS[index], capsize=2, label=label)
        all_means += means
    wrapper = textwrap.TextWrapper(20, break_long_words=False, break_on_hyphens=False)
    tick_labels = [wrapper.fill(escape_label(value, 60)) for value in values]
    axes.set_yticks(range(len(values)), tick_labels, size=9)
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.grid(axis="x", color="#e5e5e5")
    _select_scale(axes, "x", all_means)
    if legend_title:
        add_legend(figure, axes, legend_title)
    return figure


def _plot_heat_map(
    series: Series, values: list[str], key: str, x_label: str, measure: str
) -> Figure:
    figure, axes = create_plot(x_label, key, 1.6 + 0.28 * len(values))
    means = np.full((len(values), len(series)), np.nan)
    for column, cells in enumerate(series.values()):
        for value, cell in cells.items():
            means[values.index(value), column] = cell.spread(measure).mean
    minimum = max(0.01, np.nanmin(means))
    norm = LogNorm(minimum, max(0.02, 1.01 * np.nanmax(means)), clip=True)
    image = axes.imshow(means, SEQUENTIAL_COLORMAP, norm, aspect="auto")
    colorbar = figure.colorbar(image, label=MEASURE_LABELS[measure])
    _set_decimal_log_ticks(colorbar.ax.yaxis, np.nanmax(means) / minimum)
    column_labels = [escape_label(name, 24).replace(", ", "\n") for name in series]
    axes.set_xticks(range(len(series)), column_labels, size=8)
    axes.set_yticks(range(len(values)), [escape_label(value, 20) for value in values])
    for row, column in np.argwhere(~np.isnan(means)):
        mean = means[row, column]
        color = "white" if norm(mean) > 0.55 else "black"
        axes.text(column, row, f"{mean:.3g}", color=color, ha="center", va="center", size=8)
    return figure


def _select_scale(axes: Axes, axis_name: str, values: Any, min_ratio: float = 8) -> None:
    """Use a log scale if `values` are positive, and span a factor of at least `min_ratio`."""
    minimum = np.nanmin(values)
    if minimum > 0 and (ratio := np.nanmax(values) / minimum) >= min_ratio:
        axes.set(**{f"{axis_name}scale": "log"})
        _set_decimal_log_ticks(getattr(axes, f"{axis_name}axis"), ratio)


def _set_decimal_log_ticks(axis: Any, ratio: float) -> None:
    mantissas = (1, 1.5, 2, 3, 5, 7) if ratio < 12 else (1, 2, 5) if ratio < 200 else (1,)
    axis.set_major_locator(LogLocator(subs=mantissas))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
