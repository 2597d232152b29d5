"""The measures that the tables of a sweep show, and their formats."""

import math
from typing import NamedTuple

from fwdfwd.runs.records import ERROR, LOSS, RMSE, Metric


class Measure(NamedTuple):
    """How a table shows an attribute of a `Summary`, or of an `Outcome`."""

    title: str
    number_format: str = ".2f"


MEASURES = {
    "validation_error": Measure(ERROR.format_label("Validation")),
    "test_error": Measure(ERROR.format_label("Test")),
    "validation_bits_per_byte": Measure("Validation bits per byte", LOSS.number_format),
    "validation_loss": Measure(LOSS.format_label("Validation"), LOSS.number_format),
    "test_loss": Measure(LOSS.format_label("Test"), LOSS.number_format),
    "validation_rmse": Measure(RMSE.format_label("Validation"), RMSE.number_format),
    "test_rmse": Measure(RMSE.format_label("Test"), RMSE.number_format),
    "epochs_to_converge": Measure("Epochs to converge"),
    "train_seconds": Measure("Seconds"),
}


def round_measure(value: float) -> float | None:
    """Keep four decimals, or four digits of a small value such as an RMSE in large units."""
    if math.isnan(value):
        return None
    return round(value, 4) if value >= 0.1 else float(f"{value:.4g}")


def list_measures(metric: Metric) -> list[str]:
    """Return the keys of `MEASURES` that runs with `metric` have. The first ranks them."""
    names = [f"{split}_{metric.name}" for split in ("validation", "test")]
    if metric is LOSS:  # Unlike a loss for each token, this compares tokenizers.
        names.insert(0, "validation_bits_per_byte")
    return [*names, "epochs_to_converge", "train_seconds"]
