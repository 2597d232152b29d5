"""Feature learning from rows that have no labels. There is nothing to predict."""

import numpy as np
from torch import Tensor

from fwdfwd.data.dataset import Array
from fwdfwd.errors import DataError
from fwdfwd.tasks.base import Task

NO_CLASSES_MESSAGE = (
    "This model was trained without labels, so it has no classes. Get its features "
    "with `fwdfwd embed` or `transform`, or train with labels on some of the rows."
)


class Unlabelled(Task):
    name = "features"
    classes = np.array([])

    def require_targets(self) -> None:
        raise DataError(NO_CLASSES_MESSAGE)

    def encode_targets(self, labels: Array) -> Tensor:
        raise DataError(NO_CLASSES_MESSAGE)
