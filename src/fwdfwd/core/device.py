"""Selection of the device and the precision, and queries of the CPU's capabilities."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

from fwdfwd.errors import SettingsError

Precision = Literal["float32", "bfloat16"]


def select_device(name: str = "auto") -> torch.device:
    """Resolve "auto" to the first of CUDA, MPS and the CPU that works, or validate another name.

    Raises:
        SettingsError: The named device is absent, or cannot run a kernel.
    """
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    accelerators = ["cuda"] if gpus else []
    accelerators += ["mps"] if torch.backends.mps.is_available() else []
    if name == "auto":
        for candidate in accelerators:
            if (failure := _probe_device(candidate)) is None:
                return torch.device(candidate)
            warnings.warn(f"device=auto skips {candidate}: {failure}", stacklevel=2)
        return torch.device("cpu")
    if name not in accelerators + gpus:
        names = ", ".join([*accelerators, *gpus, "cpu"])
        raise SettingsError(f"Device {name!r} is not available. Use auto, {names}.")
    if (failure := _probe_device(name)) is not None:
        raise SettingsError(f"Device {name!r} is not available: {failure} Use --device cpu.")
    return torch.device(name)


def _probe_device(name: str) -> str | None:
    """Run one kernel on a device. Return the reason if it fails, otherwise None.

    `device_count` only queries NVML, and `is_available` only initialises the driver. Neither
    detects a GPU architecture for which PyTorch was not compiled.
    """
    if name.startswith("cuda") and not torch.cuda.is_available():
        return "PyTorch cannot initialise the CUDA driver, which may be too old."
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError) as error:  # A CPU-only build raises AssertionError.
        return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Emulation is up to hundreds of times slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # Every CPU with AMX also has AVX-512 BF16.
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_fast_int8(device: torch.device) -> bool:
    """Whether the device is a CPU with VNNI. Without it, PyTorch falls back to a scalar loop."""
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni")
    return bool(device.type == "cpu" and has_vnni and torch.backends.mkldnn.is_available())


def select_precision(precision: Precision | Literal["auto"], device: torch.device) -> Precision:
    """Resolve "auto" from the hardware alone: a timed choice would not be repeatable."""
    is_fast = has_fast_bfloat16(device)
    if precision == "auto":
        return "bfloat16" if is_fast else "float32"
    if precision == "bfloat16" and not is_fast:
        warnings.warn(
            f"This {device.type} device has no fast bfloat16 products, so training may be very "
            "slow. New runs are faster with precision=auto.",
            stacklevel=2,
        )
    return precision


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Set PyTorch's number of threads to `count` within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN is faster than the default float32 product: MKL does not use AMD's AVX-512."""
    cpu = torch.cpu.get_capabilities()
    is_amd = cpu.get("sse4a")  # An instruction set that only AMD implements.
    return bool(is_amd and cpu.get("avx512_f")) and torch.backends.mkldnn.is_available()


@cache
def has_amx() -> bool:
    """Whether the CPU has AMX, whose dense bfloat16 products are faster than the sparse kernel."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@cache
def retain_freed_memory() -> None:
    """Stop each step from paying page faults for the memory that the step before freed.

    glibc returns freed memory to the system once there is more than twice the largest block that
    it has unmapped, up to 32 MiB. The block is never touched, so it costs nothing elsewhere.
    """
    torch.empty(31 << 20, dtype=torch.uint8)
