"""Run the GPU tests, and time each recipe against plain PyTorch and with CUDA graphs.

python benchmarks/gpu.py

It downloads nothing.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import create_parser, print_header, print_row, time_interleaved
from suites.recipes import RECIPES, benchmark_step, create_trainer

TEST_TIMEOUT_SECONDS = 330
ROW_COUNT = 20_000
TIMED_EPOCH_COUNT = 3  # After the first epoch, which captures the graph.


def run_gpu_tests() -> bool:
    """Return whether the GPU tests pass within `TEST_TIMEOUT_SECONDS`."""
    command = [sys.executable, "-m", "pytest", "-n4", "tests/training/test_gpu.py"]
    repository = Path(__file__).parents[1]
    try:
        result = subprocess.run(command, cwd=repository, timeout=TEST_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"The GPU tests timed out after {TEST_TIMEOUT_SECONDS} s.")
        return False
    return result.returncode == 0


def benchmark_cuda_graph(data: str, recipe: str, device: str) -> None:
    """Time the epochs of two identical runs, with and without `Trainer.use_cuda_graph`.

    Both include batch preparation, schedules and the synchronisation that ends an epoch.
    """
    epoch_jobs = []
    for use_cuda_graph in (True, False):
        trainer, batches = create_trainer(data, recipe, device, epochs=1 + TIMED_EPOCH_COUNT)
        if not trainer.can_capture:
            print(f"| {recipe}: cannot be captured on {device} |", flush=True)
            return
        trainer.use_cuda_graph = use_cuda_graph
        epoch_jobs.append(partial(next, trainer.train_epochs(batches)))
    print_row(f"{recipe}: the first epoch, with capture", *time_interleaved(epoch_jobs, 1))
    graph_seconds, eager_seconds = time_interleaved(epoch_jobs, TIMED_EPOCH_COUNT)
    step_count = len(batches)
    print_row(f"{recipe}: a later step", graph_seconds / step_count, eager_seconds / step_count)


def run_benchmarks(arguments: argparse.Namespace) -> None:
    """Use random images of MNIST's shape, since GPU speed does not depend on the values."""
    data = "noise.npz"
    images = np.random.default_rng(0).integers(256, size=(ROW_COUNT, 28, 28), dtype=np.uint8)
    np.savez(data, x=images, y=np.arange(ROW_COUNT) % 10)
    print_header("A training step, including batch preparation", "Plain PyTorch")
    for recipe in arguments.recipes:
        benchmark_step(recipe, data, recipe, arguments.device, arguments.seconds)
    print_header("Training with CUDA graphs", "Without graphs")
    for recipe in arguments.recipes:
        benchmark_cuda_graph(data, recipe, arguments.device)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu smoke-tests this script"
    )
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument(
        "--seconds", type=float, default=4, help="training time per recipe, against plain PyTorch"
    )
    parser.add_argument("--skip-tests", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA GPU, but PyTorch detects none.")
    tests_passed = arguments.skip_tests or run_gpu_tests()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_benchmarks(arguments)
    sys.exit(0 if tests_passed else 1)


if __name__ == "__main__":
    main()
