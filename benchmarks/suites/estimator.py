"""Fit and prediction times of `FFClassifier()`, against `StandardScaler` with `MLPClassifier()`."""

import warnings
from functools import partial

from measuring import compare_jobs, print_header
from sklearn import datasets
from tables import create_classifiers


def benchmark_estimator(arguments) -> None:
    print_header("The estimator", "scikit-learn")
    tables = {
        "wine": datasets.load_wine(return_X_y=True),
        "digits": datasets.load_digits(return_X_y=True),
        "generated": datasets.make_classification(
            30_000, 60, n_informative=25, n_classes=7, random_state=1
        ),
    }
    for name, (x, y) in tables.items():
        classifier, baseline = create_classifiers(0)
        with warnings.catch_warnings(action="ignore"):  # The baseline's ConvergenceWarning.
            compare_jobs(
                f"fit, {name}, {len(x):,} × {x.shape[1]}",
                partial(classifier.fit, x, y),
                partial(baseline.fit, x, y),
                time_budget=8,
            )
        for rows in (x[:1], x):
            compare_jobs(
                f"predict {len(rows):,}",
                partial(classifier.predict, rows),
                partial(baseline.predict, rows),
            )
