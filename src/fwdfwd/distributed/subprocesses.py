"""Followers on this machine. They rendezvous through a private file, and bind to loopback only."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import joblib
import torch
import torch.distributed as dist

from fwdfwd.core.device import limit_threads
from fwdfwd.distributed.follower import READY
from fwdfwd.distributed.link import Link
from fwdfwd.errors import LinkError, SettingsError

MAX_PROCESSES = 64
FAILURE_REPORT_TIMEOUT = 1.0  # In seconds.
# Ctrl-C reaches every process in a terminal, and only the parent handles it.
FOLLOWER_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from fwdfwd.distributed.follower import main
main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
"""


class FollowerPool:
    """The subprocesses of ranks 1 and up.

    Args:
        store_path: The file of the `FileStore` through which they rendezvous.
    """

    def __init__(self, store_path: str) -> None:
        self.store_path = store_path
        self.processes: list[Any] = []
        self.link: Link | None = None

    def spawn_followers(self, process_count: int, thread_count: int) -> None:
        """Start all but the first of `process_count` processes, with `thread_count` threads."""
        environment = os.environ | {
            "OMP_NUM_THREADS": str(thread_count),
            "MKL_NUM_THREADS": str(thread_count),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        for rank in range(1, process_count):
            arguments = str(rank), str(process_count), self.store_path
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", FOLLOWER_PROGRAM, *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self.processes.append(process)

    def connect_followers(self, components: Mapping[str, Any]) -> Link:
        """Send the custom `components` by name, and return a link once every follower is ready."""
        payload = _serialise_components(components)
        for rank, process in enumerate(self.processes, 1):
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(payload)
            if process.stdout.readline() != READY:
                raise LinkError(f"Process {rank} exited during start-up.")
        self.link = Link(dist.FileStore(self.store_path), 0, len(self.processes) + 1, is_local=True)
        return self.link

    def terminate_followers(self, timeout: float = 0) -> list[str]:
        """Kill those that still run after `timeout` seconds. Return a message for each failure."""
        failures = []
        deadline = time.monotonic() + timeout
        processes = self.processes
        self.processes = []
        for rank, process in enumerate(processes, 1):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            exit_code = process.returncode
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                message = process.stdout.read().removeprefix(READY).decode(errors="replace")
            if not message and exit_code and exit_code < 0:
                message = f"It was killed by signal {-exit_code}. Did it run out of memory?"
            if message:
                failures.append(f"Process {rank}: {message}")
        if self.link:
            self.link.close()
        return failures


@contextlib.contextmanager
def open_follower_pool(process_count: int) -> Iterator[FollowerPool]:
    """Start the followers of a pipeline of `process_count` processes, and terminate them on exit.

    The processes divide the cores, unless OMP_NUM_THREADS sets the thread count of each.
    """
    if process_count > MAX_PROCESSES:
        raise SettingsError(
            f"processes must be at most {MAX_PROCESSES} on one machine, got {process_count}."
        )
    thread_count = torch.get_num_threads()
    if not os.environ.get("OMP_NUM_THREADS"):
        thread_count = max(1, min(thread_count, joblib.cpu_count() // process_count))
    with tempfile.TemporaryDirectory() as directory, limit_threads(thread_count):
        pool = FollowerPool(str(Path(directory, "store")))
        try:
            pool.spawn_followers(process_count, thread_count)
            yield pool
        except LinkError as error:
            failures = pool.terminate_followers(FAILURE_REPORT_TIMEOUT)
            error.args = ("\n".join(failures) or str(error),)
            raise
        finally:
            pool.terminate_followers()


def _serialise_components(components: Mapping[str, Any]) -> bytes:
    """Unlike pickle, cloudpickle supports lambdas, and definitions in a script or a notebook."""
    try:
        return cloudpickle.dumps(dict(components))
    except (TypeError, pickle.PicklingError) as error:
        raise SettingsError(
            f"A custom component cannot be serialised for another process: {error}"
        ) from None
