"""Pipelines of real processes, on loopback: how they start, and how they fail."""

import json
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import make_blobs, make_stripes, run_python, states_equal, train_small
from pipeline_helpers import assert_runs_identical
from torch import nn

import fwdfwd
from fwdfwd.core.device import limit_threads
from fwdfwd.distributed import link, subprocesses

TRAIN_ARGUMENTS = ["train", "blobs.npz", "--recipe=paper", "--set=widths=16,16,16", "--device=cpu"]


@pytest.fixture(autouse=True)
def _use_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with limit_threads(1):
        yield


@pytest.fixture
def blobs_file():
    rows, labels = make_blobs()
    np.savez("blobs.npz", x=rows, y=labels)
    return "blobs.npz"


def find_followers(parent_pid=None):
    children = psutil.Process(parent_pid).children()
    return [child for child in children if "follower" in " ".join(child.cmdline())]


def test_random_components_match_one_process_and_only_loopback_is_used():
    hosts = set()

    def record_hosts(epoch):
        for process in psutil.Process(), *find_followers():
            hosts.update(connection.laddr.ip for connection in process.net_connections("tcp"))

    settings = {
        "method": "two-pass",
        "widths": [16] * 3,
        "activation": nn.PReLU(),
        "between": lambda outputs: outputs * torch.rand_like(outputs),
        "validation": 0,
    }
    actual = train_small(**settings, processes=2, on_epoch=record_hosts)
    expected = train_small(**settings)
    assert [e.losses for e in actual.history] == [e.losses for e in expected.history]
    checkpoints = [(run.path / "checkpoint.safetensors").read_bytes() for run in (actual, expected)]
    assert checkpoints[0] == checkpoints[1]
    assert hosts == {"127.0.0.1"}
    assert not find_followers()


def test_custom_blocks_match_one_process_and_the_returned_run_predicts():
    class BufferedScale(nn.Module):
        """Has a constant and a changing non-persistent buffer, and a non-contiguous output."""

        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.linspace(1, 2, 8), persistent=False)
            self.register_buffer("step_count", torch.zeros(()), persistent=False)

        def forward(self, images):
            if self.training:
                self.step_count += 1
            return (images * self.scale).transpose(2, 3)

    def make_block(channel_count):
        convolution = nn.Conv2d(channel_count, 8, 3, padding=1)
        modules = convolution, nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), BufferedScale()
        return nn.Sequential(*modules)

    torch.manual_seed(0)
    blocks = [nn.Unflatten(1, (1, 8)), make_block(1), make_block(8), nn.Tanh(), make_block(8)]
    settings = {"blocks": blocks, "epochs": 2, "batch_size": 32, "device": "cpu"}
    actual = fwdfwd.train(make_stripes(120), **settings, processes=2)
    expected = fwdfwd.train(make_stripes(120), **settings)
    assert_runs_identical(actual, expected)
    assert states_equal(dict(actual.model.named_buffers()), dict(expected.model.named_buffers()))
    rows, _ = make_stripes(9, seed=1)
    np.testing.assert_array_equal(actual.predict_proba(rows), expected.predict_proba(rows))


def test_torchrun_matches_one_process(blobs_file):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"
    command = "-m", "fwdfwd", *TRAIN_ARGUMENTS, "--set=epochs=2", "--out=run", "--json"
    environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = run_python(*launcher, *command, env=environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["epochs"] == 2
    expected = fwdfwd.train(blobs_file, recipe="paper", widths=[16] * 3, epochs=2, device="cpu")
    assert_runs_identical(fwdfwd.load("run", device="cpu"), expected)


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [
        (signal.SIGKILL, "Process 1: It was killed by signal 9"),
        (signal.SIGSTOP, "stopped responding"),
    ],
)
def test_a_killed_or_suspended_follower_leaves_a_resumable_run(
    signal_number, message, blobs_file, monkeypatch
):
    if signal_number == signal.SIGSTOP:
        monkeypatch.setattr(link, "HEARTBEAT_TIMEOUT", timedelta(seconds=1))
        monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 0.2)
        monkeypatch.setattr(subprocesses, "FAILURE_REPORT_TIMEOUT", 0)

    def signal_follower(progress):
        if progress.step == progress.steps // 2:
            find_followers()[0].send_signal(signal_number)

    settings = {"recipe": "paper", "widths": [16, 16], "epochs": 4, "device": "cpu"}
    with pytest.raises(fwdfwd.RunError, match=message) as caught:
        fwdfwd.train(blobs_file, **settings, processes=2, out="run", on_step=signal_follower)
    assert "fwdfwd resume run" in caught.value.__notes__[0]
    assert not find_followers()
    assert_runs_identical(fwdfwd.resume("run"), fwdfwd.train(blobs_file, **settings))


def test_an_error_in_a_follower_is_raised_in_the_leader():
    with pytest.raises(fwdfwd.RunError, match=r"Process 1: .*shape"):
        train_small(method="two-pass", between=lambda outputs: outputs[:1], processes=2)


def test_followers_exit_when_the_leader_is_killed(blobs_file):
    options = "--set=epochs=9999", "--out=run", "--processes=2"
    command = sys.executable, "-m", "fwdfwd", *TRAIN_ARGUMENTS, *options
    with subprocess.Popen(command, stderr=subprocess.PIPE) as leader:
        try:
            while leader.poll() is None and not Path("run/checkpoint.safetensors").exists():
                time.sleep(0.05)
            assert len(find_followers(leader.pid)) == 1
        finally:
            leader.kill()
        # The follower shares the pipe, so this also waits for its exit.
        _, stderr = leader.communicate(timeout=20)
    assert b"Traceback" not in stderr
    with pytest.warns(UserWarning, match="of 9999 epochs"):
        fwdfwd.load("run")
