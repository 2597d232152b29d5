"""Data sets that are fetched by name, checked, and kept in a cache."""

import logging
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

from fwdfwd.data.cache import get_cache_directory
from fwdfwd.data.progress import ProgressLogger
from fwdfwd.errors import DataError

log = logging.getLogger(__name__)

RETRY_DELAYS = 0, 1, 4  # Seconds before each round of attempts, which tries every mirror.
TIMEOUT_SECONDS = 30


class Download(NamedTuple):
    mirrors: tuple[str, ...]
    sha256: dict[str, str]


class _DownloadProgress(ProgressLogger):
    """The tqdm methods that pooch calls. It ends with `reset`, a full `update`, and `close`."""

    update = ProgressLogger.advance

    def reset(self) -> None:
        self.last_log_time = float("inf")

    close = reset


_CATALOG = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
DOWNLOADS = {name: Download(**values) for name, values in _CATALOG.items()}


def fetch_dataset(name: str) -> Path:
    """Return a data set's cached file or directory. Missing or corrupt files are downloaded."""
    paths = [_fetch_file(name, file) for file in DOWNLOADS[name].sha256]
    return paths[0] if len(paths) == 1 else paths[0].parent


def _fetch_file(name: str, file: str) -> Path:
    import pooch  # Slow to import, and most runs download nothing.

    pooch.get_logger().setLevel(logging.WARNING)  # It would print, unasked.
    mirrors, digests = DOWNLOADS[name]
    path = get_cache_directory() / name / file
    if not path.exists():
        log.info("Downloading %s to %s", file, path.parent)
    failures = {}
    for delay in RETRY_DELAYS:
        time.sleep(delay)
        for url in (mirror + file for mirror in mirrors):
            downloader = pooch.HTTPDownloader(
                _DownloadProgress(file), 1 << 16, timeout=TIMEOUT_SECONDS
            )
            try:
                pooch.retrieve(url, digests[file], file, path.parent, downloader=downloader)
                return path
            except (OSError, ValueError) as error:
                failures[url] = "wrong checksum" if "SHA256" in str(error) else str(error)[:200]
    causes = "".join(f"  {url}: {cause}\n" for url, cause in failures.items())
    local_name = file if len(digests) == 1 else "directory"
    raise DataError(
        f"Could not download {name}:\n{causes}To use a local copy of {', '.join(digests)}, pass "
        f"its path in place of the name: fwdfwd train path/to/{local_name}"
    )
