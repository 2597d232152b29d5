"""The bytes from which the fingerprint of a split is computed. They are part of the run format."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fwdfwd.data.mapped import iterate_chunks
from fwdfwd.data.rows import Array as Array
from fwdfwd.data.rows import Frame, Subset, is_sparse_matrix

CHUNK_LABELS = 1 << 16


def format_shape_and_labels(shape: tuple[int, ...], y: Array | None) -> Iterator[str]:
    """Yield `repr((shape, y.tolist()))` in pieces, to bound the memory."""
    if y is None:
        yield f"({shape}, None)"
        return
    if y.dtype.kind == "f" and not (y % 1).any() and (abs(y) < 2**63).all():
        y = y.astype(np.int64)
    yield f"({shape}, ["
    for start in range(0, len(y), CHUNK_LABELS):
        if start:
            yield ", "
        yield repr(y[start : start + CHUNK_LABELS].tolist())[1:-1]
    yield "])"


def serialize_inputs(x: Any) -> Iterator[bytes | memoryview]:
    if isinstance(x, Frame):
        yield from (chunk.tobytes() for chunk in iterate_chunks(x.numbers))
        yield from serialize_inputs(x.words.ravel())
    elif isinstance(x, Subset):
        yield from (chunk.data for chunk in iterate_chunks(x))
    elif is_sparse_matrix(x):
        for array in x.data, x.indices.astype(int), x.indptr.astype(int):
            yield array.tobytes()
    elif x.dtype == object:  # The terminator 0xFF never occurs in UTF-8.
        yield from (text.encode(errors="surrogatepass") + b"\xff" for text in x)
    else:
        yield x.data
