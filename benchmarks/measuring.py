"""Shared helpers: argument parsers, timers, result tables and measured subprocesses."""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event, Thread
from typing import NamedTuple

Job = Callable[[], object]

MAX_ROUNDS = 200
MEMORY_POLL_SECONDS = 0.05


class ProcessResult(NamedTuple):
    """A subprocess's output and wall time, and the peak memory of it or its largest child."""

    stdout: bytes
    seconds: float
    peak_resident_mb: float
    peak_anonymous_mb: float


def create_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )


def create_recipe_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser for a data source, recipes, a seed count and setting overrides."""
    parser = create_parser(description)
    parser.add_argument("data")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def time_job(job: Job) -> float:
    """Return the wall time of one call, in seconds."""
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def time_interleaved(jobs: Sequence[Job], round_count: int) -> list[float]:
    """Return each job's median seconds. Interleaving exposes all jobs to the same system load."""
    return compute_column_medians([[time_job(job) for job in jobs] for _ in range(round_count)])


def compute_column_medians(rows: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def compare_jobs(
    label: str,
    job: Job,
    baseline: Job | None = None,
    matmuls: Job | None = None,
    time_budget: float = 1.5,
) -> None:
    """Time the jobs for about `time_budget` seconds, and print their medians as a table row.

    The first round is a warm-up, unless it exceeds `time_budget`.
    """
    columns = {"seconds": job, "baseline_seconds": baseline, "matmul_seconds": matmuls}
    jobs = {name: function for name, function in columns.items() if function}
    medians = time_interleaved(list(jobs.values()), 1)
    round_count = min(MAX_ROUNDS, int(time_budget / sum(medians)))
    if round_count:
        medians = time_interleaved(list(jobs.values()), round_count)
    print_row(label, **dict(zip(jobs, medians, strict=True)))


def print_header(title: str, baseline_name: str) -> None:
    print(f"\n{title}\n")
    print(f"| Job | fwdfwd | {baseline_name} | Ratio | Products alone | Share |")
    print("|---|---|---|---|---|---|")


def print_row(
    label: str,
    seconds: float,
    baseline_seconds: float | None = None,
    matmul_seconds: float | None = None,
) -> None:
    """Print the durations, with `baseline_seconds` and `matmul_seconds` divided by `seconds`."""
    cells = [label, format_duration(seconds)]
    if baseline_seconds:
        cells += [format_duration(baseline_seconds), f"{baseline_seconds / seconds:.2f}×"]
    else:
        cells += ["", ""]
    if matmul_seconds:
        cells += [format_duration(matmul_seconds), f"{matmul_seconds / seconds:.0%}"]
    else:
        cells += ["", ""]
    print("|", " | ".join(cells), "|", flush=True)


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def format_mean_std(values: Sequence[float], decimals: int = 2) -> str:
    """Format the mean, and the standard deviation if there are several `values`."""
    suffix = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{suffix}"


def read_memory_mb(field: str, pid: int | str = "self") -> float:
    """Read a `field` of Linux's /proc/PID/status, such as VmHWM or RssAnon."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024e-6


def run_python(*arguments: str, **environment: str) -> ProcessResult:
    """Run Python in a subprocess, and measure its wall time and, on Linux, its peak memory."""
    peaks = {"VmHWM": 0.0, "RssAnon": 0.0}
    exited = Event()

    def poll_memory(pid: int) -> None:
        # A child's `ru_maxrss` would start from its parent's.
        while not exited.wait(MEMORY_POLL_SECONDS):
            with contextlib.suppress(OSError, TypeError):  # It has exited, or this is not Linux.
                pids = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
                for field, peak in peaks.items():
                    peaks[field] = max(peak, *(read_memory_mb(field, member) for member in pids))

    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        Thread(target=poll_memory, args=[process.pid], daemon=True).start()
        stdout, stderr = process.communicate()
        exited.set()
    if process.returncode:
        raise RuntimeError(
            f"python {' '.join(arguments)} exited with status {process.returncode}:\n"
            f"{stderr.decode()[-2000:]}"
        )
    seconds = time.perf_counter() - start_time
    return ProcessResult(stdout, seconds, peaks["VmHWM"], peaks["RssAnon"])


def run_benchmark_module(name: str, *arguments: str) -> ProcessResult:
    """Run a module of this directory in a subprocess, so that its peak memory is isolated."""
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return run_python("-m", name, *arguments, PYTHONPATH=os.pathsep.join(filter(None, paths)))


def run_cli(*arguments: str, **environment: str) -> ProcessResult:
    return run_python("-m", "fwdfwd", *arguments, **environment)


def run_train_command(data: str, *options: str, **environment: str) -> ProcessResult:
    """Run `fwdfwd train --json` on the CPU, with ./run as the run directory."""
    defaults = ["--device=cpu", "--json", "--out=run", "--overwrite"]
    return run_cli("train", data, *defaults, *options, **environment)


def parse_train_seconds(result: ProcessResult) -> float:
    """Return `train_seconds` from the JSON summary that a subprocess printed."""
    return json.loads(result.stdout)["train_seconds"]
