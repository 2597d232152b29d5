"""Executes a plan in local processes through joblib, or on a Dask cluster."""

import contextlib
import logging
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import torch
from joblib.externals.loky.process_executor import TerminatedWorkerError

from fwdfwd.core.device import limit_threads, select_device
from fwdfwd.core.outputs import write_file
from fwdfwd.data.inputs import Inputs
from fwdfwd.errors import DivergenceError, FwdFwdError, RunError, SettingsError
from fwdfwd.nn.components import register_all
from fwdfwd.runs import launch
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.locking import is_unused, lock_directory
from fwdfwd.runs.records import get_metric
from fwdfwd.runs.run import Run
from fwdfwd.sweeps.plan import Job, Plan
from fwdfwd.sweeps.results import MARKER_FILE, RUNS_DIRECTORY, Outcome, Sweep

log = logging.getLogger(__name__)

OUTCOME_FILE = "outcome.json"
WORKER_TIMEOUT = 30  # In seconds.


@dataclass(frozen=True)
class Workers:
    """Where jobs run: in `jobs` local processes, or on the workers of the scheduler `dask`."""

    jobs: int | None = None
    dask: str | None = None
    device: str = "auto"

    def allocate_cores(self, run_count: int) -> tuple[int, int]:
        """Return the numbers of processes and of threads in each. A GPU defaults to one process."""
        if self.jobs is not None and self.dask:
            raise SettingsError("jobs is for local sweeps. With Dask, its workers set the number.")
        if self.jobs is not None and self.jobs < 1:
            raise SettingsError("jobs must be 1 or more. Omit it to use every core.")
        if self.dask:
            return 1, 1
        core_count = min(joblib.cpu_count(), torch.get_num_threads())
        default_count = core_count if select_device(self.device).type == "cpu" else 1
        process_count = max(1, min(self.jobs or default_count, run_count))
        return process_count, max(1, core_count // process_count)


def run_sweep(plan: Plan, directory: Path, workers: Workers) -> Sweep:
    """Run the jobs that have no outcome in `directory` yet, and save the results there."""
    if not ((directory / MARKER_FILE).exists() or is_unused(directory)):
        raise RunError(
            f"{directory} is neither a sweep nor an empty directory. Choose another --out."
        )
    # Counting all jobs gives a resumed sweep the same threads, and so the same rounding.
    process_count, thread_count = workers.allocate_cores(len(plan.jobs))
    with lock_directory(directory):
        (directory / MARKER_FILE).touch()
        outcomes = read_outcomes(plan, directory)
        pending = [job for name, job in plan.jobs.items() if name not in outcomes]
        log.info(
            "Cells: %d. Runs: %d, of which %d are done. They go in %s",
            len(plan.cells),
            len(plan.jobs),
            len(outcomes),
            directory,
        )
        if workers.dask:
            results = _run_on_cluster(pending, directory, workers.dask, workers.device)
        else:
            results = _run_locally(pending, directory, workers.device, process_count, thread_count)
        start_time = time.monotonic()
        try:
            for count, outcome in enumerate(results, 1):
                name = str(outcome.name)
                outcomes[name] = outcome
                seconds_left = (time.monotonic() - start_time) * (len(pending) / count - 1)
                progress = f"{len(outcomes)}/{len(plan.jobs)}"
                _log_outcome(plan.jobs[name], outcome, progress, seconds_left)
        except KeyboardInterrupt as error:
            error.__notes__ = ["Run the same command again to continue."]  # Replaces a run's note.
            raise
        _log_unlisted_runs(plan, directory)
        cells = [
            cell.model_copy(update={"runs": [outcomes.get(str(r.name), r) for r in cell.runs]})
            for cell in plan.cells
        ]
        notes = {note for outcome in outcomes.values() for note in outcome.warnings}
        sweep = Sweep(cells=cells, notes=sorted(notes), path=directory)
        sweep.save()
        return sweep


def read_outcomes(plan: Plan, directory: Path) -> dict[str, Outcome]:
    """Return the outcomes of the jobs that finished or diverged. Other failures are retried."""
    outcomes = {}
    for name in plan.jobs:
        with contextlib.suppress(OSError, ValueError):
            path = directory / RUNS_DIRECTORY / name / OUTCOME_FILE
            outcomes[name] = Outcome.model_validate_json(path.read_bytes())
    return outcomes


def _log_outcome(job: Job, outcome: Outcome, progress: str, seconds_left: float) -> None:
    if outcome.error:
        result = f"failed: {outcome.error}"
    else:
        assert outcome.summary
        metric = get_metric(outcome.summary)
        value = metric.get_value(outcome.summary, "validation") or 0.0
        result = f"validation {metric.title} {metric.format_value(value)}"
    time_left = timedelta(seconds=round(seconds_left))
    log.info("run %s  %s  %s  %s left", progress, job.label, result, time_left)


def _log_unlisted_runs(plan: Plan, directory: Path) -> None:
    names = {path.parent.name for path in directory.glob(f"{RUNS_DIRECTORY}/*/{OUTCOME_FILE}")}
    if unlisted := names - plan.jobs.keys():
        log.info(
            "%s contains %d earlier runs that this sweep does not include. They are kept, but are "
            "not in its table: list their values too, to have them ranked.",
            directory,
            len(unlisted),
        )


def _run_locally(
    jobs: list[Job], directory: Path, device: str, process_count: int, thread_count: int
) -> Iterator[Outcome]:
    """Yield outcomes in the order of completion."""
    pending = {job.name: job for job in jobs}
    # A killed process terminates the pool, so the jobs that were running are retried one by one.
    interrupted: list[Job] = []
    task = joblib.delayed(run_job)
    with joblib.parallel_config("loky", inner_max_num_threads=thread_count):
        while pending:
            batch = [interrupted.pop()] if interrupted else list(pending.values())
            parallel = joblib.Parallel(process_count, return_as="generator_unordered", batch_size=1)
            calls = (task(job, directory.absolute(), device, thread_count) for job in batch)
            try:
                for outcome in parallel(calls):
                    del pending[str(outcome.name)]
                    yield outcome
            except TerminatedWorkerError:
                if len(batch) > 1:
                    interrupted = list(pending.values())[:process_count]
                else:
                    yield _make_killed_outcome(pending.pop(batch[0].name))


def _make_killed_outcome(job: Job) -> Outcome:
    error = "Its process was killed: out of memory?"
    return Outcome(name=job.name, seed=job.settings.seed, error=error)


def _run_on_cluster(
    jobs: list[Job], directory: Path, address: str, device: str
) -> Iterator[Outcome]:
    """Use Dask's own futures, because joblib's Dask backend hangs when a worker is killed."""
    try:
        from distributed import Client, KilledWorker, wait
    except ImportError:
        raise SettingsError('A cluster needs Dask. In the clone: pip install ".[dask]"') from None
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        tasks = (
            partial(run_job, job, directory.absolute(), device, thread_count=1) for job in jobs
        )
        futures = [client.submit(task, pure=False) for task in tasks]
        pending = dict(zip(futures, jobs, strict=True))
        while pending:
            try:
                client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
            except TimeoutError:
                raise SettingsError(
                    f"{address} has no workers. Start some: dask worker {address}"
                ) from None
            with contextlib.suppress(TimeoutError):  # Check again that workers remain.
                wait(list(pending), timeout=WORKER_TIMEOUT, return_when="FIRST_COMPLETED")
            for future in [future for future in pending if future.done()]:
                job = pending.pop(future)
                try:
                    yield future.result()
                except KilledWorker:
                    yield _make_killed_outcome(job)


def run_job(job: Job, directory: Path, device: str, thread_count: int) -> Outcome:
    """Train or resume a run. An exception becomes its outcome, so that other jobs continue."""
    if not (directory / MARKER_FILE).exists():
        raise RunError(
            f"A worker cannot access {directory}. Choose an --out that every machine shares."
        )
    outcome = Outcome(name=job.name, seed=job.settings.seed)
    run_directory = RunDirectory(directory / RUNS_DIRECTORY / job.name)
    register_all(job.components)
    try:
        with isolate_run(thread_count) as messages:
            run = _start_or_resume(job, run_directory, device)
        outcome.warnings = messages
        metric = get_metric(run.history[-1])
        if metric.get_value(run.history[-1], "validation") is None:
            raise RunError("There are too few rows to hold out a validation split.")
        outcome.summary = run.summary
        outcome.curve = [metric.get_value(epoch, "validation") or 0.0 for epoch in run.history]
        test_values = (metric.get_value(epoch, "test") for epoch in run.history)
        outcome.test_curve = [value for value in test_values if value is not None]
    except Exception as error:
        outcome.error = str(error) if isinstance(error, FwdFwdError) else repr(error)
        outcome.diverged = isinstance(error, DivergenceError)
    if outcome.summary or outcome.diverged:
        write_file(run_directory.path / OUTCOME_FILE, outcome.model_dump_json())
    return outcome


def _start_or_resume(job: Job, directory: RunDirectory, device: str) -> Run:
    if directory.has_checkpoint:
        return launch.resume_run(
            directory,
            lambda manifest: Inputs.read(job.data.source, job.data.test, manifest.input_schema),
            device,
        )
    inputs = job.data.read_inputs()
    return launch.start_run(
        inputs, job.settings, job.recipe, select_device(device), directory.path, overwrite=True
    )


@contextlib.contextmanager
def isolate_run(thread_count: int) -> Iterator[list[str]]:
    """Limit a run's threads, suppress its INFO logs, and yield a list of its UserWarnings.

    The warnings of other threads are displayed as usual.
    """
    messages: list[str] = []
    thread_id = threading.get_ident()
    show_warning = warnings.showwarning

    def collect_warning(message: Any, category: type[Warning], *location: Any) -> None:
        if threading.get_ident() != thread_id:
            show_warning(message, category, *location)
        elif category is UserWarning:
            messages.append(str(message))

    logger = logging.getLogger("fwdfwd")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with limit_threads(thread_count), warnings.catch_warnings():
            warnings.filterwarnings("always", module=r"fwdfwd\.")
            warnings.showwarning = collect_warning  # type: ignore[assignment]
            yield messages
    finally:
        logger.setLevel(level)
