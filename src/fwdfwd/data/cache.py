"""A disk cache for arrays that are slow to compute."""

import contextlib
import logging
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import NDArray

from fwdfwd.core.outputs import write_atomically
from fwdfwd.errors import RunError

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]

MAX_BYTES = 1 << 30  # Above this, the least recently used entries are evicted.


def get_cache_directory() -> Path:
    """Return the directory for downloads, cached arrays and scratch files."""
    return Path(os.environ.get("FWDFWD_CACHE") or platformdirs.user_cache_dir("fwdfwd"))


def get_or_compute(name: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Return the cached result of `compute`. Concurrent callers wait for the first to finish.

    If the cache is corrupt, full, read-only or cannot be locked, the result is computed again.

    Args:
        name: What the arrays are, for the file name and the log.
        key: A hexadecimal digest of all that the result depends on.
        compute: Returns the arrays by name.
    """
    path = get_cache_directory() / "derived" / f"{name.replace(' ', '-')}-{key[:32]}.npz"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The data may be private.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
            with path.open("rb") as file:
                arrays = dict(np.load(file, allow_pickle=False))  # A zip checks its own CRCs.
            os.utime(path)
            log.info("Using the cached %s in %s", name, path.parent)
            return arrays
        arrays = compute()
        with contextlib.suppress(OSError, RunError):
            with write_atomically(path) as output:
                np.savez(output, **arrays)  # type: ignore[arg-type]
            _evict_old_entries(path.parent)
        return arrays


def _evict_old_entries(directory: Path) -> None:
    newest, *others = sorted(directory.glob("*.npz"), key=lambda file: -file.stat().st_mtime)
    total_bytes = newest.stat().st_size
    for file in others:
        total_bytes += file.stat().st_size
        if total_bytes > MAX_BYTES:
            file.unlink()
