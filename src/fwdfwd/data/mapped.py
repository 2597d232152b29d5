"""Memory-mapped arrays, which the operating system pages in and out, and chunked access."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fwdfwd.data.cache import get_cache_directory
from fwdfwd.errors import DataError

Array = NDArray[Any]

LARGE_BYTES = 256 << 20  # An array up to this size is read into memory.
CHUNK_VALUES = 1 << 21


def is_mapped(x: object) -> bool:
    """Return whether `x` is a memory map of over `LARGE_BYTES`, or a view of one."""
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, mmap.mmap) and len(x) > LARGE_BYTES


def iterate_chunks(x: Any) -> Iterator[Any]:
    """Yield consecutive rows of `x` (rows, ...), about `CHUNK_VALUES` values at a time."""
    chunk_rows = max(1, CHUNK_VALUES // max(1, math.prod(x.shape[1:])))
    return (x[start : start + chunk_rows] for start in range(0, x.shape[0], chunk_rows))


def concatenate_chunks(
    chunks: Iterable[Array], shape: tuple[int, ...], dtype: Any, on_disk: bool
) -> Array:
    """Concatenate `chunks` along the first axis, holding one of them at a time.

    Args:
        chunks: Arrays of shape (chunk rows, *shape[1:]).
        shape: The shape of the result.
        dtype: The dtype of the result.
        on_disk: Whether a result of over `LARGE_BYTES` is a read-only map of a scratch file.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if on_disk and byte_count > LARGE_BYTES:
        return _spill_chunks(chunks, dtype, byte_count).reshape(shape)
    result = np.empty(shape, dtype)
    start = 0
    for chunk in chunks:
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def concatenate_stream(chunks: Iterator[Array]) -> Array:
    """Concatenate an unknown number of `chunks` of one dtype, on disk if they are large."""
    leading_chunks = []
    byte_count = 0
    for chunk in chunks:
        leading_chunks.append(chunk)
        byte_count += chunk.nbytes
        if byte_count > LARGE_BYTES:
            values = _spill_chunks(chain(leading_chunks, chunks), chunk.dtype, byte_count)
            return values.reshape(-1, *chunk.shape[1:])
    return np.concatenate(leading_chunks)


def map_scratch_file(write: Callable[[Any], None], byte_count: int) -> Array:
    """Write an anonymous file, which is freed even if the process is killed, and map it.

    Args:
        write: Writes the contents to the binary file that it is given.
        byte_count: The expected size, which is compared with the free disk space.

    Returns:
        A read-only uint8 array of the contents.
    """
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(directory).free
        if byte_count > free_bytes:
            raise OSError(f"only {free_bytes / 1e9:,.1f} GB is free")
        with tempfile.TemporaryFile(dir=directory) as file:
            write(file)
            file.flush()
            return np.memmap(file, np.uint8, "r").view(np.ndarray)
    except OSError as error:
        raise DataError(
            f"The data needs about {byte_count / 1e9:,.1f} GB of scratch space in {directory}: "
            f"{error.strerror or error}. Set FWDFWD_CACHE to a directory with enough free space."
        ) from None


def _spill_chunks(chunks: Iterable[Array], dtype: Any, byte_count: int) -> Array:
    buffers = (np.ascontiguousarray(chunk, dtype).data for chunk in chunks)
    return map_scratch_file(lambda file: file.writelines(buffers), byte_count).view(dtype)
