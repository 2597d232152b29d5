"""Downloads and the derived cache, when the network or the disk fails."""

import errno
import hashlib
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from fwdfwd import DataError
from fwdfwd.data import cache, progress
from fwdfwd.data.readers import downloads

CONTENT = bytes(range(256)) * 1024


@pytest.fixture
def failures(monkeypatch):
    """Serve the data set "sample" on loopback. Each request first takes a failure from the list."""
    failures = []
    is_stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            failure = failures.pop(0) if failures else None
            if failure == "stall":
                is_stopping.wait()
                return
            self.send_response(503 if failure == "unavailable" else 200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(CONTENT[:1000] if failure else CONTENT)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    mirror = f"http://127.0.0.1:{server.server_port}/"
    download = downloads.Download((mirror,), {"sample.bin": hashlib.sha256(CONTENT).hexdigest()})
    monkeypatch.setitem(downloads.DOWNLOADS, "sample", download)
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield failures
    is_stopping.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("failure", ["unavailable", "truncated", "stall"])
def test_a_download_is_retried(failure, failures, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    failures.append(failure)
    assert downloads.fetch_dataset("sample").read_bytes() == CONTENT
    assert not failures


def test_a_download_that_keeps_failing_names_the_cause_and_leaves_no_file(failures):
    failures += ["unavailable"] * 3
    with pytest.raises(DataError, match=r"sample\.bin: 503"):
        downloads.fetch_dataset("sample")
    assert not failures
    assert not list((cache.get_cache_directory() / "sample").iterdir())


def test_a_download_reports_its_progress(failures, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fwdfwd"):
        downloads.fetch_dataset("sample")
    percentages = [message.split(",")[0] for message in caplog.messages if "%" in message]
    assert percentages == [f"sample.bin: {percent}%" for percent in (25, 50, 75, 100)]


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_the_derived_cache_survives_a_full_disk_and_missing_locks(monkeypatch):
    def get_value(value):
        return cache.get_or_compute("name", "key", lambda: {"value": np.array(value)})["value"]

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert get_value(1) == 1
    monkeypatch.setattr(cache, "FileLock", raise_disk_full)
    assert get_value(2) == 2
    assert get_value(3) == 2
