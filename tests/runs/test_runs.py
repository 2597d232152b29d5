"""Run directories under interruptions, corruption and concurrent writers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import copy_state, make_blobs, run_python, states_equal, train_small
from run_helpers import make_interrupt, read_checkpoint_bytes, requires_posix

import fwdfwd
from fwdfwd import DataError, RunError
from fwdfwd.core.device import limit_threads
from fwdfwd.runs import checkpoints, recording

RESUME_CASES = [
    {"method": "every-layer", "warp": 0.05, "components": 6, "dropout": 0.2},
    {"method": "every-layer", "activation": "gelu", "order": "layerwise", "precision": "bfloat16"},
    {"method": "two-pass", "threshold_schedule": {"to": 2}},
    {"recipe": "hinton"},
    {"method": "backprop", "dropout": 0.2},
    {"recipe": "conv", "flip": True, "shift": 0.3, "cutout": 0.5, "precision": "bfloat16"},
    {"recipe": "conv", "scores": "channels", "shortcuts": True},
    {"recipe": "conv", "method": "backprop"},
    {"recipe": "unsupervised", "negatives": "hybrid"},
    {"recipe": "unsupervised", "negatives": "self-contrast", "order": "layerwise"},
    {"recipe": "recurrent"},
    {"recipe": "blocks"},
]
DATA = make_blobs(150)  # An epoch has 4 steps.


def train_until_step(step, data=DATA, **overrides):
    with pytest.raises(KeyboardInterrupt, match=r"fwdfwd.resume.+interrupted"):
        train_small(data, out="interrupted", on_step=make_interrupt(step), **overrides)


@pytest.mark.filterwarnings("ignore:.*bfloat16")
@pytest.mark.usefixtures("short_readout")
@pytest.mark.parametrize("overrides", RESUME_CASES)
def test_resumed_run_equals_an_uninterrupted_one(overrides):
    uninterrupted = train_small(DATA, epochs=3, **overrides)
    for step, has_checkpoint in (2, False), (9, True):
        train_until_step(step, epochs=3, **overrides)
        assert Path("interrupted/checkpoint.safetensors").exists() == has_checkpoint
        resumed = fwdfwd.resume("interrupted", data=DATA)
        assert read_checkpoint_bytes("interrupted") == read_checkpoint_bytes(uninterrupted.path)
        assert resumed.summary.precision == uninterrupted.summary.precision
        shutil.rmtree("interrupted")


@requires_posix
@pytest.mark.parametrize(("signal_name", "exit_code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_killed_process_resumes_and_its_lock_excludes_other_writers(signal_name, exit_code):
    arguments = (
        "train",
        "--set=epochs=25",
        "--set=widths=300,200",
        "--device=cpu",
        "--out=interrupted",
    )
    with limit_threads(1):
        uninterrupted = fwdfwd.train(epochs=25, widths=[300, 200], device="cpu")
    with subprocess.Popen(
        [sys.executable, "-m", "fwdfwd", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch  2/"))
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(RunError, match="Another process"):
                fwdfwd.resume("interrupted")
            with pytest.raises(RunError, match="Another process"):
                train_small(out="interrupted", overwrite=True)
        finally:
            process.send_signal(getattr(signal, signal_name))
            process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == exit_code
    with pytest.warns(UserWarning, match=r"has trained \d+ of 25"):
        assert fwdfwd.load("interrupted").summary is None
    with limit_threads(1):
        fwdfwd.resume("interrupted")
    assert read_checkpoint_bytes(uninterrupted.path) == read_checkpoint_bytes("interrupted")


@requires_posix
def test_full_disk_leaves_the_last_checkpoint_intact():
    np.savez("d.npz", **dict(zip("xy", make_blobs(), strict=True)))
    uninterrupted = train_small("d.npz", epochs=4)
    train_until_step(10, "d.npz", epochs=4)
    saved_checkpoint = read_checkpoint_bytes("interrupted")
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000));"
        "from fwdfwd.cli import main; main()"
    )
    result = run_python("-B", "-c", script, "resume", "interrupted")
    assert result.returncode == 2
    assert "Cannot write interrupted/checkpoint.safetensors" in result.stderr
    assert "fwdfwd resume interrupted" in result.stderr
    assert read_checkpoint_bytes("interrupted") == saved_checkpoint
    assert [epoch.epoch for epoch in fwdfwd.resume("interrupted").history] == [1, 2, 3, 4]
    assert read_checkpoint_bytes(uninterrupted.path) == read_checkpoint_bytes("interrupted")


def test_run_resumes_after_an_interrupted_checkpoint_write(monkeypatch):
    uninterrupted = train_small(DATA, epochs=3)
    write_atomically = checkpoints.write_atomically
    paths = []

    @contextmanager
    def interrupt_second_write(path):
        paths.append(path)
        with write_atomically(path) as file:
            yield file
            if len(paths) == 2:
                file.truncate(100)
                raise KeyboardInterrupt

    monkeypatch.setattr(recording, "MAX_CHECKPOINT_FRACTION", 1e9)
    monkeypatch.setattr(checkpoints, "write_atomically", interrupt_second_write)
    train_until_step(None, epochs=3)
    fwdfwd.resume("interrupted", data=DATA)
    assert read_checkpoint_bytes(uninterrupted.path) == read_checkpoint_bytes("interrupted")


def test_resume_rejects_changed_data_and_accepts_moved_data():
    x, y = make_blobs()
    np.savez("d.npz", x=x, y=y)
    train_until_step(10, "d.npz")
    shutil.copy("d.npz", "moved.npz")
    x[7, 0, 0] += 1
    np.savez("d.npz", x=x, y=y)
    with pytest.raises(DataError, match="training data has changed"):
        fwdfwd.resume("interrupted")
    assert fwdfwd.resume("interrupted", data="moved.npz").summary.epochs == 2


def test_resuming_a_finished_run_changes_nothing():
    run = train_small()
    assert fwdfwd.resume(run.path).summary == run.summary
    assert fwdfwd.resume(run.path, data=make_blobs()).summary == run.summary
    with pytest.raises(DataError, match="training data has changed"):
        fwdfwd.resume(run.path, data=make_blobs(seed=1))
    with pytest.raises(DataError, match="test data has changed"):
        fwdfwd.resume(run.path, data=make_blobs(), test=make_blobs(seed=1))


def test_existing_files_are_replaced_only_with_overwrite(tmp_path):
    first = train_small(out="run")
    user_file = tmp_path / "run" / "notes.txt"
    user_file.write_text("mine")
    with pytest.raises(RunError, match="already holds a run"):
        train_small(out="run", seed=1)
    with pytest.raises(fwdfwd.SettingsError):
        train_small(out="run", overwrite=True, epochs=0)
    assert states_equal(copy_state(first.model), copy_state(fwdfwd.load("run").model))
    train_small(out="run", overwrite=True, seed=1)
    assert fwdfwd.load("run").settings.seed == 1
    for invalid_out in tmp_path, user_file:
        with pytest.raises(RunError, match="neither a run nor an empty directory"):
            train_small(out=invalid_out, overwrite=True)
    assert user_file.read_text() == "mine"
    assert train_small().path != train_small().path


def test_config_as_a_recipe_reproduces_the_weights():
    run = train_small(recipe="pairwise", seed=3)
    repeated_run = fwdfwd.train(make_blobs(), recipe=run.path / "config.toml", device="cpu")
    assert states_equal(copy_state(run.model), copy_state(repeated_run.model))


@pytest.mark.parametrize("name", ["fwdfwd.json", "config.toml", "checkpoint.safetensors"])
@pytest.mark.parametrize("kept_fraction", [None, 0, 0.5, 0.97])
def test_missing_and_truncated_files_are_named(name, kept_fraction):
    path = train_small().path / name
    if kept_fraction is None:
        path.unlink()
    else:
        os.truncate(path, int(kept_fraction * path.stat().st_size))
    with pytest.raises(RunError, match=f"{name}|no checkpoint"):
        fwdfwd.load(path.parent)


def test_flipped_bit_fails_the_checksum():
    run = train_small()
    path = run.path / "checkpoint.safetensors"
    content = bytearray(path.read_bytes())
    content[content.index(run.model.network.layers[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(RunError, match=r"corrupt.*checksum"):
        fwdfwd.load(run.path)


def test_newer_format_requires_an_upgrade():
    path = train_small().path / "fwdfwd.json"
    path.write_text(json.dumps({"format": 3}))
    for function in fwdfwd.load, fwdfwd.resume:
        with pytest.raises(RunError, match="format 3, from a newer fwdfwd"):
            function(path.parent)


def test_tensorboard_has_each_epoch_once_after_a_resume_and_none_after_an_overwrite():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_until_step(9, epochs=4, tensorboard=True)
    history = fwdfwd.resume("interrupted", data=DATA).history
    accumulator = events.EventAccumulator("interrupted/tensorboard").Reload()
    assert [event.step for event in accumulator.Scalars("validation_error")] == [1, 2, 3, 4]
    assert [entry.value for entry in accumulator.Scalars("loss/2")] == pytest.approx(
        [entry.losses[1] for entry in history]
    )
    train_small(out="interrupted", overwrite=True)
    assert not list(Path("interrupted/tensorboard").iterdir())


def test_tensorboard_events_of_an_overwrite_replace_the_old_ones():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_small(out="run", epochs=3, tensorboard=True)
    train_small(out="run", epochs=2, tensorboard=True, overwrite=True)
    accumulator = events.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in accumulator.Scalars("validation_error")] == [1, 2]
