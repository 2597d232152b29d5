"""Test error of `unsupervised` by label count, against untrained layers and supervised recipes.

python benchmarks/few_labels.py mnist
python benchmarks/few_labels.py mnist --set negatives=self-contrast --set components=64
"""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
from measuring import create_parser, format_mean_std

import fwdfwd
from fwdfwd.cli.parsing import parse_settings
from fwdfwd.data.dataset import Split
from fwdfwd.data.readers.sources import read
from fwdfwd.data.splits import Splits, hold_out
from fwdfwd.methods.step_state import Progress
from fwdfwd.training.setup import TrainingSetup
from fwdfwd.training.trainer import Trainer

LABEL_COUNTS = (100, 1000)
SAMPLE_COUNT = 3
UNTRAINED = {"learning_rate": 0, "epochs": 1}
UNSUPERVISED_VARIANTS = {
    "trained": {},
    "untrained": UNTRAINED,
    "untrained, no sparse start": UNTRAINED | {"sparse_start": False},
}
SUPERVISED_RECIPES = {"fast": {}, "backprop": {"widths": [512, 512]}}


def sample_balanced_rows(train: Split, row_count: int, seed: int) -> Split:
    """Sample `row_count` rows, with the same number from each class."""
    order = np.random.default_rng(seed).permutation(len(train))
    classes = np.unique(train.y)
    rows_per_class = row_count // len(classes)
    indices = [order[train.y[order] == label][:rows_per_class] for label in classes]
    return train.take(np.concatenate(indices))


def train_run(train: Split, test: Split, **options) -> fwdfwd.Run:
    with tempfile.TemporaryDirectory() as directory:
        return fwdfwd.train((train.x, train.y), test=(test.x, test.y), out=directory, **options)


def measure_refit_error(run: fwdfwd.Run, labelled: Split, test: Split) -> float:
    """Refit the readout of `run` on `labelled`, and return its test error in percent.

    The layers are trained without labels, so every sample of labels can reuse them.
    """
    setup = TrainingSetup(run.settings, run.model, Splits(labelled, None, None))
    trainer = Trainer(setup, run.model.device)
    batches = trainer.make_batches(setup).select_labelled()
    epoch_count = trainer.method.count_refit_epochs(len(batches))
    step_count = epoch_count * len(batches)
    epochs = map(batches.iterate_epoch, range(epoch_count))
    for step, batch in enumerate(chain.from_iterable(epochs)):
        trainer.method.run_step(batch, Progress(step, step_count, is_refit=True))
    return 100 * float(np.mean(run.predict(test.x) != test.y))


def measure_supervised_error(labelled: Split, test: Split, **options) -> float:
    return train_run(labelled, test, **options).summary.test_error


def measure_by_label_count(measure_error: Callable[[Split], float], train: Split) -> str:
    """Format the errors on `SAMPLE_COUNT` samples of each size in `LABEL_COUNTS`."""
    results = []
    for label_count in LABEL_COUNTS:
        samples = (sample_balanced_rows(train, label_count, seed) for seed in range(SAMPLE_COUNT))
        errors = [measure_error(sample) for sample in samples]
        results.append(f"{label_count} labels {format_mean_std(errors)}")
    return "; ".join(results)


def benchmark_supervised(train: Split, test: Split, warp: float) -> None:
    """Train on the labelled rows only, with the unsupervised run's `warp` augmentation."""
    for recipe, overrides in SUPERVISED_RECIPES.items():
        options = {"recipe": recipe, "validation": 0, "min_steps": 1000} | overrides
        if warp:
            options["warp"] = warp
        measure_error = partial(measure_supervised_error, test=test, **options)
        errors = measure_by_label_count(measure_error, train)
        print(f"{recipe} on the labelled rows only: {errors}", flush=True)


def benchmark_label_counts(data: str, overrides: dict, seed_count: int) -> None:
    dataset = read(data)
    train = dataset.main
    test = dataset.test
    if not test:
        train, test = hold_out(train, 0.2)
    for name, variant in UNSUPERVISED_VARIANTS.items():
        runs = [
            train_run(train, test, recipe="unsupervised", seed=seed, **overrides | variant)
            for seed in range(seed_count)
        ]
        errors = measure_by_label_count(partial(measure_refit_error, runs[0], test=test), train)
        all_labels_error = format_mean_std([run.summary.test_error for run in runs])
        seconds = runs[0].summary.train_seconds
        print(f"{name}: {errors}; all {all_labels_error}; {seconds:.0f} s", flush=True)
    benchmark_supervised(train, test, runs[0].settings.warp)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    benchmark_label_counts(arguments.data, parse_settings(arguments.set), arguments.seeds)


if __name__ == "__main__":
    main()
