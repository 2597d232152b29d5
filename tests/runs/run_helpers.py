"""Interruptions and checkpoint comparisons, for the tests in this directory."""

import os
from pathlib import Path

import pytest

STORED_DIRECTORY = Path(__file__).parent.parent / "stored"

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs signals, flock and resource limits"
)


def make_interrupt(step):
    """Return an `on_step` callback that interrupts training after the step with this index."""

    def on_step(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    return on_step


def read_checkpoint_bytes(run_directory):
    """The bytes cover the weights, the optimizer state, the losses and the calibration."""
    return Path(run_directory, "checkpoint.safetensors").read_bytes()
