"""The trainer of a language model, whose data is one sequence of tokens."""

from dataclasses import replace

import numpy as np

from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.token_batches import TokenBatches
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.language_model import LanguageModel
from fwdfwd.training.setup import TrainingSetup
from fwdfwd.training.trainer import Trainer


class LanguageTrainer(Trainer):
    model: LanguageModel

    def make_batches(self, setup: TrainingSetup) -> TokenBatches:  # type: ignore[override]
        assert isinstance(setup.rows, TokenBatches)
        return replace(setup.rows, device=self.model.device)

    def calibrate(self, rows: Split | None) -> Calibration:
        if rows:
            self.model.calibrate(rows.x)
        return self.model.calibration

    def _count_targets(self, train: Split) -> Array:
        return np.zeros(0, int)  # They serve only class weights and a readout's refit.
