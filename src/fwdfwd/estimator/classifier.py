"""`fwdfwd.FFClassifier`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import (
    ClassifierMixin,
)
from sklearn.metrics import accuracy_score

from fwdfwd import recipes
from fwdfwd.config.validation import (
    requires_labels,
)
from fwdfwd.core.device import select_device
from fwdfwd.data.dataset import Array
from fwdfwd.errors import DataError, translate_memory_errors
from fwdfwd.estimator.base import FFEstimator, validate_weights
from fwdfwd.estimator.labels import MISSING_Y_MESSAGE, encode_labels, read_labels, to_json_classes
from fwdfwd.estimator.session import Session, TrainingConfig
from fwdfwd.runs.custom_components import Blocks


class FFClassifier(ClassifierMixin, FFEstimator):
    """A Forward-Forward classifier of arrays, sparse matrices, data frames or lists of texts.

    It scales its inputs itself, and writes no files.

    `X` is an array or sparse matrix of shape (rows, features), an array of images of shape
    (rows, height, width) with or without channels, a data frame, or a list of texts. A parameter
    from `widths` to `class_weight` that is None keeps the recipe's value.

    Args:
        recipe: A name from `fwdfwd recipes`, or a TOML file. The default is "tables" for `fit`
            on a table, "blocks" if `blocks` is given, and otherwise "fast".
        blocks: PyTorch modules to train, as in `fwdfwd.train`. `fit` trains a copy.
        widths: The number of units in each layer.
        activation: A built-in activation's name, a function or a module.
        epochs: The number of passes over the training rows in `fit`.
        batch_size: The number of rows in a step.
        learning_rate: One rate, or one for each layer.
        weight_decay: The weight decay coefficient.
        noise: The standard deviation of the noise that is added to the features in training.
        validation: The fraction of rows held out to calibrate, and for a table to stop training.
        class_weight: "balanced", or a mapping from labels to weights.
        settings: A mapping of any other settings.
        early_exit: Whether a row stops at the first layer whose margin exceeds its threshold.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        random_state: An integer is the `seed` of `fwdfwd.train`. None draws one.

    Attributes:
        classes_: The sorted labels, of shape (classes,).
        n_features_in_: As elsewhere in scikit-learn, and so is `feature_names_in_`.
        columns_: How each column of a data frame was read, or why it was excluded.
        loss_curve_: The sum of the layers' losses in each epoch, or each call of `partial_fit`.
        model_: The `torch.nn.Module` from raw rows to scores.
        settings_: Every setting, as it was resolved for this data.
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
        class_weight: str | Mapping[Any, float] | None = None,
        settings: Mapping[str, Any] | None = None,
        early_exit: bool = False,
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
        self.class_weight = class_weight
        self.settings = settings
        self.early_exit = early_exit
        self.device = device
        self.random_state = random_state

    @translate_memory_errors()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train a new network.

        Args:
            X: The training rows.
            y: Labels of shape (rows,). With the `unsupervised` recipe, it may be None, or have
                None, NaN or -1 for some rows.
            sample_weight: The weight of each row, of shape (rows,).
        """
        config = self._read_config()
        labels, is_labelled = read_labels(y, X, requires_labels(config.recipe, config.overrides))
        weights = validate_weights(sample_weight, len(is_labelled))
        x = self._validate_inputs(X, reset=True)  # After the labels, so invalid ones reset nothing.
        classes = np.unique(labels)
        session = self._create_session(config, classes)
        epoch_losses = session.fit(x, encode_labels(labels, is_labelled, classes), weights)
        self._session = session
        self.classes_ = classes
        self.loss_curve_ = [sum(losses) for losses in epoch_losses]
        return self

    @translate_memory_errors()
    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Train for one pass over these rows.

        Args:
            X: The training rows.
            y: Labels of shape (rows,), as in `fit`.
            classes: Every label that will occur. It is required on the first call.
        """
        is_first = not hasattr(self, "classes_")
        if is_first and classes is None and y is not None:
            raise DataError("classes must be passed on the first call to partial_fit.")
        x = self._validate_inputs(X, reset=is_first)
        if is_first:
            model_classes = np.unique([] if classes is None else classes)
            session = self._create_session(self._read_config(), model_classes)
        else:
            model_classes = self.classes_
            session = self._session
        labels, is_labelled = read_labels(y, x, session.needs_labels, model_classes)
        if classes is not None and not np.array_equal(np.unique(classes), model_classes):
            message = f"classes is not the same as on the first call, {model_classes.tolist()}."
            if not len(model_classes):
                message += " A model that began without labels cannot gain classes: fit it again."
            raise DataError(message)
        unknown_labels = np.setdiff1d(labels, model_classes)
        if len(unknown_labels):
            raise DataError(f"y has labels that are not in classes: {unknown_labels[:5].tolist()}.")
        losses = session.partial_fit(x, encode_labels(labels, is_labelled, model_classes))
        if is_first:
            self._session = session
            self.classes_ = model_classes
            self.loss_curve_ = []
        self.loss_curve_.append(sum(losses))
        return self

    def predict(self, X: Any) -> Array:
        """Return each row's class, of shape (rows,)."""
        rows = self._read_rows(X)
        return self.classes_[self.model_.predict_indices(rows, early_exit=self.early_exit)]

    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities of shape (rows, classes), in the order of `classes_`."""
        rows = self._read_rows(X)
        model = self._session.get_precise_model()
        return model.compute_probabilities(rows, early_exit=self.early_exit)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. If the recipe allows missing labels, those rows are skipped."""
        predictions = self.predict(X)
        if self._session.needs_labels:
            return float(accuracy_score(y, predictions, sample_weight=sample_weight))
        labels, is_labelled = read_labels(y, X, needs_labels=False, classes=self.classes_)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return float(accuracy_score(labels, predictions[is_labelled], sample_weight=weights))

    def _create_session(self, config: TrainingConfig, classes: Array) -> Session:
        session = Session(config, to_json_classes(classes), select_device(str(self.device)))
        if not len(classes) and session.needs_labels:
            raise DataError(MISSING_Y_MESSAGE)
        if len(classes) == 1:
            raise DataError("Training needs two classes or more, but there is only 1 class.")
        return session
