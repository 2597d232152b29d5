"""Tables of example rows, for data that cannot be drawn as images."""

import numpy as np
from torch import Tensor

from fwdfwd.data.dataset import Split
from fwdfwd.data.rows import Frame, is_sparse_matrix
from fwdfwd.reports import images
from fwdfwd.reports.content import Table
from fwdfwd.reports.inspection import (
    Inspection,
    NotApplicable,
)
from fwdfwd.reports.terminology import get_score_name

MAX_EXCERPT_LENGTH = 280  # In characters of a text or a table's row.
MAX_LISTED_MISTAKES = 8


def build_mistake_table(inspection: Inspection, include_contents: bool) -> Table:
    mistakes = inspection.find_mistakes(MAX_LISTED_MISTAKES)
    if not mistakes:
        raise NotApplicable("There are no mistakes.")
    rows = [
        [inspection.row_numbers[index], true_class, f"{predicted_class} ({probability:.0%})"]
        for index, true_class, predicted_class, probability in mistakes
    ]
    table = Table(["Row", "True", "Predicted"], rows)
    indices = [mistake.row_index for mistake in mistakes]
    return _append_contents(table, inspection.rows, indices) if include_contents else table


def build_sample_table(inspection: Inspection, include_contents: bool) -> Table:
    probe = inspection.probe
    positive, negative = inspection.get_label_scores()
    score_name = get_score_name(inspection.run.settings)

    def format_sample(labels: Tensor, scores: Tensor, index: int) -> str:
        class_name = inspection.run.classes[labels[index]]
        return f"{class_name}, {score_name} {scores[:, index].mean():.2f}"

    indices = probe.select_examples(images.MAX_SAMPLES).tolist()
    rows = [
        [
            probe.row_numbers[index],
            format_sample(probe.true_labels, positive, index),
            format_sample(probe.wrong_labels, negative, index),
        ]
        for index in indices
    ]
    table = Table(["Row", "Positive", "Negative"], rows)
    return _append_contents(table, probe.rows, indices) if include_contents else table


def _append_contents(table: Table, split: Split, indices: list[int]) -> Table:
    """Append to each row of `table` the ID and an excerpt of the row of `split` at its index."""
    rows = [
        [*cells, "" if split.ids is None else split.ids[index], _format_excerpt(split, index)]
        for cells, index in zip(table.rows, indices, strict=True)
    ]
    return Table([*table.header, "ID", "Input"], rows)


def _format_excerpt(split: Split, index: int) -> str:
    if isinstance(split.x, Frame):
        text = ", ".join(f"{name}: {cell}" for name, cell in split.x.format_row(index).items())
    elif split.kind == "text":
        text = split.x[index]
    else:
        values = split.x[[index]].toarray() if is_sparse_matrix(split.x) else split.x[index]
        text = ", ".join(f"{value:.4g}" for value in np.ravel(values)[:MAX_EXCERPT_LENGTH])
    return text if len(text) <= MAX_EXCERPT_LENGTH else f"{text[:MAX_EXCERPT_LENGTH]}…"
