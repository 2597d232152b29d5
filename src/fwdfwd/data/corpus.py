"""A corpus is running text without labels, held as a uint8 array of UTF-8. It may be on disk."""

import unicodedata
from collections.abc import Iterator
from itertools import chain

import numpy as np
import xxhash

from fwdfwd.data.mapped import Array, concatenate_chunks, iterate_chunks

CHUNK_BYTES = 1 << 20
SAMPLE_EXCERPT_COUNT = 64
MIN_PASSAGE_BYTES = 400  # Two texts share a passage of this length only if one copies the other.
MIN_SENTENCE_BYTES = 40
MAX_SENTENCE_HASHES = 1 << 16


def normalize_text(text: str) -> bytes:
    """Encode `text` as UTF-8, with Unix line ends and composed accents (NFC)."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text).encode(errors="replace")


def split_corpus(corpus: Array, fraction: float) -> tuple[Array, Array]:
    """Return views of the start of `corpus`, and of its last `fraction`."""
    boundary = _find_character_start(corpus, int((1 - fraction) * len(corpus)))
    return corpus[:boundary], corpus[boundary:]


def iterate_text(corpus: Array) -> Iterator[str]:
    """Decode `corpus` in consecutive chunks of about `CHUNK_BYTES`."""
    for start in range(0, len(corpus), CHUNK_BYTES):
        yield _slice_characters(corpus, start, start + CHUNK_BYTES).tobytes().decode()


def sample_corpus(corpus: Array, max_bytes: int) -> Array:
    """Return `corpus`, or if it exceeds `max_bytes`, evenly spaced excerpts of that total size."""
    if len(corpus) <= max_bytes:
        return corpus
    size = max_bytes // SAMPLE_EXCERPT_COUNT
    starts = (index * len(corpus) // SAMPLE_EXCERPT_COUNT for index in range(SAMPLE_EXCERPT_COUNT))
    return np.concatenate([_slice_characters(corpus, start, start + size) for start in starts])


def remove_passage(corpus: Array, passage: Array) -> Array:
    """Return `corpus` without its first copy of `passage`, or `corpus` itself if it has none."""
    for start in _find_occurrences(corpus, passage[:MIN_PASSAGE_BYTES].tobytes()):
        stop = start + len(passage)
        if corpus[start:stop].data == passage.data:
            chunks = chain(iterate_chunks(corpus[:start]), iterate_chunks(corpus[stop:]))
            return concatenate_chunks(chunks, (len(corpus) - len(passage),), np.uint8, on_disk=True)
    return corpus


def hash_sentences(corpus: Array) -> Array:
    """Return the lowest hashes of the long lines and sentences of `corpus`, sorted, as uint64.

    They are a random sample that any other text takes by the same rule.
    """
    hashes = np.empty(0, np.uint64)
    for text in iterate_text(corpus):
        sentences = text.encode().replace(b". ", b"\n").split(b"\n")
        new = [xxhash.xxh3_64_intdigest(s) for s in sentences if len(s) >= MIN_SENTENCE_BYTES]
        hashes = np.union1d(hashes, np.array(new, np.uint64))[:MAX_SENTENCE_HASHES]
    return hashes


def estimate_overlap(text: Array, known_hashes: Array) -> float:
    """Return the fraction of the sentences of `text` that are in a corpus, given its hashes."""
    hashes = hash_sentences(text)
    if len(known_hashes) == MAX_SENTENCE_HASHES:
        hashes = hashes[hashes <= known_hashes[-1]]
    return float(np.isin(hashes, known_hashes).mean()) if len(hashes) else 0.0


def _find_occurrences(corpus: Array, pattern: bytes) -> Iterator[int]:
    for start in range(0, len(corpus), CHUNK_BYTES):
        chunk = corpus[start : start + CHUNK_BYTES + len(pattern) - 1].tobytes()
        index = -1
        while (index := chunk.find(pattern, index + 1)) >= 0:
            yield start + index


def _slice_characters(corpus: Array, start: int, stop: int) -> Array:
    return corpus[_find_character_start(corpus, start) : _find_character_start(corpus, stop)]


def _find_character_start(corpus: Array, index: int) -> int:
    """Advance `index` past any continuation bytes, which have the form 10xxxxxx."""
    while index < len(corpus) and corpus[index] >> 6 == 2:
        index += 1
    return index
