"""A report's figures as functions, for notebooks. Each returns a Matplotlib figure.

Most take a run or its directory. Those that need rows use the run's test split, or `data`.
`by_setting` and `cell_curves` take a sweep, or one of its `grids`.
"""

from fwdfwd.reports.comparisons import by_setting, cell_curves
from fwdfwd.reports.images import mistakes, receptive_fields, samples
from fwdfwd.reports.inspection import Inspection
from fwdfwd.reports.language import block_losses
from fwdfwd.reports.learning import (
    confusion,
    dead_units,
    goodness,
    layer_curves,
    layer_errors,
    learning_curves,
    losses,
)
from fwdfwd.reports.tables import importances, predicted_against_true
from fwdfwd.reports.weights import first_layer, weight_histograms

__all__ = [
    "Inspection",
    "block_losses",
    "by_setting",
    "cell_curves",
    "confusion",
    "dead_units",
    "first_layer",
    "goodness",
    "importances",
    "layer_curves",
    "layer_errors",
    "learning_curves",
    "losses",
    "mistakes",
    "predicted_against_true",
    "receptive_fields",
    "samples",
    "weight_histograms",
]
