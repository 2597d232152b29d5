"""A run's files. Each is replaced atomically, by one process at a time.

A run that replaces another is written to the subdirectory PENDING. Renaming that to COMMITTED
switches readers to the new run in one step. Its files are then moved up one by one.
"""

import hashlib
import itertools
import json
import re
import shutil
import time
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from fwdfwd.config.validation import get_active_values, resolve_settings
from fwdfwd.core.outputs import StrPath, write_file
from fwdfwd.errors import MissingComponentError, RunError
from fwdfwd.methods.settings import Settings
from fwdfwd.runs import checkpoints
from fwdfwd.runs.locking import is_unused, lock_directory
from fwdfwd.runs.migrations import migrate_manifest
from fwdfwd.runs.records import FORMAT, Manifest, Metrics

MANIFEST = "fwdfwd.json"
CONFIG = "config.toml"
METRICS = "metrics.json"
CHECKPOINT = "checkpoint.safetensors"
ROW_HASHES = "training_row_hashes.safetensors"
INITIAL_WEIGHTS = "initial_weights.safetensors"
TENSORBOARD_DIRECTORY = "tensorboard"
TENSORBOARD_EVENTS = f"{TENSORBOARD_DIRECTORY}/events.out.tfevents.*"
PENDING = ".fwdfwd.pending"
COMMITTED = ".fwdfwd.committed"


