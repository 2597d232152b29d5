"""Kills, corruption and exhausted resources cause no data loss and no traceback."""

import errno
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_SETTINGS, make_blobs, run_command, run_python, train_small
from run_helpers import STORED_DIRECTORY, read_checkpoint_bytes, requires_posix

import fwdfwd
from fwdfwd import RunError, cli
from fwdfwd.methods.every_layer import EveryLayer
from fwdfwd.runs import memory, recording
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.locking import lock_directory

DATA = make_blobs(90)
RUN_FILES = {"fwdfwd.json", "config.toml", "metrics.json", "checkpoint.safetensors"}
RUN_FILES |= {"training_row_hashes.safetensors"}


@pytest.fixture(autouse=True)
def _save_every_epoch(monkeypatch):
    monkeypatch.setattr(recording, "MAX_CHECKPOINT_FRACTION", 1e9)


def train_run(out="run", **overrides):
    return train_small(DATA, out=out, **overrides)


def predict_probabilities(path="run"):
    return fwdfwd.load(path, device="cpu").predict_proba(DATA[0]).tolist()


def list_files(path):
    return set(os.listdir(path)) - {".fwdfwd.lock"}  # noqa: PTH208


def make_failing_callback(error):
    def callback(*_, **__):
        raise error

    return callback


@contextmanager
def snapshot_before_each_change(directory):
    """Yield copies of `directory`, as a kill before each file operation would leave it."""
    snapshots = []

    def add_snapshot_to(operation):
        def snapshot_and_call(*arguments, **options):
            if Path(directory).exists():
                snapshots.append(shutil.copytree(directory, Path(f"snapshot-{len(snapshots)}")))
            return operation(*arguments, **options)

        return snapshot_and_call

    with pytest.MonkeyPatch.context() as patch:
        for name in "rename", "replace", "rmdir", "unlink":
            patch.setattr(os, name, add_snapshot_to(getattr(os, name)))
        yield snapshots


def test_kill_at_any_point_of_an_overwrite_leaves_a_complete_run():
    train_run()
    old_probabilities = predict_probabilities()
    Path("run/notes.txt").write_text("mine")
    with snapshot_before_each_change("run") as snapshots:
        train_run(overwrite=True, seed=1, widths=[16, 8])
    new_probabilities = predict_probabilities()
    versions = [
        [old_probabilities, new_probabilities].index(predict_probabilities(path))
        for path in snapshots
    ]
    assert versions == sorted(versions)
    assert set(versions) == {0, 1}
    for path in snapshots:
        is_resumable = (path / ".fwdfwd.pending/config.toml").exists() or predict_probabilities(
            path
        ) == new_probabilities
        fwdfwd.resume(path, data=DATA)
        assert predict_probabilities(path) == (
            new_probabilities if is_resumable else old_probabilities
        )
        assert list_files(path) == {*RUN_FILES, "notes.txt"}


def test_kill_at_any_point_of_a_first_run_is_recoverable():
    with snapshot_before_each_change("run") as snapshots:
        train_run()
    for path in snapshots:
        if (path / "config.toml").exists():
            fwdfwd.resume(path, data=DATA)
        else:
            train_run(path)
        assert read_checkpoint_bytes(path) == read_checkpoint_bytes("run")
        assert list_files(path) == RUN_FILES


@pytest.mark.parametrize("overwrite", [False, True])
def test_kill_at_any_point_of_an_estimator_save_is_recoverable(overwrite):
    model = fwdfwd.FFClassifier(widths=[8], epochs=1, device="cpu", random_state=0).fit(*DATA)
    old_probabilities = train_run().predict_proba(DATA[0]).tolist() if overwrite else None
    with snapshot_before_each_change("run") as snapshots:
        model.save("run", overwrite=overwrite)
    new_probabilities = predict_probabilities()
    for path in snapshots:
        has_run = RunDirectory(path).has_checkpoint
        probabilities = predict_probabilities(path) if has_run else None
        assert probabilities in (old_probabilities, new_probabilities)
        if has_run:
            fwdfwd.resume(path)
        saved_run = model.save(path, overwrite=has_run)
        assert saved_run.predict_proba(DATA[0]).tolist() == new_probabilities
        assert list_files(path) == RUN_FILES


