"""Language modelling: the next token at each position of a text."""

import numpy as np
from torch import Tensor

from fwdfwd.data.dataset import Array
from fwdfwd.errors import DataError
from fwdfwd.tasks.base import Task

NO_ROWS_MESSAGE = (
    "This run is a language model, which continues a text and has no classes or rows. Use "
    "`fwdfwd generate` (in Python, `generate_text`), or `evaluate` for its loss on a text."
)


class LanguageModelling(Task):
    """Its outputs are the tokens of a vocabulary, and its metric is the loss itself."""

    name = "language modelling"
    classes = np.array([])

    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size

    @property
    def output_size(self) -> int:
        return self.vocabulary_size

    def require_targets(self) -> None:
        raise DataError(NO_ROWS_MESSAGE)

    def encode_targets(self, labels: Array) -> Tensor:
        raise DataError(NO_ROWS_MESSAGE)
