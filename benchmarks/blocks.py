"""Stock models as local blocks, against the same blocks trained by backprop.

python benchmarks/blocks.py costs
python benchmarks/blocks.py errors cifar10 resnet18 --set epochs=20 --set shift=0.125
python benchmarks/blocks.py errors fashion-mnist transformer --argument patch_size=7

`costs` measures the time and the peak memory of a step. `errors` selects each method's learning
rate on validation rows, and reports its test error over seeds.
"""

import argparse
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import fwdfwd
from fwdfwd.cli.parsing import parse_settings

MODELS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "models.py"))
IMAGE_SHAPE = 3, 32, 32
CLASS_COUNT = 10
DEEP_BLOCK_COUNT = 32
DEEP_WIDTH = 32
CHECKPOINT_SEGMENTS = 6  # About the square root of the depth, which minimises memory.


def make_deep_blocks(input_shape):
    """Return 32 equal residual blocks. The first also has a stem."""
    blocks = [MODELS["ResidualBlock"](DEEP_WIDTH, DEEP_WIDTH, 1) for _ in range(DEEP_BLOCK_COUNT)]
    blocks[0] = nn.Sequential(nn.Conv2d(input_shape[0], DEEP_WIDTH, 3, padding=1), blocks[0])
    return blocks


COST_MODELS = {
    "ResNet-18, 4 blocks": MODELS["resnet18"],
    "ResNet-18, 8 blocks": partial(MODELS["resnet18"], block_count=8),
    "Transformer, 4 blocks": MODELS["transformer"],
    "32 equal blocks": make_deep_blocks,
}


def make_step(model_name, mode, batch_size, device):
    """Return a function that takes one AdamW step: "local", "backprop" or "checkpointing"."""
    inputs = torch.randn(batch_size, *IMAGE_SHAPE, device=device)
    labels = torch.randint(CLASS_COUNT, [batch_size], device=device)
    blocks = [block.to(device) for block in COST_MODELS[model_name](IMAGE_SHAPE)]
    whole = nn.Sequential(*blocks)
    model = fwdfwd.nn.LocalSequential(
        *(blocks if mode == "local" else [whole]), num_classes=CLASS_COUNT, example_input=inputs[:2]
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def take_step():
        if mode == "checkpointing":
            outputs = checkpoint_sequential(whole, CHECKPOINT_SEGMENTS, inputs, use_reentrant=False)
            F.cross_entropy(model.layers[0].head(outputs), labels).backward()
        else:
            model.accumulate_gradients(inputs, labels)
        optimizer.step()
        optimizer.zero_grad()
        if device != "cpu":
            torch.accelerator.synchronize()

    return take_step


def measure_peak_megabytes(model_name, mode, batch_size, device):
    """Return the peak memory of the model, its optimizer and two steps, above the libraries'."""
    make_step(model_name, mode, 2, device)()  # This loads the libraries' code.
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, on Linux.
        baseline = read_peak_resident_bytes()
    else:
        torch.cuda.reset_peak_memory_stats()
        baseline = torch.cuda.memory_allocated()
    take_step = make_step(model_name, mode, batch_size, device)
    take_step()
    take_step()
    peak = read_peak_resident_bytes() if device == "cpu" else torch.cuda.max_memory_allocated()
    return (peak - baseline) / 1e6


def read_peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def print_costs(arguments):
    print("| Model | Training | Step | Against backprop | Peak memory | Against backprop |")
    print("|---" * 6 + "|")
    for model_name in COST_MODELS:
        modes = ["backprop", "local"]
        if COST_MODELS[model_name] is make_deep_blocks:
            modes.append("checkpointing")
        options = arguments.batch_size, arguments.device
        steps = {mode: make_step(model_name, mode, *options) for mode in modes}
        seconds = {mode: [] for mode in modes}
        for _ in range(1 + arguments.rounds):  # The modes alternate, to meet the same load.
            for mode, take_step in steps.items():
                start_time = time.perf_counter()
                take_step()
                seconds[mode].append(time.perf_counter() - start_time)
        medians = {mode: statistics.median(values[1:]) for mode, values in seconds.items()}
        peaks = {mode: measure_in_subprocess(model_name, mode, *options) for mode in modes}
        for mode in modes:
            print(
                f"| {model_name} | {mode} | {1000 * medians[mode]:.1f} ms "
                f"| {medians[mode] / medians['backprop']:.2f}× | {peaks[mode]:.0f} MB "
                f"| {peaks[mode] / peaks['backprop']:.3f}× |",
                flush=True,
            )


def measure_in_subprocess(*options):
    """With this threshold, glibc returns each freed tensor to the system."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, __file__, "memory", json.dumps(options)]
    return float(subprocess.check_output(command, env=environment))


def print_errors(arguments):
    blocks = partial(MODELS[arguments.model], **parse_settings(arguments.argument))

    def train(method, learning_rate, seed):
        with tempfile.TemporaryDirectory() as directory:
            return fwdfwd.train(
                arguments.data,
                blocks=blocks,
                method=method,
                learning_rate=learning_rate,
                seed=seed,
                device=arguments.device,
                out=directory,
                **parse_settings(arguments.set),
            ).summary

    for method in arguments.methods:
        candidates = {rate: train(method, rate, 0) for rate in arguments.rates}
        rate = min(candidates, key=lambda key: candidates[key].validation_error)
        summaries = [candidates[rate], *(train(method, rate, n) for n in range(1, arguments.seeds))]
        errors = [summary.test_error for summary in summaries]
        deviation = f" ± {statistics.stdev(errors):.2f}" if len(errors) > 1 else ""
        validation = {key: round(value.validation_error, 2) for key, value in candidates.items()}
        print(
            f"{method}: test error {statistics.mean(errors):.2f}{deviation} at rate {rate}; "
            f"validation by rate {validation}; "
            f"first seed by block {[round(layer.error, 2) for layer in summaries[0].layers]}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    costs = commands.add_parser("costs")
    costs.add_argument("--batch-size", type=int, default=128)
    costs.add_argument("--rounds", type=int, default=5)
    costs.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    costs.set_defaults(run=print_costs)
    errors = commands.add_parser("errors")
    errors.add_argument("data")
    errors.add_argument("model", choices=["resnet18", "transformer"])
    errors.add_argument("--argument", action="append", default=[], metavar="KEY=VALUE")
    errors.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    errors.add_argument("--methods", nargs="+", default=["blocks", "backprop"])
    errors.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2])
    errors.add_argument("--seeds", type=int, default=3)
    errors.add_argument("--device", default="auto")
    errors.set_defaults(run=print_errors)
    memory = commands.add_parser("memory", help="Used by costs, for one measurement.")
    memory.add_argument("options", type=json.loads)
    memory.set_defaults(run=lambda arguments: print(measure_peak_megabytes(*arguments.options)))
    arguments = parser.parse_args()
    arguments.run(arguments)