def test_kill_at_any_point_of_a_sweep_is_recoverable():
    def run_sweep(out):
        sweep = fwdfwd.sweep(
            DATA, seeds=1, jobs=1, out=out, settings=SMALL_SETTINGS | {"epochs": 1}
        )
        return predict_probabilities(sweep.folder(sweep.best.runs[0]))

    with snapshot_before_each_change("sweep") as snapshots:
        expected = run_sweep("sweep")
    for path in snapshots:
        assert run_sweep(path) == expected
        assert list_files(path) == list_files("sweep")


def test_overwrite_that_diverges_is_discarded():
    train_run()
    expected = predict_probabilities()
    with pytest.raises(fwdfwd.DivergenceError):
        train_run(overwrite=True, learning_rate=1e12)
    assert predict_probabilities() == expected
    assert list_files("run") == RUN_FILES


def test_interrupted_overwrite_names_the_run_to_resume():
    train_run()
    with pytest.raises(KeyboardInterrupt, match=r"fwdfwd\.resume\('run', data="):
        train_run(overwrite=True, seed=1, on_epoch=make_failing_callback(KeyboardInterrupt))
    assert fwdfwd.load("run").settings.seed == 0
    run = fwdfwd.resume("run", data=DATA)
    assert (run.path, run.settings.seed) == (Path("run"), 1)


@pytest.mark.parametrize("content", [None, b"", b'{"history": [', b"\xff\x00", b'{"history": []}'])
def test_damaged_metrics_change_no_probability_and_resume_rebuilds_them(content):
    summary = train_run(validation=0.3).summary
    expected = predict_probabilities()
    assert summary.scales["goodness"] != 16
    path = Path("run/metrics.json")
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    with pytest.warns(UserWarning, match=r"metrics\.json"):
        assert predict_probabilities() == expected
    with pytest.warns(UserWarning, match=r"metrics\.json"):
        rebuilt = fwdfwd.resume("run", data=DATA).summary
    assert (rebuilt.test_error, rebuilt.scales) == (summary.test_error, summary.scales)
    assert predict_probabilities() == expected


