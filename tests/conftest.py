import gc
import os

import pytest
from hypothesis import settings

# These must precede the import of PyTorch, or one worker's idle threads slow the other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests that need more threads ask for them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests import onnxruntime themselves.

gc.set_threshold(200_000)  # Each full collection scans a million objects from imports.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FWDFWD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def short_readout(monkeypatch):
    """Shorten the unsupervised refit, for tests that need no accurate readout."""
    monkeypatch.setattr("fwdfwd.methods.unsupervised.MIN_REFIT_STEPS", 10)


@pytest.fixture
def empty_registry(monkeypatch):
    """Start without custom components, and discard those that the test registers."""
    monkeypatch.setattr("fwdfwd.nn.components._custom", {})
