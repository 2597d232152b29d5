"""`fwdfwd.FFRegressor`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from fwdfwd import recipes
from fwdfwd.core.device import select_device
from fwdfwd.data.dataset import Array
from fwdfwd.errors import DataError, translate_memory_errors
from fwdfwd.estimator.base import FFEstimator, validate_weights
from fwdfwd.estimator.session import Session
from fwdfwd.model.regression import RegressionModel
from fwdfwd.runs.custom_components import Blocks


class FFRegressor(MultiOutputMixin, RegressorMixin, FFEstimator):
    """A locally trained regressor of arrays, sparse matrices, data frames or lists of texts.

    It scales its inputs and targets itself, and writes no files. `X`, the parameters and the
    attributes are those of `FFClassifier`, without the ones about classes and early exit. The
    `validation` rows also calibrate the intervals.
    """

    def __init__(
        self,
        recipe: recipes.Recipe | None = None,
        *,
        blocks: Blocks | None = None,
        widths: Sequence[int] | None = None,
        activation: str | Callable[..., Any] | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: Any = None,
        weight_decay: float | None = None,
        noise: float | None = None,
        validation: float | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.recipe = recipe
        self.blocks = blocks
        self.widths = widths
        self.activation = activation
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.noise = noise
        self.validation = validation
        self.settings = settings
        self.device = device
        self.random_state = random_state

    @translate_memory_errors()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network.

        Args:
            X: The training rows.
            y: Numbers of shape (rows,), or (rows, targets).
            sample_weight: The weight of each row, of shape (rows,).
        """
        if y is None:  # scikit-learn's estimator checks match this wording.
            raise DataError("FFRegressor requires y to be passed, but the target y is None.")
        targets = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        weights = validate_weights(sample_weight, len(targets))
        session = Session(self._read_config(), None, select_device(str(self.device)))
        epoch_losses = session.fit(self._validate_inputs(X, reset=True), targets, weights)
        self._session = session
        self._target_shape = targets.shape[1:]
        self.loss_curve_ = [sum(losses) for losses in epoch_losses]
        return self

    def predict(self, X: Any) -> Array:
        """Return each row's expected targets, of shape (rows,) or (rows, targets) as in `fit`."""
        rows = self._read_rows(X)
        return self._session.get_precise_model().predict(rows).reshape(-1, *self._target_shape)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[Array, Array]:
        """Return the low and the high bounds, each shaped as the result of `predict`.

        Args:
            X: The rows.
            level: The probability that a target is between its bounds.
        """
        rows = self._read_rows(X)
        assert isinstance(self.model_, RegressionModel)
        _, low, high = self.model_.predict_interval(rows, level)
        return low.reshape(-1, *self._target_shape), high.reshape(-1, *self._target_shape)
