"""Detection of rows with equal inputs, as when a file was appended twice or a class oversampled."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from fwdfwd.data.mapped import Array, iterate_chunks
from fwdfwd.data.rows import Frame, is_sparse_matrix

SAMPLE_ROWS = 1000
# Expected numbers of other rows that equal a given row, if the columns were independent.
FEW_COLLISIONS = 0.01
MANY_COLLISIONS = 0.2
MAX_COPIES = 10  # If the mean row occurs more often, it is a combination of categories.


def hash_rows(x: Any, exact: bool = False) -> Array:
    """Return a uint64 hash of each row's values, whatever their dtype. Runs store these hashes.

    Unless `exact`, a table's fractions are rounded to float32, since formats keep different digits.
    """
    return np.fromiter(map(xxh3_64_intdigest, _serialize_rows(x, exact)), np.uint64, x.shape[0])


def find_first_occurrences(keys: Array) -> Array:
    """Return, for each element of `keys`, the index of the first element that equals it."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def find_members(hashes: Array, others: Array) -> Array:
    """Return a mask of the `hashes` that are among `others`. `np.isin` is several times slower."""
    ordered = np.sort(others)
    return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes


def estimate_collisions(x: Any) -> float:
    """Estimate how many rows of a table would equal a given row if its columns were independent."""
    order = np.random.RandomState(0).permutation(x.shape[0])
    sample = x[order[: min(SAMPLE_ROWS, 2 + (1 << 22) // x.shape[1])]]
    parts = [np.nan_to_num(sample.numbers), sample.words] if isinstance(x, Frame) else [sample]
    probability = 1.0
    for part in parts:
        chunk = part.toarray() if is_sparse_matrix(part) else part
        probability *= np.prod(((chunk[1:] == chunk[:-1]).sum(0) + 1) / len(chunk))
    return probability * x.shape[0]


def repeats_by_chance(x: Any, hashes: Array) -> bool:
    """Whether a table has so few possible rows that equal ones are independent observations."""
    expected = estimate_collisions(x)
    if expected < FEW_COLLISIONS:
        return False
    counts = np.unique(hashes, return_counts=True)[1]
    observed = (counts * (counts - 1)).sum() / len(hashes)
    return bool(counts.mean() > MAX_COPIES or expected >= max(MANY_COLLISIONS, observed / 2))


def _serialize_rows(x: Any, exact: bool) -> Iterator[Any]:
    if is_sparse_matrix(x):
        for span in map(slice, x.indptr[:-1].tolist(), x.indptr[1:].tolist()):
            yield x.indices[span].astype(np.int64).tobytes() + x.data[span].astype(float).tobytes()
    elif len(x.shape) == 1:
        yield from (text.encode(errors="surrogatepass") for text in x)
    else:
        for chunk in iterate_chunks(x):
            values = chunk.numbers if isinstance(x, Frame) else chunk.reshape(len(chunk), -1)
            values = np.add(values, 0.0, dtype=float, order="C")  # The addition turns −0 into 0.
            if isinstance(x, Frame):
                if not exact:
                    is_small = abs(values) < 1 << 24
                    values = np.where(is_small, values.astype(np.float32), np.rint(values))
                values[np.isnan(values)] = np.inf  # NaN has several bit patterns.
                words = map(str.encode, map("\0".join, chunk.words.tolist()))
                word_hashes = np.fromiter(map(xxh3_64_intdigest, words), np.uint64, len(values))
                values = np.column_stack([values.view(np.uint64), word_hashes])
            is_wide = values.shape[1] > 100
            yield from values if is_wide else values.view(f"V{values[0].nbytes}").ravel().tolist()
