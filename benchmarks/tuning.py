"""Tune a method for the shortest training time to a validation error on MNIST.

python benchmarks/tuning.py mnist every-layer
python benchmarks/tuning.py mnist backprop

Both methods get the same search: each round samples hyperparameters around the mean of the
previous round's best trials. The test split is not used.
"""

import math
import tempfile

import numpy as np
from measuring import create_parser

import fwdfwd
from fwdfwd.data.readers.sources import read

ROUND_COUNT = 6
TRIALS_PER_ROUND = 16
ELITE_COUNT = 5
TARGET_ERROR = 1.5  # Above the paper's 1.37, since a sixth of the rows are held out.
SHARED_INITIAL_VALUES = {
    "first_width": 640,
    "second_width": 320,
    "components": 90,
    "batch_size": 256,
    "epochs": 2.5,
    "weight_decay": 0.25,
    "noise": 0.15,
    "smoothing": 0.06,
    "decay_start": 0.4,
    "second_rate_ratio": 0.5,
}
METHOD_INITIAL_VALUES = {
    "every-layer": {
        "learning_rate": 0.015,
        "sharpness": 16,
        "label_learning_rate": 0.06,
        "adversarial": 0.2,
    },
    "backprop": {"learning_rate": 0.008},
}


def round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def round_to_multiple(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


def build_settings(method: str, names: list[str], log_values: np.ndarray) -> dict:
    """Convert a point of the search space to settings for `fwdfwd.train`."""
    values = dict(zip(names, map(round_to_two_digits, np.exp(log_values)), strict=True))
    first_rate = values.pop("learning_rate")
    second_rate = round_to_two_digits(first_rate * values.pop("second_rate_ratio"))
    widths = [values.pop("first_width"), values.pop("second_width")]
    settings = {
        "method": method,
        "widths": [round_to_multiple(width, 32) for width in widths],
        "learning_rate": [first_rate, second_rate],
        "learning_rate_schedule": {"to": 0, "after": min(0.9, values.pop("decay_start"))},
        "batch_size": round_to_multiple(values.pop("batch_size"), 32),
        "components": round_to_multiple(values.pop("components"), 1),
        "epochs": round_to_multiple(values.pop("epochs"), 1),
    }
    if method == "backprop":
        settings["normalisation"] = "none"
    return values | settings


def measure_cost(train: tuple, settings: dict, seed: int) -> float:
    """Return the log of the training time, plus a penalty that is steeper above `TARGET_ERROR`."""
    placeholder_test = tuple(array[:100] for array in train)  # So that no test rows are held out.
    with tempfile.TemporaryDirectory() as directory:
        summary = fwdfwd.train(
            train, test=placeholder_test, out=directory, validation=1 / 6, seed=seed, **settings
        ).summary
    log_error_ratio = math.log(summary.validation_error / TARGET_ERROR)
    print(f"{summary.validation_error:.2f}% in {summary.train_seconds:.2f} s", flush=True)
    return math.log(summary.train_seconds) + (4 if log_error_ratio > 0 else 2) * log_error_ratio


def tune_method(data: str, method: str) -> dict:
    """Search the logarithms of the hyperparameters, and return the settings at the final mean."""
    split = read(data).main
    initial_values = SHARED_INITIAL_VALUES | METHOD_INITIAL_VALUES[method]
    names = list(initial_values)
    mean = np.log(list(initial_values.values()))
    generator = np.random.default_rng(0)
    for round_index in range(ROUND_COUNT):
        deviation = 0.45 * 0.85**round_index
        samples = mean + generator.normal(0, deviation, (TRIALS_PER_ROUND, len(mean)))
        costs = [
            measure_cost((split.x, split.y), build_settings(method, names, sample), seed)
            for seed, sample in enumerate(samples)
        ]
        mean = samples[np.argsort(costs)[:ELITE_COUNT]].mean(0)
    return build_settings(method, names, mean)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("method", choices=METHOD_INITIAL_VALUES)
    arguments = parser.parse_args()
    print(tune_method(arguments.data, arguments.method))


if __name__ == "__main__":
    main()
