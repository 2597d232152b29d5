"""Progress, notes and errors, all on standard error."""

import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import typer

from fwdfwd.errors import FwdFwdError, translate_memory_errors

if TYPE_CHECKING:
    import rich.progress

    from fwdfwd.methods.step_state import Progress
    from fwdfwd.runs.records import Epoch


MAX_EPOCH_LINES = 40  # Small data can take hundreds of epochs.


def print_stderr(line: object) -> None:
    print(line, file=sys.stderr, flush=True)  # Rich moves this above a live bar.


class ProgressHandler(logging.Handler):
    """Prints a line for each log record and epoch, and draws a progress bar on a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: rich.progress.Progress | None = None
        self.is_terminal = sys.stderr.isatty()
        self.first_epoch: Epoch | None = None

    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())

    def update_step(self, progress: "Progress") -> None:
        if self.is_terminal:
            self.bar = self.bar or _start_progress_bar(progress)
            self.bar.update(self.bar.task_ids[0], completed=progress.step + 1)

    def print_epoch(self, epoch: "Epoch") -> None:
        self.first_epoch = self.first_epoch or epoch
        interval = math.ceil(epoch.epochs / MAX_EPOCH_LINES)
        if epoch.epoch % interval and epoch.epoch < epoch.epochs:
            return
        fields = [
            f"epoch {epoch.epoch:{len(str(epoch.epochs))}}/{epoch.epochs}",
            # Beside a validation loss, the sum of the blocks' losses would mislead.
            f"loss {sum(epoch.losses) / (len(epoch.losses) if epoch.layer_losses else 1):.4f}",
        ]
        from fwdfwd.runs.records import get_metric  # It imports PyTorch.

        metric = get_metric(epoch)
        if (value := metric.get_value(epoch, "validation")) is not None:
            fields.append(f"validation {metric.title} {metric.format_value(value)}")
        fields.append(f"{epoch.samples_per_second:,.0f} samples/s")
        if not self.is_terminal and epoch is not self.first_epoch:
            fields.append(f"{_estimate_time_left(self.first_epoch, epoch)} left")
        print_stderr("  ".join(fields))


@contextmanager
def report_to_stderr() -> Iterator[ProgressHandler]:
    """Print the library's log records and warnings, and convert its errors to an exit status."""
    handler = ProgressHandler()
    logger = logging.getLogger("fwdfwd")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(), translate_memory_errors():
            warnings.showwarning = lambda message, *_, **__: print_stderr(f"Warning: {message}")
            yield handler
    except (FwdFwdError, OSError, KeyboardInterrupt) as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        print_stderr("Interrupted." if is_interrupt else f"Error: {error}")
        for note in getattr(error, "__notes__", []):
            print_stderr(note)
        raise typer.Exit(130 if is_interrupt else 2) from None
    finally:
        logger.removeHandler(handler)
        if handler.bar:
            handler.bar.stop()


def _estimate_time_left(first: "Epoch", latest: "Epoch") -> timedelta:
    """Exclude the time of the `first` epoch, which includes start-up."""
    elapsed_seconds = latest.train_seconds - first.train_seconds
    epoch_seconds = elapsed_seconds / max(1, latest.epoch - first.epoch)
    return timedelta(seconds=round(epoch_seconds * (latest.epochs - latest.epoch)))


def _start_progress_bar(progress: "Progress") -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = "training", BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left"
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
    bar.add_task("", total=progress.steps, completed=progress.step)
    bar.start()
    return bar
