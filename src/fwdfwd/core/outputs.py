"""Atomic file output, and the check that protects files that fwdfwd did not write."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fwdfwd.errors import FwdFwdError, RunError

StrPath = str | os.PathLike[str]

TEMPORARY_PATTERN = ".fwdfwd.*.partial"
SIGNATURE_SEARCH_BYTES = 4096


@contextlib.contextmanager
def write_atomically(path: Path, error_type: type[FwdFwdError] = RunError) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block succeeds.

    A replaced file keeps its permissions. An OSError is raised again as `error_type`.
    """
    temporary_path = path.with_name(TEMPORARY_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        with temporary_path.open("xb") as file:
            with contextlib.suppress(OSError):  # A new file, or a file system without permissions.
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise error_type(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_file(path: Path, content: str | bytes, error_type: type[FwdFwdError] = RunError) -> None:
    """Write `content` atomically. Text is encoded as UTF-8."""
    with write_atomically(path, error_type) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def has_signature(path: Path, signature: bytes) -> bool:
    """Return whether `path` is a file with `signature` near its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(SIGNATURE_SEARCH_BYTES)


def check_replaceable(
    path: Path, signature: bytes | None, overwrite: bool, error_type: type[FwdFwdError] = RunError
) -> None:
    """Raise `error_type` if `path` exists, unless it has `signature` or `overwrite` is set.

    `signature` identifies fwdfwd's own output. It is None for a format with no metadata.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise error_type(f"{path} is not a regular file. Choose another path.")
    if overwrite or (signature and has_signature(path, signature)):
        return
    origin = ", and is not a report, figure or model written by fwdfwd" if signature else ""
    raise error_type(
        f"{path} exists already{origin}. Choose another path, or replace it with --overwrite "
        "(in Python, overwrite=True)."
    )
