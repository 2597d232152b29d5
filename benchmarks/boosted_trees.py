"""`FFClassifier()` and `FFRegressor()` against gradient-boosted trees, all at their defaults.

    pip install lightgbm catboost
    python benchmarks/boosted_trees.py reporting
    python benchmarks/boosted_trees.py tuning --peers HGB --set bins=0

`public_tables.py` has the groups of tables. Each table is divided into three folds. Every model
gets the same folds and threads, and the trees get categorical columns as such. fwdfwd's seed is
the fold's index. MLP is `MLPClassifier` on standardised columns, for the generated tables.
"""

import statistics
import warnings
from functools import partial

import numpy as np
import torch
from measuring import create_parser, time_job
from public_tables import GROUPS, PublicTable
from sklearn import ensemble
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fwdfwd
from fwdfwd.cli.parsing import parse_settings

FOLD_COUNT = 3
PEERS = "HGB", "LightGBM", "CatBoost", "MLP"


def create_model(name: str, is_regression: bool, categories: list[str], seed: int, settings: dict):
    suffix = "Regressor" if is_regression else "Classifier"
    thread_count = torch.get_num_threads()
    if name == "fwdfwd":
        return getattr(fwdfwd, f"FF{suffix}")(settings=settings, device="cpu", random_state=seed)
    if name == "HGB":
        return getattr(ensemble, f"HistGradientBoosting{suffix}")(random_state=seed)
    if name == "MLP":
        return make_pipeline(StandardScaler(), MLPClassifier(random_state=seed))
    if name == "LightGBM":
        import lightgbm

        return getattr(lightgbm, f"LGBM{suffix}")(n_jobs=thread_count, verbose=-1)
    import catboost

    options = {"thread_count": thread_count, "verbose": 0, "allow_writing_files": False}
    return getattr(catboost, f"CatBoost{suffix}")(cat_features=categories, **options)


def measure_table(table: PublicTable, names: list[str], settings: dict) -> dict[str, float]:
    """Return each model's mean error and seconds by name, and any coverage of fwdfwd's interval."""
    x, y = table.load()
    is_regression = table.task == "regression"
    y = y if is_regression else np.unique(y, return_inverse=True)[1]
    categories = list(x.select_dtypes("category"))
    coded = x.assign(**{name: x[name].cat.codes for name in categories})  # For CatBoost.
    results: dict[str, list[float]] = {}
    for seed, (train, test) in enumerate(KFold(FOLD_COUNT, shuffle=True, random_state=0).split(y)):
        for name in names:
            rows = (coded if name == "CatBoost" else x).iloc
            model = create_model(name, is_regression, categories, seed, settings)
            seconds = time_job(partial(model.fit, rows[train], y[train]))
            errors = model.predict(rows[test]).ravel() - y[test]
            error = np.sqrt(np.mean(errors**2)) if is_regression else 100 * np.mean(errors != 0)
            results.setdefault(name, []).append(error)
            results.setdefault(f"{name} seconds", []).append(seconds)
            if is_regression and name == "fwdfwd":
                low, high = model.predict_interval(rows[test])
                is_inside = (low <= y[test]) & (y[test] <= high)
                results.setdefault("coverage", []).append(100 * is_inside.mean())
    return {"rows": len(y)} | {key: statistics.fmean(values) for key, values in results.items()}


def print_task(tables: dict[str, PublicTable], names: list[str], settings: dict) -> None:
    """Print a row for each table, and the geometric means of fwdfwd's ratios to each peer."""
    keys = [*names, *(f"{name} seconds" for name in names)]
    print("\n| Table | Rows |", " | ".join(keys), "| Coverage |")
    results = []
    for title, table in tables.items():
        result = measure_table(table, names, settings)
        cells = [title, f"{result['rows']:,}", *(f"{result[key]:.5g}" for key in keys)]
        cells.append(f"{result['coverage']:.1f}" if "coverage" in result else "")
        print("|", " | ".join(cells), "|", flush=True)
        results.append(result)
    for name in names[1:]:
        error, seconds = (
            statistics.geometric_mean(r[f"fwdfwd{suffix}"] / r[name + suffix] for r in results)
            for suffix in ("", " seconds")
        )
        print(f"Against {name}: error {error:.3f}×, time {seconds:.2f}×", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:3])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    fwdfwd.FFRegressor(epochs=1).fit(np.eye(30), np.arange(30))  # Imports are not timed.
    for task in "classification", "regression":
        tables = {name: t for name, t in GROUPS[arguments.group].items() if t.task == task}
        if tables:
            print_task(tables, ["fwdfwd", *arguments.peers], parse_settings(arguments.set))


if __name__ == "__main__":
    main()
