"""The lock that gives a run or sweep directory a single writer."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from fwdfwd.core.outputs import TEMPORARY_PATTERN
from fwdfwd.errors import RunError

INTERNAL_PREFIX = ".fwdfwd."  # Of locks, temporary files and staging directories.
LOCK_FILE = ".fwdfwd.lock"
SOFT_LOCK_FILE = ".fwdfwd.softlock"
FLOCK_UNSUPPORTED = {errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS}


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, and delete the temporary files of a killed writer."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = _acquire_lock(directory)
    try:
        for path in directory.glob(TEMPORARY_PATTERN):
            path.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def is_unused(directory: Path) -> bool:
    """Return whether `directory` is absent, or holds only fwdfwd's locks and temporary files."""
    names = (path.name for path in directory.glob("*"))
    return not directory.is_file() and all(name.startswith(INTERNAL_PREFIX) for name in names)


def _acquire_lock(directory: Path) -> BaseFileLock:
    message = f"Another process is training in {directory}."
    lock: BaseFileLock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
        return lock
    except Timeout:
        raise RunError(message) from None
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED:
            raise RunError(f"Cannot lock {directory}: {error.strerror or error}") from None
    # Some network file systems lack flock. A soft lock records its process, and filelock removes
    # it if that process was on this host and has ended, which takes a second attempt.
    lock = SoftFileLock(directory / SOFT_LOCK_FILE)
    try:
        lock.acquire(timeout=0.2)
    except Timeout:
        raise RunError(f"{message} If none is, delete {directory / SOFT_LOCK_FILE}.") from None
    return lock