class RunDirectory:
    """`path` has the files. `destination` differs from it for a run that will replace another."""

    def __init__(self, path: StrPath, destination: Path | None = None) -> None:
        self.path = Path(path).expanduser()
        self.destination = destination or self.path

    @classmethod
    def create_unique(cls, name: str) -> "RunDirectory":
        """Create a directory under ./runs, named after `name` and the current time."""
        stem = re.sub(r"[^\w.]+", "-", name) + time.strftime("-%Y%m%d-%H%M%S")
        Path("runs").mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
        return cls(path)

    @property
    def has_checkpoint(self) -> bool:
        return self._locate_file(CHECKPOINT).exists()

    @property
    def is_initialised(self) -> bool:
        return self._locate_file(MANIFEST).exists() and self._locate_file(CONFIG).exists()

    @property
    def has_results(self) -> bool:
        """Whether starting a new run in place would lose anything."""
        return self.has_checkpoint or self._locate_file(METRICS).exists()

    @property
    def staging(self) -> "RunDirectory":
        """The staging directory of a run that replaces this one at `commit`."""
        return RunDirectory(self.path / PENDING, self.path)

    def check_available(self, overwrite: bool) -> None:
        """Reject a directory of other files, or a run with results unless `overwrite` is set."""
        if not self._locate_file(MANIFEST).exists():
            if not is_unused(self.path):
                raise RunError(
                    f"{self.path} is neither a run nor an empty directory. Choose another --out."
                )
        elif self.has_results and not overwrite:
            raise RunError(
                f"{self.path} already holds a run. Continue it with `fwdfwd resume`, replace "
                "it with --overwrite (in Python, overwrite=True), or choose another directory."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the exclusive write lock, and first complete a `commit` that was interrupted."""
        with lock_directory(self.path):
            self._install_committed_files()
            yield

    def initialise(
        self,
        manifest: Manifest,
        settings: Settings,
        training_row_hashes: NDArray[np.uint64] | None = None,
        initial_weights: checkpoints.State | None = None,
    ) -> None:
        """Write a new run's first files. The config is last, and makes the run resumable.

        Args:
            manifest: The contents of MANIFEST.
            settings: The contents of CONFIG.
            training_row_hashes: Identifies the rows that the run trains or validates on.
            initial_weights: Those that the seed does not determine. They are kept until `commit`,
                for a run that is interrupted before its first checkpoint.
        """
        self.path.mkdir(exist_ok=True)
        self._delete_old_files()
        write_file(self.path / MANIFEST, manifest.model_dump_json(indent=2))
        if training_row_hashes is not None:
            hashes = torch.from_numpy(training_row_hashes.astype(np.uint64).view(np.int64))
            metadata = {"manifest": self._compute_manifest_digest()}
            checkpoints.write_tensors(self.path / ROW_HASHES, {"hashes": hashes}, metadata)
        if initial_weights:
            checkpoints.write_tensors(self.path / INITIAL_WEIGHTS, initial_weights, {})
        write_file(self.path / CONFIG, tomli_w.dumps(get_active_values(settings)))

    def commit(self) -> None:
        """Finalise this finished run. If it is staged, it replaces the run in `destination`."""
        if (self.path / INITIAL_WEIGHTS).exists():
            (self.path / INITIAL_WEIGHTS).unlink()
        if self.path != self.destination:
            self.path.rename(self.destination / COMMITTED)
            self.path = self.destination
            self._install_committed_files()

    def discard(self) -> None:
        """Delete this run if it is staged."""
        if self.path != self.destination and self.path.exists():
            (self.path / CONFIG).unlink(missing_ok=True)  # First, so that no remainder is resumed.
            shutil.rmtree(self.path)

    def clear_tensorboard(self) -> Path:
        """Delete any TensorBoard events, and return their directory."""
        for events in self.path.glob(TENSORBOARD_EVENTS):
            events.unlink()
        return self.path / TENSORBOARD_DIRECTORY

    def save_checkpoint(self, tensors: checkpoints.State, metrics: Metrics) -> None:
        """Write the metrics, and then the checkpoint.

        After a kill between the two, `restore_checkpoint` drops the extra epochs. The checkpoint
        has a copy of the metrics without timings, so that equal runs have equal bytes.
        """
        self.save_metrics(metrics)
        zero_timings = {"samples_per_second": 0.0, "train_seconds": 0.0}
        history = [epoch.model_copy(update=zero_timings) for epoch in metrics.history]
        metadata = {
            "epochs": str(len(history)),
            "description": self._compute_description_digest(),
            "metrics": Metrics(history=history, calibration=metrics.calibration).model_dump_json(),
        }
        checkpoints.write_tensors(self.path / CHECKPOINT, tensors, metadata)

    def save_metrics(self, metrics: Metrics) -> None:
        write_file(self.path / METRICS, metrics.model_dump_json(indent=2))

    def read_manifest(self) -> Manifest:
        if not self._locate_file(MANIFEST).exists():
            reason = f"it has no {MANIFEST}" if self.path.exists() else "it does not exist"
            raise RunError(f"{self.path} is not a run directory: {reason}.")
        with self._translate_read_errors(MANIFEST) as path:
            values = json.loads(path.read_bytes())
            if (version := values["format"]) <= FORMAT:
                return Manifest.model_validate(migrate_manifest(values))
        raise RunError(
            f"{self.path} has run format {version}, from a newer fwdfwd. This one reads up to "
            f"format {FORMAT}: upgrade it."
        )

    def read_config(self) -> dict[str, Any]:
        """Return the values in CONFIG, without validating them."""
        if not (self.is_initialised or self.has_results):
            raise RunError(
                f"{self.path} was interrupted before its {CONFIG} was written. Repeat the command "
                "that started it."
            )
        with self._translate_read_errors(CONFIG) as path:
            return tomllib.loads(path.read_text("utf-8"))

    def read_settings(self) -> Settings:
        """Return the validated settings. Their custom components must be registered."""
        values = self.read_config()
        with self._translate_read_errors(CONFIG):
            return resolve_settings(values)

    def restore_initial_weights(self, tensors: checkpoints.State) -> None:
        """Fill `tensors` with the `initial_weights` that were passed to `initialise`."""
        with self._translate_read_errors(INITIAL_WEIGHTS) as path:
            checkpoints.read_tensors(path, tensors)

    def restore_checkpoint(
        self, tensors: checkpoints.State, require_history: bool = True
    ) -> Metrics:
        """Fill the tensors from the checkpoint, and return the metrics up to it.

        If the metrics file is damaged, the checkpoint's copy is used, with a warning. A format-1
        checkpoint has no copy: that is an error with `require_history`.
        """
        with self._translate_read_errors(CHECKPOINT) as path:
            metadata = checkpoints.read_tensors(path, {})
            epoch_count = int(metadata["epochs"])
            description = metadata["description"]
            backup = None
            if "metrics" in metadata:
                backup = Metrics.model_validate_json(metadata["metrics"])
        if description != self._compute_description_digest():
            raise RunError(
                f"{CONFIG} or {MANIFEST} in {self.path} was edited or damaged after training. "
                "Restore it. To change settings, train a new run with the config as its --recipe."
            )
        with self._translate_read_errors(CHECKPOINT) as path:
            checkpoints.read_tensors(path, tensors)
        try:
            metrics = self._read_metrics(epoch_count)
        except RunError as error:
            if require_history and not backup:
                raise
            consequence = (
                "Predictions are unaffected. The timings are lost, and `fwdfwd resume` rebuilds "
                "the summary."
                if backup
                else "This format-1 run kept its calibration there, so predicted classes are "
                "unaffected, but probabilities are uncalibrated."
            )
            warnings.warn(f"{str(error).rstrip('.')}. {consequence}", stacklevel=4)
            return backup or Metrics(history=[])
        if backup and backup.calibration:
            metrics.calibration = backup.calibration
        return metrics

    def read_training_row_hashes(self) -> NDArray[np.uint64] | None:
        """Return the array that was passed to `initialise`, or None if it is absent or damaged."""
        path = self._locate_file(ROW_HASHES)
        try:
            hashes = torch.empty_like(checkpoints.map_tensors(path)["hashes"])
            metadata = checkpoints.read_tensors(path, {"hashes": hashes})
            is_current = metadata["manifest"] == self._compute_manifest_digest()
            if is_current and hashes.dtype == torch.int64:
                return hashes.numpy().view(np.uint64)
        except (OSError, ValueError, KeyError, SafetensorError):
            pass
        return None

    def map_checkpoint(self) -> dict[str, Tensor]:
        return checkpoints.map_tensors(self._locate_file(CHECKPOINT))

    def _locate_file(self, name: str) -> Path:
        committed_path = self.path / COMMITTED / name
        return committed_path if committed_path.exists() else self.path / name

    def _install_committed_files(self) -> None:
        """Move the files up from COMMITTED. It can be repeated after a kill at any point."""
        source = self.path / COMMITTED
        if not source.exists():
            return
        if (source / MANIFEST).exists():  # It moves first, so all files here are still the old.
            self._delete_old_files()
        names = MANIFEST, CONFIG, METRICS, CHECKPOINT, ROW_HASHES
        for path in [*(source / name for name in names), *source.glob(TENSORBOARD_EVENTS)]:
            if path.exists():
                target = self.path / path.relative_to(source)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        shutil.rmtree(source)

    def _delete_old_files(self) -> None:
        for name in CHECKPOINT, METRICS, CONFIG, ROW_HASHES, INITIAL_WEIGHTS:
            (self.path / name).unlink(missing_ok=True)
        self.clear_tensorboard()

    def _read_metrics(self, epoch_count: int) -> Metrics:
        with self._translate_read_errors(METRICS) as path:
            metrics = Metrics.model_validate_json(path.read_bytes())
            if len(metrics.history) < epoch_count:
                raise ValueError("it lacks epochs")
        if len(metrics.history) > epoch_count:  # Any calibration is for the later weights.
            return Metrics(history=metrics.history[:epoch_count])
        return metrics

    def _compute_description_digest(self) -> str:
        """Hash the parsed manifest and config, so that comments and line endings are ignored."""
        manifest = json.loads(self._locate_file(MANIFEST).read_bytes())
        settings = tomllib.loads(self._locate_file(CONFIG).read_text("utf-8"))
        return _compute_digest([manifest, settings])

    def _compute_manifest_digest(self) -> str:
        return _compute_digest(json.loads(self._locate_file(MANIFEST).read_bytes()))

    @contextmanager
    def _translate_read_errors(self, name: str) -> Iterator[Path]:
        path = self._locate_file(name)
        try:
            yield path
        except MissingComponentError as error:
            raise MissingComponentError(f"{self.path} was trained with {error}") from None
        except checkpoints.StateMismatchError as error:
            raise RunError(
                f"{path} does not match the network: {error}. A custom component differs from the "
                "one used in training, or the file is corrupt."
            ) from None
        except FileNotFoundError:
            raise RunError(f"{path} is missing.") from None
        except OSError as error:
            raise RunError(f"Cannot read {path}: {error.strerror or error}") from None
        except (ValueError, KeyError, TypeError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise RunError(f"{path} is corrupt or truncated: {cause}") from None


def _compute_digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
