"""Time every recipe and interface on the CPU, against a baseline and against its matrix products.

python benchmarks/speed.py
python benchmarks/speed.py --only steps predicting --recipes fast paper --mnist path/to/mnist

Run it on an idle machine. Allow an hour on two cores, and 12 GB of temporary disk space.
fflib is timed too if it is installed: pip install --no-deps fflib==0.3.0
"""

import contextlib
import tempfile
from pathlib import Path

import torch
from measuring import create_parser
from suites import estimator, files, recipes, scale, text, whole_runs
from suites.recipes import RECIPES

from fwdfwd.data.readers.sources import locate_source

SUITES = {
    "startup": whole_runs.benchmark_startup,
    "steps": recipes.benchmark_steps,
    "predicting": recipes.benchmark_prediction,
    "training": whole_runs.benchmark_training,
    "race": whole_runs.benchmark_time_to_error,
    "early_exit": whole_runs.benchmark_early_exit,
    "estimator": estimator.benchmark_estimator,
    "text": text.benchmark_text,
    "loading": files.benchmark_loading,
    "pipeline": scale.benchmark_pipeline,
    "memory": scale.benchmark_memory,
    "disk": scale.benchmark_disk,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--mnist", type=locate_source, default="mnist")
    parser.add_argument("--imdb", type=locate_source, default="imdb")
    parser.add_argument(
        "--runs", nargs="+", type=locate_source, default=[], help="MNIST runs to predict with"
    )
    arguments = parser.parse_args()
    arguments.device = "cpu"
    cpu_name = torch.cpu.get_capabilities().get("cpu_name")
    print(f"{cpu_name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as directory, contextlib.chdir(directory):
            SUITES[name](arguments)


if __name__ == "__main__":
    main()
