"""The options and the results of a run's predictions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fwdfwd.data.dataset import Array
from fwdfwd.data.schema import FileOptions
from fwdfwd.nn.networks import Inference, LayerChoice


class Predictions(NamedTuple):
    """The result of `Run.classify`.

    Attributes:
        labels: The predicted classes, of shape (rows,).
        probabilities: Shape (rows, classes), in the order of `Run.classes`.
        ids: Maps the name of the ID column, or "file", to an array of shape (rows,). It is empty
            if the rows have no IDs.
    """

    labels: Array
    probabilities: Array
    ids: dict[str, Array]


class Estimates(NamedTuple):
    """The result of `Run.predict_interval`. Each array is (rows,), or (rows, targets) for several.

    Attributes:
        values: The predictions.
        low: The lower end of each interval.
        high: The upper end.
        ids: As in `Predictions`.
    """

    values: Array
    low: Array | None
    high: Array | None
    ids: dict[str, Array]


class Embedding(NamedTuple):
    """The result of `Run.embed`.

    Attributes:
        features: Shape (rows, features).
        ids: As in `Predictions`.
    """

    features: Array
    ids: dict[str, Array]


class PredictOptions(FileOptions, total=False):
    """The options of prediction, in addition to those that describe a file.

    Attributes:
        inference: "readout" or "goodness". The default is the run's own mode.
        voters: The layers whose scores are summed: "all", "after-first", "last", or numbers that
            start at 1.
        early_exit: Whether a row stops at the first layer whose margin exceeds its threshold.
    """

    inference: Inference | None
    voters: LayerChoice | None
    early_exit: bool


def partition_options(options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the options for reading, and those for the model."""
    file_keys = FileOptions.__annotations__
    file_options = {key: value for key, value in options.items() if key in file_keys}
    model_options = {key: value for key, value in options.items() if key not in file_keys}
    return file_options, model_options
