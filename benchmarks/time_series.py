"""Test error on time series from the UCR and UEA archives, against MiniRocket.

pip install aeon
python benchmarks/time_series.py DIRECTORY JapaneseVowels OSULeaf

DIRECTORY has NAME/NAME_TRAIN.ts and NAME/NAME_TEST.ts, as sktime/datasets/data in sktime's wheel.
"""

import time
from pathlib import Path

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier
from aeon.datasets import load_from_ts_file
from measuring import create_parser, format_mean_std

import fwdfwd
from fwdfwd.cli.parsing import parse_settings


def load_series(directory, name):
    """Return (x, y) for each split. Series of unequal lengths are resampled to the longest."""
    splits = [
        load_from_ts_file(str(directory / name / f"{name}_{s}.ts")) for s in ("TRAIN", "TEST")
    ]
    points = np.linspace(0, 1, max(series.shape[1] for series in splits[0][0]))

    def resample(series):
        return [np.interp(points, np.linspace(0, 1, len(channel)), channel) for channel in series]

    return [(np.array([resample(s) for s in x], np.float32).swapaxes(1, 2), y) for x, y in splits]


def measure_errors(create_model, train, test, seed_count):
    errors = []
    seconds = []
    for seed in range(seed_count):
        start_time = time.perf_counter()
        model = create_model(seed).fit(*train)
        seconds.append(time.perf_counter() - start_time)
        errors.append(100 * np.mean(model.predict(test[0]) != test[1]))
    return f"{format_mean_std(errors, 1)} in {np.median(seconds):.1f} s"


def main():
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--methods", nargs="+", default=["blocks", "backprop", "minirocket"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = parse_settings(arguments.set)
    print("| Data |", " | ".join(arguments.methods), "|")
    for name in arguments.names:
        splits = load_series(arguments.directory, name)
        cells = []
        for method in arguments.methods:
            is_baseline = method == "minirocket"

            def create_model(seed, method=method, is_baseline=is_baseline):
                if is_baseline:
                    return MiniRocketClassifier(random_state=seed)
                values = settings | {"method": method}
                return fwdfwd.FFClassifier(recipe="sequence", random_state=seed, settings=values)

            data = [(x.swapaxes(1, 2) if is_baseline else x, y) for x, y in splits]
            cells.append(measure_errors(create_model, *data, arguments.seeds))
        print(f"| {name} {splits[0][0].shape} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
