"""Records a `Trainer` in a run directory: validation, checkpoints and the final evaluation."""

import logging
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch

from fwdfwd.data.rows import is_on_disk
from fwdfwd.errors import DivergenceError, RunError
from fwdfwd.model.evaluation import CLASS_METRICS, evaluate, measure_errors
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.records import Epoch, Manifest, Metrics, Summary
from fwdfwd.runs.run import Run
from fwdfwd.runs.tensorboard import open_event_writer
from fwdfwd.training.setup import TrainingSetup
from fwdfwd.training.strategy import TrainingStrategy
from fwdfwd.training.trainer import EpochResult, OnStep, Trainer

log = logging.getLogger(__name__)

OnEpoch = Callable[[Epoch], None] | None

MAX_CHECKPOINT_FRACTION = 0.03  # Of the time. Short epochs skip checkpoints to stay below it.


@dataclass
class RunRecorder:
    """Trains `setup` into `directory`, whose lock the caller holds.

    `start_time` is the clock reading at which the raw data was in memory.
    """

    trainer_class: ClassVar[type[Trainer]] = Trainer
    run_class: ClassVar[type[Run]] = Run

    directory: RunDirectory
    manifest: Manifest
    setup: TrainingSetup
    device: torch.device
    strategy: TrainingStrategy
    start_time: float

    def train(self, on_step: OnStep = None, on_epoch: OnEpoch = None) -> Run:
        """Train to the last epoch, from the checkpoint if there is one."""
        directory = self.directory
        try:
            with ExitStack() as stack:
                history = self._train_epochs(on_step, [on_epoch] if on_epoch else [], stack)
            summary = self._summarise(history)
            directory.save_metrics(Metrics(history=history, summary=summary))
            directory.commit()
        except (KeyboardInterrupt, RunError) as error:
            error.add_note(f"To continue from the last checkpoint: {self._format_resume_call()}")
            raise
        except Exception as error:
            # A replacement that cannot finish would keep `resume` from reaching the old run.
            if isinstance(error, DivergenceError) or not directory.has_checkpoint:
                directory.discard()
            raise
        settings, model, _, _ = self.setup
        self.strategy.gather_model(model, directory.map_checkpoint)
        return self.run_class(directory.path, summary, history, settings, self.manifest, model)

    def _format_resume_call(self) -> str:
        path = str(self.directory.destination)
        if self.manifest.data is None:
            return f"fwdfwd.resume({path!r}, data=...), with any test= and blocks= of this call"
        command = f"fwdfwd resume {shlex.quote(path)}"
        if self.manifest.part_digests:
            command += " --plugin FILE"
        if self.strategy.process_count > 1:
            command += f" --processes {self.strategy.process_count}"
        return command

    def _train_epochs(
        self, on_step: OnStep, callbacks: list[Callable[[Epoch], None]], stack: ExitStack
    ) -> list[Epoch]:
        """Train the remaining epochs, calibrate the model, and return the history."""
        directory = self.directory
        validation = self.setup.splits.validation
        trainer = self.trainer_class(self.setup, self.device, self.strategy)
        history = []
        if directory.has_checkpoint:
            history = directory.restore_checkpoint(trainer.get_state()).history
        self._log_start(len(history))
        if self.manifest.tensorboard:
            callbacks = [
                stack.enter_context(open_event_writer(directory.clear_tensorboard(), history)),
                *callbacks,
            ]
        if len(history) == self.setup.settings.epochs:
            trainer.calibrate(validation)

        time_origin = self.start_time - (history[-1].train_seconds if history else 0)
        next_checkpoint_time = 0.0
        batches = trainer.make_batches(self.setup)
        for result in trainer.train_epochs(batches, len(history), on_step, validation):
            trained_time = time.perf_counter()
            epoch = self._record_epoch(len(history) + 1, result, trained_time - time_origin)
            history.append(epoch)
            evaluated_time = time.perf_counter()
            time_origin += evaluated_time - trained_time
            is_last = epoch.epoch == epoch.epochs
            if is_last or evaluated_time >= next_checkpoint_time:
                calibration = trainer.calibrate(validation) if is_last else None
                metrics = Metrics(history=history, calibration=calibration)
                directory.save_checkpoint(trainer.get_state(), metrics)
                save_seconds = time.perf_counter() - evaluated_time
                next_checkpoint_time = evaluated_time + save_seconds / MAX_CHECKPOINT_FRACTION
            for callback in callbacks:
                callback(epoch)
        return history

    def _record_epoch(self, number: int, result: EpochResult, train_seconds: float) -> Epoch:
        epoch = Epoch(
            epoch=number,
            epochs=self.setup.settings.epochs,
            losses=result.losses,
            validation_error=None,
            samples_per_second=result.samples_per_second,
            train_seconds=train_seconds,
        )
        self._measure_epoch(epoch)
        return epoch

    def _measure_epoch(self, epoch: Epoch) -> None:
        """Fill in the metrics of the held-out splits."""
        settings, model, splits, _ = self.setup
        if splits.validation:
            epoch.validation_error, epoch.layer_errors = measure_errors(model, splits.validation)
        if settings.test_every_epoch and splits.test:
            epoch.test_error, _ = measure_errors(model, splits.test)

    def _measure_final_metrics(self, last: Epoch) -> dict[str, Any]:
        """Return the fields of `Summary` that measure the held-out splits."""
        metrics = {"validation_error": last.validation_error}
        if not self.setup.splits.test:
            return metrics
        test = asdict(evaluate(self.setup.model, self.setup.splits.test))
        errors = {f"test_{key}": test[key] for key in ("error", "errors", "auc", "log_loss")}
        return metrics | errors | {key: test[key] for key in ["layers", *CLASS_METRICS]}

    def _count_epoch_samples(self) -> int:
        row_counts = self._count_rows()
        return row_counts["train"] + row_counts.get("unlabelled", 0)

    def _count_rows(self) -> dict[str, int]:
        settings, _, splits, _ = self.setup
        unlabelled = {} if settings.needs_labels else {"unlabelled": splits.unlabelled}
        named_splits = splits.get_labelled_splits() | unlabelled
        return {name: len(split) for name, split in named_splits.items() if split}

    def _describe_data(self) -> str:
        _, model, splits, _ = self.setup
        rows = ", ".join(f"{count:,} {name}" for name, count in self._count_rows().items())
        shape = self.manifest.shape
        if not model.encoder:
            inputs = f"Shape {'x'.join(map(str, shape))}"
        elif splits.train.kind == "text":
            inputs = f"Text, {shape[0]:,} terms"
        else:
            inputs = f"{model.encoder.output_size:,} inputs"
        return f"Rows: {rows}. {inputs}, {self._describe_outputs()}."

    def _describe_outputs(self) -> str:
        return f"{self.setup.model.task.output_size} classes"

    def _log_start(self, completed_epochs: int) -> None:
        settings, model, splits, _ = self.setup
        log.info("%s", self._describe_data())
        depth = len(model.network.layers)
        log.info(
            "Recipe %s: %s, %s, on %s in %s.",
            self.manifest.recipe,
            settings.method,
            f"widths {settings.widths}" if settings.uses_widths else f"{depth} blocks",
            self.device,
            settings.precision,
        )
        if is_on_disk(splits.train.x):
            log.info("The data stays on disk.")
        path = self.directory.destination
        suffix = f", after epoch {completed_epochs}" if completed_epochs else ""
        log.info("Training in %s%s", path, suffix)
        if self.directory.path != path:
            log.info("The previous run in %s is kept until this one has finished.", path)

    def _summarise(self, history: list[Epoch]) -> Summary:
        settings, model, splits, _ = self.setup
        last = history[-1]
        sample_count = last.epoch * self._count_epoch_samples()
        has_timings = history[0].train_seconds > 0  # A damaged metrics file loses them.
        return Summary(
            epochs=last.epoch,
            samples_per_second=sample_count / last.train_seconds if has_timings else 0.0,
            train_seconds=last.train_seconds,
            inference=model.network.inference,
            splits=self._count_rows(),
            excluded=dict(splits.excluded),
            test_split=self.manifest.test_split,
            cross_validation=self.manifest.cross_validation,
            precision=settings.precision,
            device=str(self.device),
            **self._measure_final_metrics(last),
            **asdict(model.calibration),
        )
