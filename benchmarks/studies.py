"""The overhead of sweeps, and the time and size of reports, on the CPU of an idle machine.

python benchmarks/studies.py mnist
python benchmarks/studies.py path/to/mnist --runs runs/imdb runs/paper
"""

import tempfile
from pathlib import Path

from measuring import create_parser, run_cli

import fwdfwd

SWEEP_OPTIONS = ("--vary=sharpness=4,8,16,32", "--seeds=5", "--device=cpu")


def benchmark_sweep(data: str, output_directory: Path, *options: str) -> Path:
    """Compare a sweep's wall time with its runs' training time. Return one run's directory."""
    seconds = run_cli("sweep", data, *SWEEP_OPTIONS, *options, f"--out={output_directory}").seconds
    sweep = fwdfwd.Sweep.load(output_directory)
    train_seconds = sum(run.summary.train_seconds for cell in sweep.cells for run in cell.runs)
    print(
        f"sweep {Path(data).name} {' '.join(options)}: {seconds:.1f} s for {train_seconds:.1f} s "
        f"of training, {seconds / train_seconds:.2f}x"
    )
    return sweep.folder(sweep.best.runs[0])


def benchmark_report(run_directory: Path, output_path: Path) -> None:
    """Measure the wall time of `fwdfwd report`, and the size of its output."""
    seconds = run_cli("report", str(run_directory), f"--out={output_path}").seconds
    print(f"report on {run_directory}: {seconds:.1f} s, {output_path.stat().st_size / 1e6:.2f} MB")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--runs", nargs="+", type=Path, default=[], help="more runs to report on")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        benchmark_sweep("digits", directory / "serial", "--jobs=1")
        benchmark_sweep("digits", directory / "parallel")
        sweep_run = benchmark_sweep(arguments.data, directory / "one-epoch", "--set=epochs=1")
        for run_directory in [sweep_run, *arguments.runs]:
            benchmark_report(run_directory, directory / "report.html")


if __name__ == "__main__":
    main()
