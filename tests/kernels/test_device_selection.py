"""The choice of device and precision, on simulated hardware."""

import pytest
import torch

from fwdfwd import SettingsError
from fwdfwd.core import device
from fwdfwd.core.device import select_device, select_precision


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(False, "float32"), (True, "bfloat16")])
def test_auto_precision_follows_the_cpu(has_bfloat16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert select_precision("auto", torch.device("cpu")) == expected
    assert select_precision("float32", torch.device("cpu")) == "float32"


@pytest.mark.parametrize(
    ("gpu_count", "has_mps", "expected"), [(2, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_auto_prefers_cuda_and_then_mps(gpu_count, has_mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(device, "_probe_device", lambda name: None)
    assert select_device().type == expected
    with pytest.raises(SettingsError, match="not available"):
        select_device("cuda:2")


@pytest.mark.parametrize(("has_driver", "reason"), [(False, "driver"), (True, "no kernel image")])
def test_a_listed_gpu_that_cannot_run_is_not_selected(has_driver, reason, monkeypatch):
    def raise_launch_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", raise_launch_error)
    with pytest.warns(UserWarning, match=reason):
        assert select_device().type == "cpu"
    with pytest.raises(SettingsError, match=reason):
        select_device("cuda")
