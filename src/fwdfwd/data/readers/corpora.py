"""Read a text file, a directory or archive of them, or a list of strings, as one corpus."""

import bz2
import csv
import gzip
import hashlib
import io
import lzma
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fwdfwd.data.corpus import CHUNK_BYTES, normalize_text
from fwdfwd.data.dataset import Dataset, Split, check_text_size
from fwdfwd.data.mapped import concatenate_stream
from fwdfwd.data.readers import archives
from fwdfwd.data.readers.decoding import decode_text
from fwdfwd.data.schema import Schema
from fwdfwd.errors import DataError

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_BUFFERED_BYTES = 64 << 20  # A larger file is streamed, so its encoding is not detected.
HEAD_BYTES = 1 << 16
HEAD_LINES = 100
TABLE_DELIMITERS = "\t;,|"
MIN_REGULAR_FRACTION = 0.8


def read_corpus(path: Path, schema: Schema) -> Dataset:
    """Read a file of any name, or join the text files of a directory or archive by their paths."""
    excluded = Counter[str]()
    if path.is_dir() or path.name.lower().endswith(archives.SUFFIXES):
        chunks = _iterate_members(path, schema.encoding, excluded)
    else:
        chunks = _iterate_chunks(path, path, schema.encoding)
    return Dataset(_create_split(chunks, path), schema=schema, excluded=excluded)


def join_texts(texts: object, schema: Schema) -> Dataset:
    """Join a sequence of strings, each of which starts on a new line."""
    items = list(texts) if isinstance(texts, Iterable) and not hasattr(texts, "columns") else [None]
    if not all(isinstance(item, str) for item in items):
        raise DataError(
            "A language model takes a text file, a directory of them, or a list of strings, "
            "without labels."
        )
    chunks = _join_documents([normalize_text(str(item))] for item in items)
    return Dataset(_create_split(chunks, "The list"), schema=schema)


def is_running_text(path: Path) -> bool:
    """Return whether `path` is a text file whose start is neither delimited rows nor numbers."""
    name = path.stem if path.suffix.lower() in OPENERS else path.name
    if not name.lower().endswith(TEXT_SUFFIXES):
        return False
    try:
        with _open_file(path, "rb") as file:
            head = file.read(HEAD_BYTES).replace(b"\0", b"")  # Delimiters are ASCII in UTF-16 too.
    except archives.READ_ERRORS:
        return True  # `read_corpus` reports it.
    lines = [line.decode("latin-1") for line in head.splitlines() if line.strip()][:HEAD_LINES]
    visible = "".join("".join(lines).split())
    if 2 * sum(character in "0123456789" for character in visible) > len(visible):
        return False
    has_quoted_header = bool(lines) and '" "' in lines[0]  # As R writes tables.
    for delimiter in TABLE_DELIMITERS + " " * has_quoted_header:
        widths = Counter(len(next(csv.reader([line], delimiter=delimiter))) for line in lines)
        widths.pop(1, None)
        if max(widths.values(), default=0) > max(1, MIN_REGULAR_FRACTION * len(lines)):
            return False
    return True


def _create_split(chunks: Iterable[bytes], source: object) -> Split:
    corpus = concatenate_stream(np.frombuffer(chunk, np.uint8) for chunk in chain([b""], chunks))
    if not len(corpus):
        raise DataError(f"{source} has no text.")
    return Split(corpus)


def _iterate_members(path: Path, encoding: str | None, excluded: Counter[str]) -> Iterator[bytes]:
    buffered_bytes = 0

    def load_member(member: archives.Member) -> Path | bytes:
        nonlocal buffered_bytes
        if not (member.name.lower().endswith(TEXT_SUFFIXES) and member.size):
            return b""
        if path.is_dir():
            return path / member.name
        buffered_bytes += member.size
        check_text_size(buffered_bytes, path)
        return member.read()

    def iterate_documents() -> Iterator[Iterator[bytes]]:
        digests = set()
        for name, content in sorted(archives.read_members(path, load_member).items()):
            if not content:
                excluded[f"files that are empty, hidden or not {'/'.join(TEXT_SUFFIXES)}"] += 1
                continue
            # A copy of a file could be in both the training text and the test text.
            digest = hashlib.sha256()
            for chunk in _iterate_chunks(content, name, encoding):
                digest.update(chunk)
            if digest.digest() in digests:
                excluded["copies of another file"] += 1
            else:
                digests.add(digest.digest())
                yield _iterate_chunks(content, name, encoding)
        if not digests:
            raise DataError(f"{path} has no text in any {', '.join(TEXT_SUFFIXES)} file.")

    return _join_documents(iterate_documents())


def _join_documents(documents: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    last_chunk = b"\n"
    for document in documents:
        if not last_chunk.endswith(b"\n"):
            last_chunk = b"\n"
            yield last_chunk
        for last_chunk in filter(None, document):
            yield last_chunk


def _iterate_chunks(content: Path | bytes, name: object, encoding: str | None) -> Iterator[bytes]:
    try:
        with _open_text(content, name, encoding) as file:
            # Ending at a line's end keeps a letter and its accents in one chunk.
            while text := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
                if "\0" in text:
                    raise DataError(f"{name} has NUL bytes, so it is binary or needs --encoding.")
                yield normalize_text(text)
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"Cannot decode {name}: {error}. Save it as UTF-8, or name its --encoding."
        ) from None
    except archives.READ_ERRORS as error:
        raise DataError(f"Cannot read {name}: {error}") from None


def _open_text(content: Path | bytes, name: object, encoding: str | None) -> TextIO:
    if isinstance(content, Path):
        with _open_file(content, "rb") as file:
            head = file.read(MAX_BUFFERED_BYTES + 1)
        if len(head) > MAX_BUFFERED_BYTES:
            return _open_file(content, "rt", encoding=encoding or "utf-8-sig")
        content = head
    if b"\0" * 8 in content[:HEAD_BYTES]:  # No Unicode encoding has this many in a row.
        raise DataError(f"{name} is a binary file, and a language model needs text.")
    return io.StringIO(decode_text(content, name, encoding), newline=None)


def _open_file(path: Path, mode: str, **options: str) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, mode, **options)
