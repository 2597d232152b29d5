"""Accuracy, fit time and memory of `FFClassifier()`, on the CPU of an idle machine.

python benchmarks/tables.py

The baseline is `StandardScaler` with `MLPClassifier()`. `boosted_trees.py` has public tables.
"""

import statistics
import warnings
from functools import partial

import numpy as np
from measuring import create_parser, format_mean_std, run_python, time_job
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from fwdfwd import FFClassifier

GROWTH_SCRIPT = """
import resource, sys, time
import numpy as np
from fwdfwd import FFClassifier

def get_peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

generator = np.random.default_rng(0)
FFClassifier(device="cpu").fit(generator.normal(size=(3000, 50)), np.arange(3000) % 3)
initial_bytes = get_peak_bytes()
x = generator.normal(size=(int(sys.argv[1]), 50))
y = (x[:, 0] * x[:, 1] > 0).astype(int) + (x[:, 2] > 1)
start_time = time.perf_counter()
FFClassifier(device="cpu").fit(x, y)
seconds = time.perf_counter() - start_time
ratio = (get_peak_bytes() - initial_bytes) / x.nbytes
print(f"{seconds:.1f} s; peak memory {ratio:.2f}x the data, including the data")
"""


def create_classifiers(seed: int) -> tuple[FFClassifier, Pipeline]:
    """Return fwdfwd's classifier and the baseline."""
    baseline = make_pipeline(StandardScaler(), MLPClassifier(random_state=seed))
    return FFClassifier(device="cpu", random_state=seed), baseline


def compare_classifiers(name: str, x, y: np.ndarray, folds_by_seed: list[list]) -> None:
    """Print both classifiers' accuracy and median fit time, from interleaved fits."""
    accuracies = np.zeros((2, len(folds_by_seed)))
    fit_times = [[], []]
    for seed, folds in enumerate(folds_by_seed):
        for train_indices, test_indices in folds:
            for index, classifier in enumerate(create_classifiers(seed)):
                fit = partial(classifier.fit, x[train_indices], y[train_indices])
                fit_times[index].append(time_job(fit))
                score = classifier.score(x[test_indices], y[test_indices])
                accuracies[index, seed] += 100 * score / len(folds)
    accuracy, baseline_accuracy = map(format_mean_std, accuracies.tolist())
    seconds, baseline_seconds = map(statistics.median, fit_times)
    print(
        f"{name}, {x.shape[0]:,} x {x.shape[1]:,}, {len(set(y))} classes: "
        f"{accuracy} against {baseline_accuracy}; "
        f"fit {seconds:.2f} s against {baseline_seconds:.2f} s, {baseline_seconds / seconds:.1f}x",
        flush=True,
    )


def benchmark_shapes() -> None:
    """Compare the classifiers on synthetic data of many shapes, with one split and one seed."""
    make_mixture = partial(datasets.make_classification, random_state=0)
    make_blobs = partial(datasets.make_blobs, random_state=0)
    factories = {
        "few rows": partial(make_mixture, 1250, 20, n_informative=8, n_classes=3),
        "two features": partial(datasets.make_moons, 5000, noise=0.25, random_state=0),
        "skewed": partial(make_mixture, 10_000, 30, n_informative=10, weights=[0.98], flip_y=0),
        "easy": partial(make_blobs, 20_000, 20, centers=5),
        "many rows": partial(make_mixture, 125_000, 40, n_informative=15, n_classes=5),
        "many classes": partial(make_blobs, 25_000, 32, centers=1000, cluster_std=5),
        "many features": partial(make_mixture, 500, 100_000, n_informative=10, n_redundant=100),
    }
    for name, make_data in factories.items():
        x, y = make_data()
        fold = train_test_split(np.arange(len(y)), test_size=0.2, random_state=0)
        compare_classifiers(name, x, y, [[fold]])


def benchmark_growth() -> None:
    """Measure fit time and peak memory by row count, each in a subprocess."""
    for row_count in (10**5, 10**6):
        result = run_python("-c", GROWTH_SCRIPT, str(row_count))
        print(f"{row_count:,} x 50:", result.stdout.decode(), end="", flush=True)


def main() -> None:
    suites = {
        "growth": benchmark_growth,  # First, since a child's `ru_maxrss` starts from its parent's.
        "shapes": benchmark_shapes,
    }
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # The baseline's ConvergenceWarning.
    for name in arguments.only:
        FFClassifier(device="cpu").fit(*datasets.load_iris(return_X_y=True))  # Load the kernels.
        suites[name]()


if __name__ == "__main__":
    main()
