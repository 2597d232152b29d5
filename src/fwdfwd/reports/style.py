"""The Matplotlib style that every figure shares."""

import functools
import io
import math
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

Arguments = ParamSpec("Arguments")

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ as well.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY_BLUE = "#56b4e9"
RED = "#d55e00"
COLORS = [BLUE, ORANGE, GREEN, PINK, SKY_BLUE, RED, "#000000", "#888888"]
MARKERS = "os^Dv<>P"
DIVERGING_COLORMAP = "PuOr_r"
SEQUENTIAL_COLORMAP = "Blues"
FIGURE_WIDTH = 4.8  # Inches. At a phone's width the text is still about ten pixels high.

FIGURE_SIGNATURE = "fwdfwd report"  # In the metadata. A later report may replace such a file.

STYLE = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.labelsize": 10,
    "font.size": 10,
    "image.interpolation": "nearest",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
    "text.usetex": False,
}


def use_report_style(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Decorate `draw` to use `STYLE`, and to restore the caller's Matplotlib settings."""

    @functools.wraps(draw)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure:
        with mpl.rc_context(STYLE):  # type: ignore[arg-type]
            return draw(*arguments, **options)

    return wrapper


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_svg_(self) -> str:
        return render_figure(self, "svg").decode()


def create_figure(height: float = 3.2) -> Figure:
    """Return an empty figure that is `height` inches high."""
    return NotebookFigure((FIGURE_WIDTH, height))


def create_plot(x_label: str, y_label: str, height: float = 3.2) -> tuple[Figure, Axes]:
    """Return a figure with one labelled plot, and its axes."""
    figure = create_figure(height)
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def plot_by_epoch(
    axes: Axes, values: Any, label: str, marker: str, max_markers: int = 20
) -> Line2D:
    """Plot `values` (epochs,) against the epoch numbers from 1, and return the line."""
    epochs = range(1, len(values) + 1)
    interval = 1 + len(values) // max_markers
    (line,) = axes.plot(epochs, values, marker=marker, markevery=interval, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return line


def add_legend(figure: Figure, axes: Axes, title: str | None = None) -> None:
    """Add the legend of `axes` below the plot, and increase the figure's height to fit it."""
    handles, labels = axes.get_legend_handles_labels()
    column_count = max(1, min(len(labels), 56 // (7 + max(map(len, labels), default=0))))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, title=title)
    row_count = math.ceil(len(labels) / column_count) + (1 if title else 0)
    figure.set_figheight(figure.get_figheight() + 0.2 * row_count)


def escape_label(value: object, max_length: int = 16) -> str:
    """Truncate and escape a user's text, so that Matplotlib shows it literally."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    if len(text) > max_length:
        text = f"{text[: max_length - 1]}…"
    if text.startswith("_"):  # A legend omits such labels.
        text = f" {text}"
    return text.replace("$", r"\$")


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as "png" or "svg". An SVG keeps its text, and uses the reader's fonts."""
    options = {"svg.fonttype": "none", "svg.hashsalt": "fwdfwd"}
    metadata: dict[str, str | None] = {"Creator": FIGURE_SIGNATURE}
    stream = io.BytesIO()
    with mpl.rc_context(STYLE | options), warnings.catch_warnings():  # type: ignore[arg-type]
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            metadata["Date"] = None
        figure.savefig(stream, format=file_format, dpi=150, metadata=metadata)
    return stream.getvalue()
