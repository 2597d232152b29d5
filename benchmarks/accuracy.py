"""Test error of recipes, as the mean and standard deviation over seeds.

python benchmarks/accuracy.py mnist fast accurate augmented
python benchmarks/accuracy.py path/to/mnist paper --seeds 1
python benchmarks/accuracy.py imdb fast --set weighting=idf
"""

import statistics
import tempfile

from measuring import create_recipe_parser, format_mean_std

import fwdfwd
from fwdfwd.cli.parsing import parse_settings


def measure_recipe(data: str, recipe: str, seed_count: int, assignments: list[str]) -> str:
    """Train once per seed, and format the test errors by inference mode, seed and layer."""
    overrides = parse_settings(assignments)
    summaries = []
    for seed in range(seed_count):
        with tempfile.TemporaryDirectory() as directory:
            run = fwdfwd.train(data, recipe=recipe, seed=seed, out=directory, **overrides)
        summaries.append(run.summary)
    first = summaries[0]
    mode_errors = [
        f"{format_mean_std([summary.test_errors[mode] for summary in summaries])} by {mode}"
        for mode in first.test_errors
    ]
    seed_errors = [round(summary.test_error, 2) for summary in summaries]
    layer_errors = [
        round(statistics.mean(report.error for report in reports), 2)
        for reports in zip(*(summary.layers for summary in summaries), strict=True)
    ]
    seconds = statistics.median(summary.train_seconds for summary in summaries)
    return (
        f"{' '.join([recipe, *assignments])} on {data}: {', '.join(mode_errors)}; "
        f"seeds {seed_errors}; layers {layer_errors}; "
        f"{first.epochs} epochs in {seconds:.1f} s, {first.precision} on {first.device}"
    )


def main() -> None:
    arguments = create_recipe_parser(__doc__).parse_args()
    for recipe in arguments.recipes:
        print(measure_recipe(arguments.data, recipe, arguments.seeds, arguments.set), flush=True)


if __name__ == "__main__":
    main()
