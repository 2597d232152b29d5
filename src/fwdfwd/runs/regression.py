"""The recorder of a regression."""

from dataclasses import asdict
from typing import Any

from fwdfwd.data.schema import format_names
from fwdfwd.model.regression import RegressionModel
from fwdfwd.runs.recording import RunRecorder
from fwdfwd.runs.records import Epoch


class RegressionRecorder(RunRecorder):
    """It measures the RMSE where a classifier's recorder measures the error."""

    def _measure_epoch(self, epoch: Epoch) -> None:
        settings, _, splits, _ = self.setup
        if splits.validation:
            epoch.validation_rmse, epoch.layer_errors = self._model.measure_rmse(splits.validation)
        if settings.test_every_epoch and splits.test:
            epoch.test_rmse, _ = self._model.measure_rmse(splits.test)

    def _measure_final_metrics(self, last: Epoch) -> dict[str, Any]:
        splits = self.setup.splits
        metrics: dict[str, Any] = {}
        if splits.validation:  # The last epoch's value is from before the calibration.
            metrics["validation_rmse"], _ = self._model.measure_rmse(splits.validation)
        if splits.test:
            test = asdict(self._model.evaluate(splits.test))
            metrics |= {f"test_{key}": test[key] for key in ("rmse", "mae", "r2", "coverage")}
            metrics |= {key: test[key] for key in ("baseline_rmse", "targets", "layer_rmse")}
        return metrics

    def _describe_outputs(self) -> str:
        return f"regression of {format_names(self._model.task.target_names)}"

    @property
    def _model(self) -> RegressionModel:
        assert isinstance(self.setup.model, RegressionModel)
        return self.setup.model
