"""A disk cache for compiled functions, built on Numba's private classes.

The public `cache=True` loads Numba's whole compiler (half a second and 60 MB), ignores changes to
inlined code from other files, and raises on a full disk. If the private classes change, or no cache
directory is writable, each process compiles the functions that it uses.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

SOURCE_DIRECTORY = Path(__file__).parent


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache the compilations of `dispatcher`, a result of `numba.njit`, if that is possible."""
    with contextlib.suppress(Exception):
        dispatcher._cache = _create_cache(dispatcher.py_func)


def _create_cache(function: Callable[..., Any]) -> Any:
    from numba.core.caching import FunctionCache, IndexDataCacheFile
    from numba.core.runtime import rtsys

    class BestEffortCache(FunctionCache):  # type: ignore[misc]
        """Treats any failure, of the disk or of the private API, as a cache miss."""

        def load_overload(self, signature: Any, context: Any) -> Any:
            with contextlib.suppress(Exception):
                rtsys.initialize(context)  # Cached code needs only the runtime, not the compiler.
                return self._load_overload(signature, context)
            return None

        def save_overload(self, *arguments: Any) -> None:
            with contextlib.suppress(Exception):
                super().save_overload(*arguments)

    disk_cache = BestEffortCache(function)
    # The digest is in the file names, so that after a failed write no index points at stale code.
    stamp = disk_cache._impl.locator.get_source_stamp()
    versions = repr([stamp, numba.__version__, _compute_sources_digest(SOURCE_DIRECTORY)])
    digest = hashlib.sha256(versions.encode()).hexdigest()[:12]
    name = f"{disk_cache._impl.filename_base}-{digest}"
    disk_cache._cache_file = IndexDataCacheFile(disk_cache.cache_path, name, stamp)
    return disk_cache


@cache
def _compute_sources_digest(directory: Path) -> str:
    paths = sorted(directory.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
