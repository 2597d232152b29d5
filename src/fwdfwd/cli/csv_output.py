"""Writes predictions and features as CSV."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from fwdfwd.data.csv_writer import escape_formula

if TYPE_CHECKING:
    from fwdfwd.runs.predictions import Embedding, Estimates, Predictions


def write_predictions(
    predictions: "Predictions", class_names: Sequence[object], all_classes: bool, stream: TextIO
) -> None:
    """Write each row's class and its probability, that of every class if requested, and its ID."""
    probabilities = predictions.probabilities
    escaped_names = [escape_formula(name) for name in class_names]
    columns = {
        "prediction": map(escaped_names.__getitem__, probabilities.argmax(1)),
        "probability": map(_format_probability, probabilities.max(1)),
    }
    for index, name in enumerate(class_names if all_classes else ()):
        columns[f"probability_{name}"] = map(_format_probability, probabilities[:, index])
    _write_csv(list(columns), zip(*columns.values(), strict=True), predictions.ids, stream)


def write_estimates(estimates: "Estimates", target_names: Sequence[str], stream: TextIO) -> None:
    """Write each row's predictions, any bounds, and its ID. Several targets add their names."""
    arrays = {"prediction": estimates.values, "low": estimates.low, "high": estimates.high}
    columns = {}
    for index, target_name in enumerate(target_names):
        suffix = f"_{target_name}" if len(target_names) > 1 else ""
        for name, array in arrays.items():
            if array is not None:
                columns[name + suffix] = array.reshape(len(array), -1)[:, index].tolist()
    _write_csv(list(columns), zip(*columns.values(), strict=True), estimates.ids, stream)


def write_features(embedding: "Embedding", stream: TextIO) -> None:
    """Write each row's features and its ID."""
    names = [f"feature_{number}" for number in range(1, embedding.features.shape[1] + 1)]
    row_format = " ".join(["%.6g"] * len(names))  # This is much faster than a format per value.
    rows = ((row_format % tuple(row.tolist())).split() for row in embedding.features)
    _write_csv(names, rows, embedding.ids, stream)


def _write_csv(
    names: list[str], rows: Iterable[Iterable[Any]], ids: Mapping[str, Any], stream: TextIO
) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(escape_formula, names + [f"{n}_id" if n in names else n for n in ids]))
    writer.writerows(
        [*row, *map(escape_formula, row_ids)]
        for row, *row_ids in zip(rows, *ids.values(), strict=True)
    )


def _format_probability(probability: float) -> str:
    return f"{probability:.6f}"
