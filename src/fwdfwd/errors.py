"""Errors that name a cause the user can act on. The command prints them without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# PyTorch raises RuntimeError for these, on the CPU, CUDA and MPS.
ALLOCATION_FAILURE = re.compile(
    "out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.I
)


class FwdFwdError(ValueError):
    """The base of every error that fwdfwd raises on purpose."""


class SettingsError(FwdFwdError):
    """A setting is unknown, out of range, or has no effect in its context."""


class DataError(FwdFwdError):
    """Data is missing, unreadable, or does not match the model."""


class RunError(FwdFwdError):
    """A run directory cannot be read or written."""


class LinkError(RunError):
    """A process of a pipelined run has stopped, or cannot be reached."""


class DivergenceError(FwdFwdError):
    """The loss or the weights grew without bound."""


class MissingComponentError(SettingsError):
    """A setting names a component that is neither built in nor registered."""


class ExportError(FwdFwdError):
    """A model cannot be written as ONNX."""


class InsufficientMemoryError(SettingsError):
    """The network or the data does not fit in the memory of the machine or the GPU."""


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise InsufficientMemoryError for a failed allocation. It also works as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or ALLOCATION_FAILURE.search(str(error))):
            raise
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InsufficientMemoryError(
            "Out of memory. Reduce widths, batch_size or the size of the data, or use a device "
            f"with more memory. Cause: {cause}"
        ) from None
