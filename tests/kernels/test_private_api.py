"""Each public fallback against the private PyTorch function that it replaces."""

import ctypes
import runpy
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import copy_state, make_batch, make_method, states_equal
from torch.testing import assert_close

from fwdfwd.core.device import limit_threads
from fwdfwd.kernels import private_api
from fwdfwd.kernels.sparse import multiply_sparse
from fwdfwd.methods.step_state import Progress

PRIVATE_NAMES = "_fused_adamw", "_fused_sgd", "_int_mm", "_onednn_linear", "_parallel_for"


@pytest.fixture
def disable_private_api(monkeypatch):
    """Return a function that leaves `private_api` as if PyTorch had none of its private names."""

    def disable():
        with monkeypatch.context() as patch:
            for name in "_fused_adamw_", "_fused_sgd_", "_int_mm":
                patch.delattr(torch, name, raising=False)
            patch.setattr(torch.ops, "mkldnn", SimpleNamespace())
            patch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace())
            namespace = runpy.run_path(private_api.__file__)
        for name in PRIVATE_NAMES:
            assert namespace[name] is None
            monkeypatch.setattr(private_api, name, None)

    return disable


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_public_optimizer_steps_are_bit_identical(optimizer, disable_private_api):
    def train_steps():
        method = make_method("two-pass", optimizer=optimizer, weight_decay=0.1)
        for step in range(4):
            method.run_step(make_batch(step), Progress(step, 4))
        return copy_state(method)

    expected = train_steps()
    disable_private_api()
    assert states_equal(train_steps(), expected)


def test_the_public_integer_product_is_identical(disable_private_api):
    torch.manual_seed(0)
    left = torch.randint(-127, 128, (33, 200), dtype=torch.int8)
    right = torch.randint(-127, 128, (200, 24), dtype=torch.int8)
    expected = private_api.multiply_integers(left, right)
    disable_private_api()
    assert_close(private_api.multiply_integers(left, right), expected, atol=0, rtol=0)


def test_the_public_float_product_is_equal_up_to_rounding(disable_private_api):
    torch.manual_seed(0)
    left = torch.randn(33, 200)
    right = torch.randn(200, 24)
    expected = private_api.multiply_with_onednn(left, right)
    disable_private_api()
    assert_close(private_api.multiply_with_onednn(left, right), expected, atol=1e-4, rtol=0)


def test_kernels_on_the_calling_thread_are_bit_identical(disable_private_api):
    def count_threads():
        thread_ids = set()
        private_api.run_in_parallel(lambda start, stop: thread_ids.add(threading.get_ident()), 8)
        return len(thread_ids)

    torch.manual_seed(0)
    left = torch.randn(300, 100).relu()
    right = torch.randn(100, 130)
    with limit_threads(2):
        expected = multiply_sparse(left, right)
        assert count_threads() == 2
        disable_private_api()
        assert count_threads() == 1
        assert multiply_sparse(left, right).equal(expected)


@pytest.mark.parametrize("has_invalid_library", [False, True])
def test_the_lookup_tolerates_a_missing_or_invalid_library(
    has_invalid_library, tmp_path, monkeypatch
):
    if has_invalid_library:
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib" / "libtorch_cpu.so").touch()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert private_api._find_parallel_for() is None
