"""End-to-end times: start-up, training, training to a target error, and early exit."""

import statistics
import tempfile
import tomllib
from functools import partial
from pathlib import Path

from measuring import (
    compare_jobs,
    compute_column_medians,
    format_mean_std,
    parse_train_seconds,
    print_header,
    print_row,
    run_cli,
    run_python,
    run_train_command,
    time_interleaved,
)

import fwdfwd
from fwdfwd.data.readers.sources import read

TARGET_ERROR = 1.37  # The paper's.
MAX_EPOCHS = 20
SEED_COUNT = 3
ROUND_COUNT = 7
TUNED_SETTINGS = tomllib.loads((Path(__file__).parent / "tuned.toml").read_text())


def benchmark_startup(arguments) -> None:
    """Compare the wall time of short commands with that of importing PyTorch."""
    print_header("Whole processes", "Importing PyTorch")
    run_train_command("digits")  # Compiles the kernels.
    commands = [["--help"], ["train", "--out=run", "--overwrite"], ["predict", "run", "digits"]]
    import_torch = partial(run_python, "-c", "import torch")
    jobs = [partial(run_cli, *command) for command in commands]
    import_seconds, *command_seconds = time_interleaved([import_torch, *jobs], ROUND_COUNT)
    for command, seconds in zip(commands, command_seconds, strict=True):
        print_row(f"fwdfwd {command[0]}", seconds, import_seconds)
    with tempfile.TemporaryDirectory() as cache_directory:
        cold_start = run_train_command("digits", NUMBA_CACHE_DIR=cache_directory)
    print_row("fwdfwd train, compiling its kernels", cold_start.seconds, import_seconds)


def benchmark_training(arguments) -> None:
    """Measure `train_seconds`, the wall time and the peak memory of `fwdfwd train`."""
    print_header("Whole runs: train_seconds, and the command", "")
    _benchmark_train_command("fast", "digits", repeat_count=3)
    _benchmark_train_command("fast", arguments.mnist, repeat_count=3)
    _benchmark_train_command("paper", arguments.mnist, repeat_count=1, one_epoch=True)


def _benchmark_train_command(
    recipe: str, data: str, repeat_count: int, one_epoch: bool = False
) -> None:
    label = f"{recipe}, {Path(data).name}"
    options = [f"--recipe={recipe}"]
    if one_epoch:
        label += ", one epoch"
        options.append("--set=epochs=1")
    results = [run_train_command(data, *options) for _ in range(repeat_count)]
    train_seconds = statistics.median(map(parse_train_seconds, results))
    process_seconds = statistics.median(result.seconds for result in results)
    peak_mb = statistics.median(result.peak_resident_mb for result in results)
    print_row(f"{label}: training", train_seconds)
    print_row(f"{label}: the command, which peaks at {peak_mb:,.0f} MB", process_seconds)


def benchmark_time_to_error(arguments) -> None:
    """Time each configuration at the fewest epochs whose mean test error meets `TARGET_ERROR`."""
    print_header(f"Time to {TARGET_ERROR}% on MNIST", "Tuned backprop")
    dataset = read(arguments.mnist)
    train = (dataset.train.x, dataset.train.y)
    test = (dataset.test.x, dataset.test.y)

    def train_summary(settings: dict, seed: int):
        options = {"test": test, "validation": 0, "seed": seed, "device": "cpu", "out": "run"}
        return fwdfwd.train(train, overwrite=True, **options, **settings).summary

    configurations = {}
    errors = {}
    for name, overrides in ({"fast": {}} | TUNED_SETTINGS).items():
        for epochs in range(1, MAX_EPOCHS + 1):
            settings = overrides | {"epochs": epochs}
            configurations[name] = settings
            errors[name] = [train_summary(settings, seed).test_error for seed in range(SEED_COUNT)]
            if statistics.mean(errors[name]) <= TARGET_ERROR:
                break
    timings = [
        [train_summary(settings, seed).train_seconds for settings in configurations.values()]
        for seed in range(ROUND_COUNT)
    ]
    seconds = dict(zip(configurations, compute_column_medians(timings), strict=True))
    for name, settings in configurations.items():
        label = f"{name}: {format_mean_std(errors[name])}% in {settings['epochs']} epochs"
        print_row(label, seconds[name], seconds["backprop"])


def benchmark_early_exit(arguments) -> None:
    """Compare the error and the prediction time with and without early exit."""
    print_header("Early exit on MNIST, with the error without it and with it", "Every layer")
    test = read(arguments.mnist).test
    for recipe in [name for name in ("fast", "accurate") if name in arguments.recipes]:
        options = {"recipe": recipe, "validation": 0.05, "device": "cpu"}
        runs = [fwdfwd.train(arguments.mnist, seed=seed, **options) for seed in range(SEED_COUNT)]
        full_errors = [run.evaluate((test.x, test.y), early_exit=False).error for run in runs]
        exit_errors = [run.evaluate((test.x, test.y), early_exit=True).error for run in runs]
        label = f"{recipe}: {format_mean_std(full_errors)} and {format_mean_std(exit_errors)}"
        for rows in (test.x, test.x[:1]):
            compare_jobs(
                f"{label}; predict {len(rows):,}",
                partial(runs[0].predict, rows, early_exit=True),
                partial(runs[0].predict, rows, early_exit=False),
            )
