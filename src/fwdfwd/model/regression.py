"""A model of numeric targets: its predictions, its intervals and its errors."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.dataset import Array, Split
from fwdfwd.errors import SettingsError
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.model import Chunking, Model
from fwdfwd.nn.networks import Inference, LayerChoice
from fwdfwd.tasks.regression import Regression

MAX_CALIBRATION_ROWS = 2000
SCALE_FACTORS = [2 ** (exponent / 6) for exponent in range(-9, 10)]
PRIOR_ROWS = 300  # The weight of the training scale, in validation rows.
REPORTED_LEVEL = 0.9


@dataclass(frozen=True)
class TargetErrors:
    """`baseline_rmse` is that of always predicting these rows' mean. `r2` is None if that is 0."""

    rmse: float
    mae: float
    r2: float | None
    baseline_rmse: float


@dataclass(frozen=True)
class RegressionEvaluation:
    """The first four are means over `targets`, and `layer_rmse` is by each layer's own scores.

    `coverage` is the percentage of the values that are inside their 90% interval. Rows that the
    run was trained or validated on count as they do in `Evaluation`.
    """

    rmse: float
    mae: float
    r2: float | None
    baseline_rmse: float
    targets: dict[str, TargetErrors]
    rows: int
    layer_rmse: list[float]
    coverage: float | None
    training_rows: int = 0
    training_rmse: float | None = None

    def with_training_rows(self, seen: "RegressionEvaluation") -> "RegressionEvaluation":
        return replace(self, training_rows=seen.rows, training_rmse=seen.rmse)