def test_interrupted_run_with_damaged_metrics_resumes():
    train_run("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_run(on_epoch=make_failing_callback(KeyboardInterrupt))
    Path("run/metrics.json").write_text("{")
    with pytest.warns(UserWarning, match=r"metrics\.json"):
        fwdfwd.resume("run", data=DATA)
    assert predict_probabilities() == predict_probabilities("uninterrupted")


def test_format_1_run_with_damaged_metrics_predicts_the_same_classes():
    format_directory = STORED_DIRECTORY / "format-1"
    shutil.copytree(format_directory / "pairwise", "run")
    expected = fwdfwd.load("run").predict(format_directory / "data.npz")
    Path("run/metrics.json").unlink()
    with pytest.warns(UserWarning, match="uncalibrated"):
        assert (fwdfwd.load("run").predict(format_directory / "data.npz") == expected).all()
    with pytest.raises(RunError, match=r"metrics\.json is missing"):
        fwdfwd.resume("run", data=format_directory / "data.npz")


def test_damaged_calibration_in_the_checkpoint_is_detected():
    scale = str(train_run().summary.scales["goodness"])
    path = Path("run/checkpoint.safetensors")
    path.write_bytes(path.read_bytes().replace(scale.encode(), b"9" * len(scale)))
    with pytest.raises(RunError, match="metrics fails its checksum"):
        predict_probabilities()


def test_training_row_hashes_are_stored_verified_and_replaced_with_the_run():
    run = train_run()
    directory = RunDirectory("run")
    assert len(directory.read_training_row_hashes()) == len(DATA[0]) - run.summary.splits["test"]
    hashes = np.array([0, 7, 2**64 - 1], np.uint64)
    staging = directory.staging
    staging.initialise(run.manifest, run.settings, hashes)
    staging.commit()
    np.testing.assert_array_equal(directory.read_training_row_hashes(), hashes, strict=True)
    path = Path("run/training_row_hashes.safetensors")
    content = path.read_bytes()
    for damaged in b"", content[:-3], content[:-1] + b"\0":
        path.write_bytes(damaged)
        assert directory.read_training_row_hashes() is None
    train_small(make_blobs(seed=1), out="run", overwrite=True)
    assert len(directory.read_training_row_hashes()) == 240
    path.write_bytes(content)
    assert directory.read_training_row_hashes() is None  # They belong to another manifest.


def test_embed_replaces_a_file_only_on_request_and_atomically(monkeypatch):
    train_run()
    np.savez("data.npz", x=DATA[0])
    path = Path("features.npy")
    path.write_text("mine")
    path.chmod(0o600)
    mode = path.stat().st_mode
    arguments = "embed", "run", "data.npz", "--out", path
    assert "--overwrite" in run_command(*arguments).stderr
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", make_failing_callback(OSError(errno.ENOSPC, "No space left")))
        assert "features.npy: No space left" in run_command(*arguments, "--overwrite").stderr
    assert path.read_text() == "mine"
    assert not list(Path().glob(".*"))
    assert run_command(*arguments, "--overwrite").exit_code == 0
    assert (np.load(path).shape, path.stat().st_mode) == ((90, 64), mode)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("target", "exit_code", "message"),
    [
        ("os.open('/dev/full', os.O_WRONLY)", 2, "No space left on device"),
        ("(pipe := os.pipe())[1]", 1, ""),
    ],
)
def test_unwritable_standard_output_gives_no_traceback(target, exit_code, message):
    close = "os.close(pipe[0]);" if "pipe" in target else ""
    script = f"import os; os.dup2({target}, 1); {close} from {cli.__name__} import main; main()"
    result = run_python("-c", script, "recipes")
    expected = f"Error: Cannot write to standard output: {message}\n" if message else ""
    assert (result.returncode, result.stderr) == (exit_code, expected)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    ],
)
def test_failed_allocation_is_a_clear_error(error, monkeypatch):
    monkeypatch.setattr(EveryLayer, "build_network", make_failing_callback(error))
    with pytest.raises(fwdfwd.FwdFwdError, match=r"Out of memory.*widths"):
        train_run()


def test_other_runtime_errors_are_not_reported_as_out_of_memory():
    with pytest.raises(RuntimeError, match="shape mismatch"):
        train_run(on_step=make_failing_callback(RuntimeError("shape mismatch")))


def test_network_beyond_the_container_limit_is_rejected_before_it_is_built(monkeypatch):
    Path("memory.max").write_text("1000000000\n")
    monkeypatch.setattr(memory, "CGROUP_LIMIT_FILES", ["memory.max"])
    result = run_command("train", "--device", "cpu", "--set", "widths=[10000,10000]")
    assert result.exit_code == 2
    assert "over 1.2 GB of memory" in result.stderr


@requires_posix
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_flock_still_has_one_writer(code, monkeypatch):
    monkeypatch.setattr("fcntl.flock", make_failing_callback(OSError(code, os.strerror(code))))
    train_run()
    with lock_directory(Path("run")), pytest.raises(RunError, match="Another process"):
        fwdfwd.resume("run")
    script = (
        "import filelock, os; lock = filelock.SoftFileLock('run/.fwdfwd.softlock');"
        "lock.acquire(); os._exit(0)"
    )
    assert run_python("-c", script).returncode == 0
    assert fwdfwd.resume("run").summary
