"""The recorder and the run of a language model."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fwdfwd.data.corpus import sample_corpus
from fwdfwd.data.dataset import Split
from fwdfwd.data.readers.sources import Source, read
from fwdfwd.data.splits import CORPUS_TEST_FRACTION, hold_out_text, warn_about_overlap
from fwdfwd.data.token_batches import TokenBatches
from fwdfwd.errors import SettingsError
from fwdfwd.model.generation import Sampling, continue_text
from fwdfwd.model.language_model import LanguageModel, TextEvaluation
from fwdfwd.nn.networks import LayerChoice
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.recording import RunRecorder
from fwdfwd.runs.records import Epoch
from fwdfwd.runs.run import Run
from fwdfwd.training.language_trainer import LanguageTrainer
from fwdfwd.training.setup import make_token_batches

log = logging.getLogger(__name__)

# Training takes a fixed time, so it measures a larger split on a sample. `evaluate` takes all.
MAX_EPOCH_BYTES = 1 << 16
MAX_SUMMARY_BYTES = 1 << 20


class LanguageRun(Run):
    """A run that continues text, and has no classes."""

    model: LanguageModel

    def stream_text(self, prompt: str = "", **options: Any) -> Iterator[str]:
        continuation = continue_text(self.model, prompt, Sampling(**options))
        return chain([prompt], continuation)

    def evaluate(
        self,
        data: Source,
        *,
        voters: LayerChoice | None = None,
        context_length: int | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> TextEvaluation:
        """Measure the loss on a text. Of the run's own data, only the test split is used.

        Args:
            data: A text file, a directory or archive of them, or a list of strings.
            voters: The blocks whose scores are averaged. The default is the run's own.
            context_length: A shorter window than the run's, to compare with other models.
            encoding: That of files that are not UTF-8.
            **options: None of those of a classifier may be set.
        """
        if names := [name for name, value in options.items() if value not in (None, False, (), [])]:
            raise SettingsError(f"{names[0]} has no effect on a language model.")
        schema = self.manifest.input_schema.with_options(encoding=encoding)
        text = read(data, schema=schema).main
        is_own_data = text.fingerprint == self.manifest.fingerprints["data"]
        if is_own_data and self.manifest.test_split == "held out":
            log.info("This is the run's own data: using the last tenth, which it held out.")
            text = hold_out_text(text, CORPUS_TEST_FRACTION)[1] or text
        elif is_own_data:
            warnings.warn("The run was trained on this text, so its loss is too low.", stacklevel=2)
        elif (hashes := RunDirectory(self.path).read_training_row_hashes()) is not None:
            warn_about_overlap(text, hashes, "this text")
        return self.model.evaluate_text(text.x, voters, context_length)

    def read_rows(self, *arguments: Any, **options: Any) -> Any:
        self.model.task.require_targets()


@dataclass
class LanguageRecorder(RunRecorder):
    """Its samples are tokens, and the sizes of its splits are in bytes."""

    trainer_class = LanguageTrainer
    run_class = LanguageRun

    def __post_init__(self) -> None:
        settings, _, splits, batches = self.setup
        if batches is None:  # The run resumes, and its tokenizer is in the checkpoint.
            tokenizer_state = self._model.encoder.state_dict(prefix="encoder.")
            self.directory.restore_checkpoint(tokenizer_state)
            batches = make_token_batches(settings, self._model, splits.train)
            self.setup = self.setup._replace(rows=batches)

    def _measure_epoch(self, epoch: Epoch) -> None:
        settings, _, splits, _ = self.setup
        epoch.samples_per_second *= self._model.context_length
        if splits.validation:
            evaluation = self._evaluate(splits.validation, MAX_EPOCH_BYTES)
            epoch.validation_loss = evaluation.loss
            epoch.layer_losses = evaluation.layer_losses
        if settings.test_every_epoch and splits.test:
            epoch.test_loss = self._evaluate(splits.test, MAX_EPOCH_BYTES).loss

    def _measure_final_metrics(self, last: Epoch) -> dict[str, Any]:
        splits = self.setup.splits
        metrics: dict[str, Any] = {"context_length": self._model.context_length}
        if splits.validation:  # The last epoch's loss is from before the calibration.
            validation = self._evaluate(splits.validation, MAX_EPOCH_BYTES)
            metrics["validation_loss"] = validation.loss
            metrics["validation_bits_per_byte"] = validation.bits_per_byte
        if splits.test:
            test = self._evaluate(splits.test, MAX_SUMMARY_BYTES)
            metrics["test_loss"] = test.loss
            metrics["test_bits_per_byte"] = test.bits_per_byte
            metrics["test_tokens"] = test.tokens
            metrics["layer_losses"] = test.layer_losses
        return metrics

    def _count_epoch_samples(self) -> int:
        batches = self.setup.rows
        assert isinstance(batches, TokenBatches)
        return batches.row_count * batches.context_length

    def _describe_data(self) -> str:
        sizes = ", ".join(f"{count:,} {name}" for name, count in self._count_rows().items())
        return f"Bytes of text: {sizes}. Vocabulary of {self._model.encoder.size:,} tokens."

    def _evaluate(self, text: Split, max_bytes: int) -> TextEvaluation:
        return self._model.evaluate_text(sample_corpus(text.x, max_bytes))

    @property
    def _model(self) -> LanguageModel:
        assert isinstance(self.setup.model, LanguageModel)
        return self.setup.model
