"""Sweeps across processes and clusters."""

import dataclasses
import os
import signal
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
from helpers import make_blobs, run_command
from sweep_helpers import SMALL_OPTIONS, SMALL_SETTINGS, run_small_sweep

import fwdfwd
from fwdfwd.sweeps.grids import load_grids
from fwdfwd.sweeps.plan import create_plan
from fwdfwd.sweeps.running import Workers, run_sweep

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def get_validation_errors(result):
    return [[run.summary.validation_error for run in cell.runs] for cell in result.cells]


@requires_posix
def test_an_interrupted_parallel_sweep_continues_to_the_same_table():
    arguments = [
        "sweep",
        *SMALL_OPTIONS,
        "--set",
        "epochs=20",
        "--vary",
        "sharpness=4,16",
        "--seeds",
        "2",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "fwdfwd", *arguments, "--jobs", "2", "--out", "resumed"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's & ignores it.
    ) as process:
        next(line for line in process.stderr if line.startswith("run 1/"))
        os.killpg(process.pid, signal.SIGINT)  # As Ctrl-C does.
        stderr = process.stderr.read()
    assert process.returncode == 130
    assert "again to continue" in stderr
    assert "Traceback" not in stderr
    assert (
        "of which 0 are done" not in run_command(*arguments, "--jobs", 1, "--out", "resumed").stderr
    )
    run_command(*arguments, "--jobs", 1, "--out", "expected")
    resumed = get_validation_errors(fwdfwd.Sweep.load("resumed"))
    expected = get_validation_errors(fwdfwd.Sweep.load("expected"))
    assert np.allclose(
        resumed, expected, atol=1.5
    )  # The thread counts differ, and so the rounding.


class KillOnUnpickle(str):
    """Kills the process that unpickles it, as running out of memory would."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@requires_posix
def test_a_killed_worker_fails_only_its_own_run(tmp_path):
    job_plan = create_plan(load_grids(data=make_blobs(), seeds=3, set=SMALL_SETTINGS))
    job = list(job_plan.jobs.values())[1]
    job_plan.jobs[job.name] = dataclasses.replace(job, recipe=KillOnUnpickle())
    result = run_sweep(job_plan, tmp_path / "s", Workers(jobs=2, device="cpu"))
    assert [bool(run.summary) for run in result.best.runs] == [True, False, True]
    assert "killed" in result.best.errors[0]
    threads = fwdfwd.load(result.folder(result.best.runs[0])).manifest.threads
    assert threads == max(1, min(joblib.cpu_count(), torch.get_num_threads()) // 2)


def test_a_dask_cluster_gives_the_local_results():
    distributed = pytest.importorskip("distributed")
    options = {
        "n_workers": 1,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster:
        remote = run_small_sweep(
            {"sharpness": [4, 16]}, jobs=None, dask=cluster.scheduler_address, out="a"
        )
        with cluster.get_client() as client:
            task_counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(task_counts.values()) >= 4
    assert get_validation_errors(remote) == get_validation_errors(
        run_small_sweep({"sharpness": [4, 16]}, out="b")
    )


def test_a_killed_dask_worker_is_recorded_as_a_failed_run(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    submit = distributed.Client.submit
    job_plan = create_plan(load_grids(data=make_blobs(), seeds=1, set=SMALL_SETTINGS))

    def submit_exit(client, task, **options):
        """The worker exits without importing PyTorch, which keeps the test fast."""
        return submit(client, os._exit, 1, **options)

    monkeypatch.setattr(distributed.Client, "submit", submit_exit)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, scheduler_kwargs={"allowed_failures": 0}, **options
    ) as cluster:
        run_sweep(job_plan, tmp_path / "s", Workers(dask=cluster.scheduler_address))
    assert "killed" in fwdfwd.Sweep.load("s").best.errors[0]
