"""Mean confidence against accuracy on unseen rows, in percentage points.

Each seed samples different training and validation rows. The remaining rows are the test set.

python benchmarks/calibration.py generated fast accurate --rows 500 2000 20000
python benchmarks/calibration.py table.csv fast accurate --target label --rows 2000
python benchmarks/calibration.py path/to/photos fast accurate --rows 5000
"""

import tempfile

import numpy as np
import pandas as pd
from measuring import create_recipe_parser, format_mean_std
from sklearn.datasets import make_classification

import fwdfwd
from fwdfwd.cli.parsing import parse_settings
from fwdfwd.data.readers.sources import read

MAX_TEST_ROWS = 10_000


def load_data(source: str, target: str | None):
    """Return inputs and labels. A quarter of the generated labels are random."""
    if source == "generated":
        return make_classification(
            40_000, 20, n_informative=8, n_classes=3, flip_y=0.25, random_state=0
        )
    if target:
        frame = pd.read_csv(source)
        return frame.drop(columns=target), frame[target].to_numpy(str)
    split = read(source).main
    return split.x, split.y


def measure_run(x, y, row_count: int, seed: int, **options) -> tuple[float, float]:
    """Return the test accuracy, and the mean confidence minus that accuracy, in percent."""
    order = np.random.default_rng(seed).permutation(len(y))
    train_rows, test_rows = np.split(order[: row_count + MAX_TEST_ROWS], [row_count])
    train = (x.take(train_rows, axis=0), y[train_rows])
    test = (x.take(test_rows, axis=0), y[test_rows])
    with tempfile.TemporaryDirectory() as directory:
        run = fwdfwd.train(train, test=test, seed=seed, out=directory, **options)
    accuracy = 100 - run.summary.test_error
    return accuracy, 100 * run.predict_proba(test[0]).max(1).mean() - accuracy


def main() -> None:
    parser = create_recipe_parser(__doc__)
    parser.add_argument("--target", help="the label column, if the data is a CSV file")
    parser.add_argument("--rows", type=int, nargs="+", default=[2000], help="training rows")
    arguments = parser.parse_args()
    x, y = load_data(arguments.data, arguments.target)
    for row_count in arguments.rows:
        for recipe in arguments.recipes:
            options = {"recipe": recipe} | parse_settings(arguments.set)
            results = [
                measure_run(x, y, row_count, seed, **options) for seed in range(arguments.seeds)
            ]
            accuracies, gaps = zip(*results, strict=True)
            print(
                f"{recipe}, {row_count:,} rows: accuracy {format_mean_std(accuracies)}; "
                f"mean absolute gap {np.abs(gaps).mean():.1f}; "
                f"gaps {' '.join(f'{gap:+.1f}' for gap in gaps)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