class RegressionModel(Model):
    """Its results have shape (rows,) for one target, and (rows, targets) for several.

    Attributes:
        residuals: The validation rows' errors, in units of their predicted deviations, of shape
            (MAX_CALIBRATION_ROWS, targets). Unused rows are infinite.
    """

    task: Regression
    residuals: Tensor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        shape = MAX_CALIBRATION_ROWS, self.task.group_count
        self.register_buffer("residuals", torch.full(shape, torch.inf))

    def predict(self, split: Split, **options: Any) -> Array:
        """Return each row's expected targets, with the `options` of `make_scorer`."""
        return _drop_single_target(self._compute_moments(split, **options)[0])

    def predict_interval(self, split: Split, level: float, **options: Any) -> list[Array]:
        """Return the predictions, and the low and the high ends of their intervals.

        This is split conformal prediction. The bounds are quantiles of `residuals`, so that on
        rows like the validation rows, a fraction `level` of the targets is expected inside.
        """
        if not 0 < level < 1:
            raise SettingsError(f"interval must be between 0 and 1, as in 0.9, got {level}.")
        if self._count_residuals() < _count_required_rows(level):
            raise SettingsError(
                f"An interval of {level} needs {_count_required_rows(level):,} validation rows, "
                f"and this run was calibrated on {self._count_residuals():,}. Ask for a lower "
                "level, or train with a larger `validation`."
            )
        means, deviations = self._compute_moments(split, **options)
        return list(
            map(_drop_single_target, [means, *self._compute_bounds(means, deviations, level)])
        )

    def compute_probabilities(self, split: Split, **options: Any) -> Array:
        raise SettingsError(
            "This run predicts numbers, and has no class probabilities. Use `predict`, or "
            "`predict_interval` for its uncertainty."
        )

    def make_scorer(
        self,
        inference: Inference | None = None,
        voters: LayerChoice | None = None,
        early_exit: bool = False,
    ) -> Any:
        if early_exit:
            raise SettingsError("Early exit is for classes. To run fewer layers, choose voters.")
        return super().make_scorer(inference, voters)

    def calibrate(self, rows: Split) -> None:
        """Fit the scale of the scores, and then `residuals`, on held-out `rows`."""
        rows = rows.subsample(MAX_CALIBRATION_ROWS)
        scorer, chunking = self.make_scorer()
        logits = torch.from_numpy(self.map_chunks(scorer, rows, chunking))
        targets = self.task.encode_targets(rows.labels)
        errors = [
            self.task.compute_squared_errors(f * logits, targets).sum() for f in SCALE_FACTORS
        ]
        factor = SCALE_FACTORS[np.argmin(errors)] ** (len(rows) / (len(rows) + PRIOR_ROWS))
        scales = self.calibration.scales
        self.calibration = Calibration(scales | {chunking.mode: factor * scales[chunking.mode]})
        means, deviations = self.task.compute_moments(factor * logits).unbind(1)
        residuals = (torch.tensor(rows.labels) - means) / deviations
        # Sample weights repeat rows, and a copy adds no evidence.
        indices = np.unique(rows.get_row_numbers(), return_index=True)[1]
        # Sorting removes any link between a stored value and its row.
        self.residuals[: len(indices)] = residuals[indices].clamp(-1e30, 1e30).sort(0).values

    def evaluate(self, split: Split, **options: Any) -> RegressionEvaluation:
        """Measure the errors on `split`, with the `options` of `make_scorer`."""
        targets = split.labels
        self.task.check_targets(targets)
        means, deviations = self._compute_moments(split, **options)
        errors = list(map(_measure_errors, means.T, targets.T))
        r2_values = [target.r2 for target in errors if target.r2 is not None]
        coverage = None
        if self._count_residuals() >= _count_required_rows(REPORTED_LEVEL):
            low, high = self._compute_bounds(means, deviations, REPORTED_LEVEL)
            coverage = 100 * float(np.mean((low <= targets) & (targets <= high)))
        return RegressionEvaluation(
            rmse=float(np.mean([target.rmse for target in errors])),
            mae=float(np.mean([target.mae for target in errors])),
            r2=float(np.mean(r2_values)) if r2_values else None,
            baseline_rmse=float(np.mean([target.baseline_rmse for target in errors])),
            targets=dict(zip(self.task.target_names, errors, strict=True)),
            rows=len(split),
            layer_rmse=self.measure_rmse(split)[1] if "goodness" in self.network.modes else [],
            coverage=coverage,
        )

    def measure_rmse(self, split: Split) -> tuple[float, list[float]]:
        """Return the RMSE by the default mode, and each layer's if the same pass gives them."""
        network = self.network

        def compute_means(inputs: Tensor) -> Tensor:
            if network.inference == "goodness":
                layer_scores = network.compute_layer_scores(inputs)
                votes = network.sum_votes(layer_scores) / len(network.get_voting_layers())
                logits = self.calibration.scales["goodness"] * torch.stack(
                    [votes, *layer_scores], 1
                )
            else:
                logits = self.compute_logits(inputs)[:, None]
            means = self.task.compute_moments(logits.flatten(0, 1).cpu())[:, 0]
            return means.unflatten(0, logits.shape[:2])

        means = self.map_chunks(compute_means, split, Chunking(network.inference))
        errors = np.sqrt(np.square(means - split.labels[:, None]).mean(0)).mean(1)
        return float(errors[0]), errors[1:].tolist()

    def _compute_moments(self, split: Split, **options: Any) -> Array:
        """Return the means and the deviations, of shape (2, rows, targets)."""
        scorer, chunking = self.make_scorer(**options)
        chunking = chunking._replace(dtype=self.dtype)
        moments = self.map_chunks(
            lambda x: self.task.compute_moments(scorer(x).cpu()), split, chunking
        )
        return moments.swapaxes(0, 1)

    def _compute_bounds(self, means: Array, deviations: Array, level: float) -> tuple[Array, Array]:
        residuals = self.residuals[: self._count_residuals()].cpu().double().numpy()
        # This method takes the k-th of n values for the level k / (n + 1), which is unbiased.
        low, high = np.quantile(residuals, [(1 - level) / 2, (1 + level) / 2], 0, method="weibull")
        floor = np.where(self.task.values[:, 0].numpy() >= 0, 0, -np.inf)
        lower = np.maximum(floor, means + deviations * np.minimum(low, 0))
        return lower, means + deviations * np.maximum(high, 0)

    def _count_residuals(self) -> int:
        return int(self.residuals[:, 0].isfinite().sum())


def _count_required_rows(level: float) -> int:
    return math.ceil(round((1 + level) / (1 - level), 6))


def _measure_errors(predictions: Array, targets: Array) -> TargetErrors:
    errors = predictions - targets
    rmse = float(np.sqrt(np.square(errors).mean()))
    deviation = float(targets.std()) if np.ptp(targets) else 0.0
    r2 = 1 - (rmse / deviation) ** 2 if deviation else None
    return TargetErrors(rmse, float(abs(errors).mean()), r2, deviation)


def _drop_single_target(values: Array) -> Array:
    return np.ascontiguousarray(values[:, 0] if values.shape[1] == 1 else values)
