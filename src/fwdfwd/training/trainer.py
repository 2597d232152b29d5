"""The training loop. It works in memory, and writes no files."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.core.device import retain_freed_memory
from fwdfwd.data.batches import Batch, Batches
from fwdfwd.data.dataset import Array, Split
from fwdfwd.data.preprocessing.augmentation import Augmentation
from fwdfwd.data.row_weights import resample_rows
from fwdfwd.data.token_batches import TokenBatches
from fwdfwd.errors import DivergenceError
from fwdfwd.methods.step_state import Progress
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.evaluation import compute_raw_scores, fit_calibration
from fwdfwd.model.regression import RegressionModel
from fwdfwd.training.best_state import (
    BestState,
    ValidationLoss,
    compute_row_weights,
    list_compared_epochs,
)
from fwdfwd.training.cuda_graph import GraphRunner
from fwdfwd.training.setup import (
    TrainingSetup,
    encode_training_targets,
    get_training_calibration,
)
from fwdfwd.training.strategy import SINGLE_PROCESS, TrainingStrategy

OnStep = Callable[[Progress], None] | None
StepFunction = Callable[[Batch, Progress], Tensor]

# Far above any value that training recovers from. Normalised layers can diverge and stay finite.
MAX_LOSS = 1e8
MAX_WEIGHT = 1e5
RETAINED_CALIBRATION_ROWS = 2000


class EpochResult(NamedTuple):
    """The mean of each loss over an epoch, and its throughput."""

    losses: list[float]
    samples_per_second: float


class Trainer:
    """Trains the model of `setup` on `device`. It keeps no training rows, so it can be pickled.

    Attributes:
        method: Owns the network and the optimizers.
        target_counts: The number of training rows for each of the task's outputs.
        use_cuda_graph: Whether `train_epochs` replays steps as CUDA graphs where it can.
    """

    use_cuda_graph = False

    def __init__(
        self,
        setup: TrainingSetup,
        device: torch.device,
        strategy: TrainingStrategy = SINGLE_PROCESS,
    ) -> None:
        self.settings = setup.settings
        self.model = setup.model
        self.method = strategy.create_method(self.settings, self.model, device)
        self.target_counts = self._count_targets(setup.splits.train)
        self.best_state = None
        if self.settings.keep_best and setup.splits.validation:
            row_count = len(setup.splits.validation)
            tolerance = self.settings.stopping_tolerance
            self.best_state = BestState(self.method.state_dict(), row_count, tolerance)
        self.retained_scores: tuple[Tensor, Tensor] | None = None
        is_capturable = not (self.settings.is_sparse or self.settings.uses_global_rng)
        self.can_capture = is_capturable and device.type == "cuda" and strategy.process_count == 1

    def get_state(self) -> dict[str, Any]:
        """Return the tensors of a checkpoint. They share memory with the live ones."""
        best_state = self.best_state.get_state() if self.best_state else {}
        return self.model.state_dict() | self.method.state_dict() | best_state

    def get_sampling_weights(self) -> Tensor | None:
        """Return the relative sampling rate of each class, or None for equal rates."""
        class_weight = self.settings.class_weight
        return self.model.task.compute_sampling_weights(class_weight, self.target_counts)

    def make_batches(self, setup: TrainingSetup) -> Batches:
        """Return batches of the training rows in `setup`, on the model's device."""
        settings = self.settings
        model = self.model
        rows = setup.rows
        assert not isinstance(rows, TokenBatches)
        reader = setup.splits.train.reader
        if reader and reader.needs_rereading:
            train = setup.splits.get_training_rows(settings.needs_labels)
            rows = train.to_reread_selection(model.encoder)
        elif rows is None:
            rows = setup.splits.get_training_rows(settings.needs_labels).to_selection(model.encoder)
        targets = encode_training_targets(settings, model.task, setup.splits.train, len(rows))
        image_shape = settings.get_image_shape(model.shape)
        options = settings.get_augmentations()
        return Batches(
            raw=rows.to(model.device),
            labels=targets.to(model.device),
            features=model.features,
            size=settings.batch_size,
            seed=settings.seed,
            dtype=settings.input_dtype,
            noise=settings.noise,
            augment=Augmentation(image_shape, **options) if image_shape and options else None,
            weights=compute_row_weights(setup.splits.train, targets, self.get_sampling_weights()),
            is_supervised=settings.needs_labels,
        )

    def fit(self, setup: TrainingSetup) -> list[list[float]]:
        """Train every epoch on the rows of `setup`, calibrate, and return each epoch's losses."""
        validation = setup.splits.validation
        results = self.train_epochs(self.make_batches(setup), validation=validation)
        losses = [result.losses for result in results]
        self.calibrate(validation)
        return losses

    def train_epochs(
        self,
        batches: Batches | TokenBatches,
        start_epoch: int = 0,
        on_step: OnStep = None,
        validation: Split | None = None,
    ) -> Iterator[EpochResult]:
        """Train from the epoch with index `start_epoch` to the last, and yield after each.

        With the setting `keep_best`, the last epoch ends by restoring the state that had the
        lowest loss on `validation`.
        """
        compared_epochs = list_compared_epochs(self.settings.epochs)
        validation_loss = None
        if self.best_state and validation:
            validation_loss = ValidationLoss(self.model, validation, self.get_sampling_weights())
        step_count = self.settings.epochs * len(batches)
        runner = GraphRunner(self.method) if self.use_cuda_graph and self.can_capture else None
        run_step = runner.run_step if runner else self.method.run_step
        for epoch in range(start_epoch, self.settings.epochs):
            start_time = time.perf_counter()
            steps = range(epoch * len(batches), (epoch + 1) * len(batches))
            progresses = [Progress(step, step_count) for step in steps]
            losses = self.train_epoch(batches, epoch, progresses, on_step, run_step)
            if validation_loss and epoch in compared_epochs:
                self._keep_best_state(validation_loss.measure(), epoch + 1 == self.settings.epochs)
            yield EpochResult(losses, batches.row_count / (time.perf_counter() - start_time))

    def train_epoch(
        self,
        batches: Batches | TokenBatches,
        epoch: int,
        progresses: Sequence[Progress],
        on_step: OnStep = None,
        run_step: StepFunction | None = None,
    ) -> list[float]:
        """Take a step on each batch, at the corresponding progress, and return the mean losses."""
        retain_freed_memory()
        run_step = run_step or self.method.run_step
        total_losses = torch.zeros((), device=batches.device)
        with self._use_training_mode(epoch):
            for batch, progress in zip(batches.iterate_epoch(epoch), progresses, strict=True):
                total_losses = total_losses.add(run_step(batch, progress), alpha=len(batch.labels))
                if on_step:
                    on_step(progress)
            if progress.step + 1 == progress.steps and self.target_counts.any():
                assert isinstance(batches, Batches)
                self._refit_readout(batches, run_step)
        total_losses, max_weight = self.method.finalize_epoch(total_losses)
        losses = (total_losses / batches.row_count).flatten().tolist()  # This waits for a GPU.
        self._check_convergence(sum(losses), float(max_weight), epoch + 1)
        return losses

    def calibrate(self, rows: Split | None) -> Calibration:
        """Fit the model's calibration on held-out `rows`, and the latest of any earlier calls."""
        model = self.model
        if not (rows and model.task.output_size):
            return model.calibration
        rows = resample_rows(rows)
        if isinstance(model, RegressionModel):
            model.calibrate(rows)
            return model.calibration
        scores, targets = compute_raw_scores(model, rows)
        if self.retained_scores:
            old_scores, old_targets = self.retained_scores
            start = max(0, len(old_targets) - max(0, RETAINED_CALIBRATION_ROWS - len(targets)))
            scores = torch.cat([old_scores[start:], scores])
            targets = torch.cat([old_targets[start:], targets])
        latest = slice(-RETAINED_CALIBRATION_ROWS, None)
        self.retained_scores = scores[latest].clone(), targets[latest].clone()
        prior = get_training_calibration(self.settings, model.network)
        weights = self.get_sampling_weights()
        model.calibration = fit_calibration(model, scores, targets, weights, prior)
        return model.calibration

    def _keep_best_state(self, losses: Tensor, is_last: bool) -> None:
        assert self.best_state
        state = self.method.state_dict()
        self.best_state.update(state, losses)
        if is_last:
            self.best_state.restore(state)

    def _count_targets(self, train: Split) -> Array:
        targets = encode_training_targets(self.settings, self.model.task, train, len(train))
        return self.model.task.count_targets(targets)

    def _refit_readout(self, batches: Batches, run_step: StepFunction) -> None:
        labelled_count = int(self.target_counts.sum())
        epochs = self.method.count_refit_epochs(-(-labelled_count // batches.size))
        if not epochs:
            return
        labelled = batches.select_labelled()
        for step, batch in enumerate(
            chain.from_iterable(map(labelled.iterate_epoch, range(epochs)))
        ):
            run_step(batch, Progress(step, epochs * len(labelled), is_refit=True))

    @contextmanager
    def _use_training_mode(self, epoch: int) -> Iterator[None]:
        """Custom code may draw from the global generators, or behave differently in training."""
        if not self.settings.uses_global_rng:
            yield
            return
        with rng.fork_global_rng(self.settings.seed, "own parts", epoch):
            try:
                self.method.train()
                yield
            finally:
                self.method.eval()

    def _check_convergence(self, loss: float, max_weight: float, epoch_number: int) -> None:
        if not loss < MAX_LOSS:  # NaN fails every comparison.
            cause = f"the loss is {loss:.3g}"
        elif not max_weight < MAX_WEIGHT:
            cause = f"weights have reached {max_weight:.3g}"
        else:
            return
        advice = "Lower learning_rate or weight_decay"
        if self.settings.get_custom_components():
            advice += ", or check the custom components"
        raise DivergenceError(f"Training diverged in epoch {epoch_number}: {cause}. {advice}.")
