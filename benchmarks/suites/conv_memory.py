"""Print the peak memory growth in MB of training a 16-layer convolutional network. Linux only.

Argument: the method.
"""

import sys
from pathlib import Path

import torch
from measuring import read_memory_mb

from fwdfwd.config.validation import resolve_settings
from fwdfwd.core.device import retain_freed_memory, select_precision
from fwdfwd.methods import Batch
from fwdfwd.methods.step_state import Progress
from fwdfwd.recipes import load_recipe
from fwdfwd.tasks import create_task
from fwdfwd.training.setup import build_method, build_model, get_model_spec

CLASS_COUNT = 10


def measure_peak_mb(method_name: str, widths: list[int], batch_size: int) -> float:
    """Build the model, take five steps on random 32×32 RGB images, and return the peak growth."""
    retain_freed_memory()
    initial_mb = read_memory_mb("VmRSS")
    precision = select_precision("auto", torch.device("cpu"))
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    overrides = {"method": method_name, "widths": widths, "precision": precision}
    settings = resolve_settings(load_recipe("conv")["images"], overrides)
    model = build_model(settings, (32, 32, 3), create_task(range(CLASS_COUNT)))
    method = build_method(settings, model.network, get_model_spec(settings, model))
    inputs = torch.randn(batch_size, 32 * 32 * 3).to(settings.input_dtype)
    batch = Batch(inputs, torch.arange(batch_size) % CLASS_COUNT)
    for step in range(5):
        method.run_step(batch, Progress(step, 1000))
    return read_memory_mb("VmHWM") - initial_mb


def main() -> None:
    method_name = sys.argv[1]
    measure_peak_mb(method_name, [32, 32], batch_size=2)  # Loads the code.
    print(measure_peak_mb(method_name, [64] * 8 + [128] * 8, batch_size=256))


if __name__ == "__main__":
    main()
