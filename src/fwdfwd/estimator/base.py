"""What `FFClassifier` and `FFRegressor` share: inputs, settings, features and saving."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fwdfwd import recipes
from fwdfwd.config.validation import (
    check_recipe,
    get_active_values,
    to_plain_value,
)
from fwdfwd.core.outputs import StrPath
from fwdfwd.data.arrays import is_text
from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.readers.sources import is_frame, read_arrays
from fwdfwd.data.tables.table import Table
from fwdfwd.errors import DataError
from fwdfwd.estimator.session import Session, TrainingConfig
from fwdfwd.model.input_checks import check_inputs
from fwdfwd.model.model import Model
from fwdfwd.runs.custom_components import use_components
from fwdfwd.runs.launch import save_model
from fwdfwd.runs.run import Run

# The constructor's parameters that override the setting of the same name.
SETTING_PARAMETERS = (
    "blocks",
    "widths",
    "activation",
    "epochs",
    "batch_size",
    "learning_rate",
    "weight_decay",
    "noise",
    "validation",
    "class_weight",
)


class FFEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A subclass stores the constructor's parameters, and its `fit` sets `_session`."""

    recipe: recipes.Recipe | None
    settings: Mapping[str, Any] | None
    device: str
    random_state: Any
    _session: Session

    def transform(self, X: Any) -> Array:
        """Return every layer's activations, each at unit RMS, of shape (rows, features).

        A convolution's activations are averaged over its spatial axes.
        """
        rows = self._read_rows(X)
        return self._session.get_precise_model().transform(rows).astype(np.float64, copy=False)

    def save(self, out: StrPath, *, overwrite: bool = False) -> Run:
        """Write a run directory, with no pickles, for `fwdfwd.load` and the commands.

        Args:
            out: The run directory.
            overwrite: Whether to replace a run in `out`.

        Returns:
            The saved run.
        """
        check_is_fitted(self)
        session = self._session
        with use_components(session.components):
            return save_model(
                out,
                overwrite,
                session.model,
                session.settings,
                session.schema,
                session.config.recipe_name,
                session.seen_hashes,
            )

    @property
    def model_(self) -> Model:
        return self._session.model

    @property
    def settings_(self) -> dict[str, Any]:
        return get_active_values(self._session.settings)

    @property
    def columns_(self) -> dict[str, str]:
        return self._session.schema.describe_columns()

    @property
    def _n_features_out(self) -> int:
        return sum(layer.summary_size for layer in self.model_.network.layers)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_session")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        return tags

    def _read_config(self) -> TrainingConfig:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        overrides = {"seed": seed, **(self.settings or {})}
        for key in SETTING_PARAMETERS:
            if (value := getattr(self, key, None)) is not None:
                overrides[key] = value
        recipe = self.recipe or recipes.get_default_recipe(overrides)
        recipe_values = recipes.load_recipe(recipe)
        check_recipe(recipe_values)
        return TrainingConfig(
            Path(recipe).stem, recipe_values, to_plain_value(overrides), not self.recipe
        )

    def _validate_inputs(self, x: Any, reset: bool) -> Any:
        """Validate `x` as scikit-learn does, except that a frame's columns are matched by name."""
        has_named_columns = not reset and bool(self._session.schema.input_names)
        if reset:
            for name in "n_features_in_", "feature_names_in_":
                self.__dict__.pop(name, None)
        if is_frame(x) and (reset or has_named_columns):
            return validate_data(self, x, skip_check_array=True) if reset else x
        if is_frame(x) and not is_text(x):  # It warns that fitting had no names to match by.
            validate_data(self, x, reset=False, skip_check_array=True)
        if is_text(x) and (np.ndim(x) == 1 or not has_named_columns):
            return Split.from_arrays(x).x
        if has_named_columns or (reset and _is_string_table(x)):
            matrix = check_array(x, dtype=None, ensure_all_finite=False, accept_sparse=False)
            names = getattr(self, "feature_names_in_", None)
            if reset:
                self.n_features_in_ = matrix.shape[1]
            else:
                self._check_feature_count(matrix.shape[1])
            return Table.from_frame(matrix, range(matrix.shape[1]) if names is None else names)
        if not (type(x) is np.ndarray and x.ndim > 1 and x.size and x.dtype.kind in "fiu"):
            x = check_array(x, accept_sparse="csr", allow_nd=True)  # Too slow for a single row.
        if reset:
            self.n_features_in_ = x.shape[1]
        elif len(self.model_.shape) == 1:
            self._check_feature_count(x.shape[1])
        return x

    def _check_feature_count(self, count: int) -> None:
        expected_count = vars(self).get("n_features_in_", count)
        if count != expected_count:
            raise DataError(
                f"X has {count} features, but {type(self).__name__} is expecting "
                f"{expected_count} features as input."
            )

    def _read_rows(self, x: Any) -> Split:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        schema = self._session.schema
        rows = read_arrays(self._validate_inputs(x, reset=False), None, False, schema).main
        check_inputs(self.model_, schema, rows, "X")
        return rows


def _is_string_table(x: Any) -> bool:
    """Return whether `x` is a list of lists, or a 2D array, that contains strings."""
    cells = np.asarray(x, object) if isinstance(x, list) else x
    if not isinstance(cells, np.ndarray) or cells.ndim != 2 or cells.dtype.kind not in "OUT":
        return False
    return any(isinstance(cell, str) for cell in cells[:1000].ravel().tolist())


def validate_weights(sample_weight: Any, row_count: int) -> Array | None:
    """Return float64 weights of shape (row_count,), or None if `sample_weight` is None."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, copy=True, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise DataError(f"sample_weight must have shape ({row_count},), got {weights.shape}.")
    if (weights < 0).any():
        raise DataError(f"sample_weight must be 0 or more, but has {weights.min():g}.")
    return weights
