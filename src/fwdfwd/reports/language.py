"""The figure and the samples of a language model."""

from matplotlib.figure import Figure

from fwdfwd.core.escaping import escape_controls
from fwdfwd.reports.content import Table
from fwdfwd.reports.inspection import Inspection, NotApplicable, Subject
from fwdfwd.reports.learning import plot_layer_bars
from fwdfwd.reports.style import add_legend, use_report_style
from fwdfwd.runs.records import LOSS
from fwdfwd.runs.run import Run

SAMPLE_LENGTH = 300
SAMPLE_TEMPERATURES = 0.5, 0.8, 1.0


@use_report_style
def block_losses(run: Subject) -> Figure:
    """Plot each block's test loss by its own scores, and that of the whole language model."""
    summary = Inspection.from_subject(run).run.summary
    if not (summary and summary.test_loss is not None and len(summary.layer_losses) > 1):
        raise NotApplicable("This needs a finished language model with several local blocks.")
    figure, axes = plot_layer_bars(summary.layer_losses, LOSS.format_label("test"), "%.3f")
    label = f"network: {summary.test_loss:.3f}"
    axes.axhline(summary.test_loss, color="black", linestyle="--", linewidth=1, label=label)
    axes.set_xlabel("block")
    add_legend(figure, axes)
    return figure


def build_sample_table(run: Run) -> Table:
    """Return a generated text at each of several temperatures."""
    texts = (
        run.generate_text(length=SAMPLE_LENGTH, temperature=temperature, seed=index)
        for index, temperature in enumerate(SAMPLE_TEMPERATURES)
    )
    rows = list(zip(SAMPLE_TEMPERATURES, map(escape_controls, texts), strict=True))
    return Table(["Temperature", "Text"], rows)
