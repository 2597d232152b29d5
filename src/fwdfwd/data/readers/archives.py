"""Read the files of a directory, zip archive or tar archive without extracting them to disk."""

import lzma
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import FileIO
from pathlib import Path
from tarfile import TarError, TarFile
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from fwdfwd.data.progress import ProgressLogger
from fwdfwd.errors import DataError

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_FILE_COUNT = 10_000_000
MAX_EXPANSION_RATIO = 200
UNCHECKED_BYTES = 256 << 20  # Headers and padding alone let a small archive exceed the ratio.
READ_ERRORS = (EOFError, OSError, RuntimeError, lzma.LZMAError, TarError, BadZipFile, zlib.error)


class Member(NamedTuple):
    """A file with a relative POSIX `name`. `read` is valid only until the next member is listed."""

    name: str
    size: int = 0
    read: Callable[[], bytes] = bytes
    link_target: str = ""


def read_members(path: Path, load: Callable[[Member], Any]) -> dict[str, Any]:
    """Map each member's name to `load(member)`, to its link target's value, or to b"" if hidden."""
    is_archive = path.is_file()
    list_archive = _list_zip if path.suffix.lower() == ".zip" else _list_tar
    contents: dict[str, Any] = {}
    links: dict[str, str] = {}
    total_size = 0
    progress_logger = ProgressLogger(f"Files read from {path.name}")
    try:
        for member in list_archive(path) if is_archive else _list_directory(path):
            progress_logger.advance()
            total_size += member.size if is_archive else 0
            check_expansion(total_size, path)
            if progress_logger.completed > MAX_FILE_COUNT:
                raise DataError(f"{path} exceeds the limit of {MAX_FILE_COUNT:,} files.")
            if is_hidden(member.name):
                contents[member.name] = b""
            elif member.name in contents or member.name in links:
                raise DataError(f"{path} has two members named {member.name}. Extract it first.")
            elif not member.link_target:
                contents[member.name] = load(member)
            else:
                links[member.name] = member.link_target
    except READ_ERRORS as error:
        causes = "truncated, corrupt or encrypted, or uses a method such as Deflate64"
        advice = f" It is {causes}. Try extracting it." if is_archive else ""
        raise DataError(f"{path} cannot be read ({str(error).splitlines()[0]}).{advice}") from None
    for name, target in links.items():
        # `load` selects by name, so a target of another type may not have been read.
        if target not in contents or is_hidden(target) or Path(name).suffix != Path(target).suffix:
            raise DataError(f"{path} has an unresolved link, {name} -> {target}. Extract it first.")
        contents[name] = contents[target]
    return contents


def is_hidden(name: str) -> bool:
    """Return whether a component of a POSIX path starts with a dot or is macOS metadata."""
    return "/." in f"/{name}" or "__MACOSX" in name


def check_expansion(size: int, path: Path) -> None:
    """Reject the compressed file at `path` if its uncompressed `size` is implausibly large."""
    if size > UNCHECKED_BYTES and size > MAX_EXPANSION_RATIO * path.stat().st_size:
        raise DataError(f"{path} expands to over {MAX_EXPANSION_RATIO}× its size. Extract it.")


def _normalize_name(name: str) -> str:
    return os.path.normpath(name.replace("\\", "/")).replace(os.sep, "/").lstrip("/")


def _read_bytes(path: str) -> bytes:
    with FileIO(path) as file:  # `Path.read_bytes` takes half as long as decoding a small JPEG.
        return file.readall()


def _list_directory(directory: Path, prefix: str = "") -> Iterator[Member]:
    for entry in list(os.scandir(directory)):
        name = prefix + entry.name
        if entry.is_file():
            yield Member(name, entry.stat().st_size, partial(_read_bytes, entry.path))
        elif is_hidden(name) or directory.resolve().is_relative_to(os.path.realpath(entry)):
            yield Member(name)  # A link to an ancestor would recurse forever.
        elif entry.is_dir():
            yield from _list_directory(Path(entry), f"{name}/")
        else:
            raise DataError(f"{entry.path} is a broken link or a special file. Remove it.")


def _list_zip(path: Path) -> Iterator[Member]:
    try:
        archive = ZipFile(path, metadata_encoding="utf-8")  # Many writers omit the UTF-8 flag.
    except UnicodeDecodeError:
        archive = ZipFile(path)
    with archive:
        check_expansion(sum(info.file_size for info in archive.infolist()), path)
        for info in archive.infolist():
            name = _normalize_name(info.filename)
            if stat.S_ISLNK(info.external_attr >> 16):
                raise DataError(f"{name} in {path} is a symbolic link. Extract the archive first.")
            if not info.filename.endswith(("/", "\\")):
                yield Member(name, info.file_size, partial(archive.read, info))


def _list_tar(path: Path) -> Iterator[Member]:
    with TarFile.open(path) as archive:
        assert archive.fileobj
        for info in archive:
            name = _normalize_name(info.name)
            if info.isfile():
                # `extractfile` is slow, and only a sparse member is not contiguous in the stream.
                stream: Any = archive.extractfile(info) if info.issparse() else archive.fileobj
                yield Member(name, info.size, partial(stream.read, info.size))
            elif not info.isdir():
                target = f"{name}/../{info.linkname}" if info.issym() else info.linkname
                yield Member(name, link_target=_normalize_name(target))
        # tarfile stops silently at a corrupt header. Reading to the end also verifies the CRC.
        if set(archive.fileobj.read(1 << 20)) != {0}:
            raise EOFError("the end-of-archive marker is missing")
