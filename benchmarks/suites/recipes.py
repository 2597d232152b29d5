"""Each recipe's time for a training step, prediction, evaluation, saving and loading."""

import contextlib
import itertools
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import baselines
import numpy as np
import torch
from measuring import Job, compare_jobs, compute_column_medians, print_header, print_row, time_job
from products import extract_matmuls

import fwdfwd
from fwdfwd.config.validation import resolve_settings
from fwdfwd.data.batches import Batches
from fwdfwd.data.readers.sources import read
from fwdfwd.data.splits import Splits
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn import Dense
from fwdfwd.recipes import NAMES, load_recipe
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.records import Metrics
from fwdfwd.training.setup import prepare_training
from fwdfwd.training.trainer import Trainer

INTERVAL_COUNT = 6
# Causal blocks have benchmarks of their own, in language.py and time_series.py.
RECIPES = [name for name in NAMES if load_recipe(name)["images"].get("blocks") != "causal"]


class TimeBudgetExceeded(Exception):
    """Stops training from within the step callback."""


def benchmark_steps(arguments) -> None:
    print_header("A training step at a run's start, including batch preparation", "Plain PyTorch")
    device = arguments.device
    for recipe, (data_name, data) in itertools.product(arguments.recipes, _list_data(arguments)):
        benchmark_step(f"{recipe}, {data_name}", data, recipe, device)
    if "paper" in arguments.recipes:
        for precision in ("auto", "float32"):
            label = f"paper, MNIST, batch 100, {precision}"
            overrides = {"batch_size": 100, "precision": precision}
            benchmark_step(label, arguments.mnist, "paper", device, time_budget=40, **overrides)


def create_trainer(
    data: str, recipe: str, device_name: str, **overrides
) -> tuple[Trainer, Batches]:
    """Return a trainer and its batches for the images in `data`, with no rows held out."""
    dataset = read(data)
    device = torch.device(device_name)
    settings = resolve_settings(load_recipe(recipe)["images"], overrides)
    splits = Splits(dataset.main, None, None)
    setup = prepare_training(settings, splits, dataset.schema, device)
    trainer = Trainer(setup, device)
    return trainer, trainer.make_batches(setup)


def benchmark_step(
    label: str, data: str, recipe: str, device: str, time_budget: float = 4, **overrides
) -> None:
    """Print the mean time of a training step, against the baselines and its matrix products."""
    trainer, batches = create_trainer(data, recipe, device, **overrides)
    network = trainer.model.network
    batch = next(batches.iterate_epoch(0))
    baseline_batch = (batch.inputs.float(), batch.labels)
    run_first_step = partial(trainer.method.run_step, batch, Progress(0, 1000))
    reference_jobs = {}
    if baseline_step := baselines.build_step(network, trainer.settings):
        reference_jobs["pytorch"] = partial(baseline_step, *baseline_batch)
    reference_jobs["matmuls"] = extract_matmuls(run_first_step)
    if recipe == "paper" and device == "cpu" and find_spec("fflib"):
        reference_jobs["fflib"] = partial(baselines.build_fflib_step(network), *baseline_batch)
    run_first_step()  # Loads the kernels.
    step_seconds, medians = _time_training(trainer, batches, reference_jobs, device, time_budget)
    print_row(label, step_seconds, medians.get("pytorch"), medians["matmuls"])
    if "fflib" in medians:
        print_row(f"{label}, against fflib", step_seconds, medians["fflib"])


def _time_training(
    trainer: Trainer,
    batches: Batches,
    reference_jobs: dict[str, Job],
    device: str,
    time_budget: float,
) -> tuple[float, dict[str, float]]:
    """Train for `time_budget` seconds, in intervals, and time `reference_jobs` after each.

    Returns:
        The mean seconds of a step, and each reference job's median over its best-of-two timings.
    """
    step_count = 0
    train_seconds = 0.0
    reference_timings = []
    interval_start = time.perf_counter()

    def record_step(progress: Progress) -> None:
        nonlocal step_count, train_seconds, interval_start
        step_count += 1
        if time.perf_counter() - interval_start <= time_budget / INTERVAL_COUNT:
            return
        _synchronize_device(device)
        train_seconds += time.perf_counter() - interval_start
        timings = [_time_best_of_two(job, device) for job in reference_jobs.values()]
        reference_timings.append(timings)
        if train_seconds > time_budget:
            raise TimeBudgetExceeded
        interval_start = time.perf_counter()

    with contextlib.suppress(TimeBudgetExceeded):
        while True:  # A run that is shorter than `time_budget` repeats.
            list(trainer.train_epochs(batches, on_step=record_step))
    medians = compute_column_medians(reference_timings)
    return train_seconds / step_count, dict(zip(reference_jobs, medians, strict=True))


