"""Each epoch's metrics as TensorBoard events, in a subdirectory of the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from fwdfwd.errors import SettingsError
from fwdfwd.runs.records import Epoch


def require_tensorboard() -> None:
    """Raise a `SettingsError` if TensorBoard is not installed."""
    if not find_spec("tensorboard"):
        raise SettingsError('This needs TensorBoard. In the clone: pip install ".[tensorboard]"')


@contextmanager
def open_event_writer(
    directory: Path, history: Sequence[Epoch]
) -> Iterator[Callable[[Epoch], None]]:
    """Write `history` to `directory`, and yield a function that writes one more epoch."""
    require_tensorboard()
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(directory)) as writer:

        def write_epoch(epoch: Epoch) -> None:
            tags = {"validation_error", "validation_loss", "validation_rmse", "samples_per_second"}
            scalars = epoch.model_dump(include=tags, exclude_none=True)
            scalars |= {f"loss/{number}": loss for number, loss in enumerate(epoch.losses, 1)}
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, epoch.epoch)
            writer.flush()

        for epoch in history:
            write_epoch(epoch)
        yield write_epoch
