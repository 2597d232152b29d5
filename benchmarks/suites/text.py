"""Training and prediction times of `fast` on text, against TF-IDF bigrams and logistic regression.

Every fwdfwd training starts with an empty feature cache.
"""

import csv
import os
import pickle
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

from measuring import compare_jobs, print_header, run_cli, run_python, run_train_command

import fwdfwd
from fwdfwd.data.dataset import Split
from fwdfwd.data.readers.sources import read
from fwdfwd.data.splits import hold_out
from suites import tfidf

SUBSET_FRACTION = 0.04
BASELINE_PATH = "baseline.pickle"


def benchmark_text(arguments) -> None:
    print_header("Text", "scikit-learn")
    dataset = read(arguments.imdb)
    full_splits = [dataset.train, dataset.test]
    subsets = [hold_out(split, SUBSET_FRACTION)[1] for split in full_splits]
    for train, test in (subsets, full_splits):
        _benchmark_functions(train, test)
        _benchmark_commands(train, test)


def _create_cache_directory() -> str:
    return tempfile.mkdtemp(dir=Path.cwd())


def _benchmark_functions(train: Split, test: Split) -> None:
    """Time training, feature extraction and prediction in this process, and save the baseline."""
    run = None
    baseline = None
    baseline_error = None

    def train_fwdfwd() -> None:
        nonlocal run
        with patch.dict(os.environ, FWDFWD_CACHE=_create_cache_directory()):
            run = fwdfwd.train(
                (train.x, train.y), test=(test.x, test.y), device="cpu", out="run", overwrite=True
            )

    def train_baseline() -> None:
        nonlocal baseline, baseline_error
        baseline = tfidf.create_pipeline().fit(train.x, train.y)
        baseline_error = 100 - 100 * baseline.score(test.x, test.y)

    label = f"Function, from {len(train):,} texts to test error"
    compare_jobs(label, train_fwdfwd, train_baseline, time_budget=8)
    print(f"| The errors are {run.summary.test_error:.2f} and {baseline_error:.2f} |")
    compare_jobs(
        f"Features of {len(test):,}",
        partial(run.model.encoder, test.x),
        partial(baseline[0].transform, test.x),
    )
    for texts in (test.x.tolist(), test.x[:1].tolist()):
        compare_jobs(
            f"Function, predicting {len(texts):,}",
            partial(run.predict, texts),
            partial(baseline.predict, texts),
        )
    Path(BASELINE_PATH).write_bytes(pickle.dumps(baseline))


def _benchmark_commands(train: Split, test: Split) -> None:
    """Time whole processes on CSV files, including imports and loading."""
    for path, split in (("train.csv", train), ("test.csv", test)):
        with Path(path).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *zip(split.x, split.y, strict=True)])
    options = ("--test=test.csv", "--target=label")
    compare_jobs(
        f"Command, from {len(train):,} texts to test error",
        lambda: run_train_command("train.csv", *options, FWDFWD_CACHE=_create_cache_directory()),
        partial(run_python, tfidf.__file__, "train.csv", "test.csv"),
        time_budget=15,
    )
    compare_jobs(
        f"Command, predicting {len(test):,}",
        partial(run_cli, "predict", "run", "test.csv", "--device=cpu"),
        partial(run_python, tfidf.__file__, BASELINE_PATH, "test.csv"),
        time_budget=12,
    )