def _time_best_of_two(job: Job, device: str) -> float:
    def run_to_completion() -> None:
        job()
        _synchronize_device(device)

    return min(time_job(run_to_completion) for _ in range(2))


def _synchronize_device(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def benchmark_prediction(arguments) -> None:
    print_header("Runs of one short epoch, and those in --runs", "Plain PyTorch")
    for recipe, (data_name, data) in itertools.product(arguments.recipes, _list_data(arguments)):
        dataset = read(data)
        train_count = 1000 if recipe == "conv" else 10_000
        test_count = train_count // 5
        train = (dataset.train.x[:train_count], dataset.train.y[:train_count])
        test = (dataset.test.x[:test_count], dataset.test.y[:test_count])
        options = {"recipe": recipe, "epochs": 1, "device": arguments.device}
        if recipe == "unsupervised":
            options["readout_epochs"] = 1
        run = fwdfwd.train(train, test=test, out="run", overwrite=True, **options)
        _benchmark_run(f"{recipe}, {data_name}", run, *test)
    for path in arguments.runs:
        run = fwdfwd.load(path, device=arguments.device)
        test_split = read(arguments.mnist).test
        label = f"{run.manifest.recipe}, MNIST, fully trained"
        _benchmark_run(label, run, test_split.x[:2000], test_split.y[:2000])


def _benchmark_run(label: str, run: fwdfwd.Run, x: np.ndarray, y: np.ndarray) -> None:
    for mode, rows in itertools.product(run.model.network.modes, [x[:1], x]):
        predict = partial(run.predict, rows, inference=mode)
        compare_jobs(
            f"{label}: predict {len(rows):,} by {mode}",
            predict,
            _build_baseline_prediction(run, rows, mode),
            extract_matmuls(predict),
            time_budget=0.5 if len(rows) == 1 else 2,
        )
    if _has_dense_layers(run) and run.model.device.type == "cpu":
        _benchmark_int8(label, run, x)
    compare_jobs(f"{label}: evaluate {len(x):,}", partial(run.evaluate, (x, y)), time_budget=0.5)
    _benchmark_checkpoint(label, run)


def _benchmark_int8(label: str, run: fwdfwd.Run, x: np.ndarray) -> None:
    """Time int8 prediction, and count the predictions that differ from float32."""
    mode = "goodness" if "goodness" in run.model.network.modes else "readout"
    predict_int8 = partial(fwdfwd.load(run.path, int8=True).predict, x, inference=mode)
    mismatch_count = (predict_int8() != run.predict(x, inference=mode)).sum()
    compare_jobs(
        f"{label}: predict {len(x):,} by {mode} in int8, {mismatch_count} differ",
        predict_int8,
        _build_baseline_prediction(run, x, mode),
        time_budget=2,
    )


def _benchmark_checkpoint(label: str, run: fwdfwd.Run) -> None:
    """Time saving and loading a run directory, against `torch.save` and `torch.load`."""
    directory = RunDirectory("copy")
    directory.path.mkdir(exist_ok=True)
    directory.initialise(run.manifest, run.settings)
    state = run.model.state_dict()
    metrics = Metrics(history=run.history, summary=run.summary)
    baseline_path = Path("baseline.pt")
    compare_jobs(
        f"{label}: save",
        partial(directory.save_checkpoint, state, metrics),
        partial(torch.save, state, baseline_path),
        time_budget=0.5,
    )
    compare_jobs(
        f"{label}: load",
        partial(fwdfwd.load, "copy", device="cpu"),
        partial(torch.load, baseline_path, "cpu"),
        time_budget=0.5,
    )


def _build_baseline_prediction(run: fwdfwd.Run, rows: np.ndarray, mode: str) -> Job | None:
    if not _has_dense_layers(run) or run.settings.method == "recurrent":
        return None
    inputs = torch.from_numpy(rows).to(run.model.device)
    return partial(baselines.predict_indices, run.model, inputs, mode)


def _has_dense_layers(run: fwdfwd.Run) -> bool:
    # `Conv` subclasses `Dense`, and a network of blocks ignores the setting `layer`.
    return run.settings.layer == "dense" and isinstance(run.model.network.layers[0], Dense)


def _list_data(arguments) -> list[tuple[str, str]]:
    """Return the display name and the source of each data set."""
    return [("digits", "digits"), ("MNIST", arguments.mnist)]
