"""Measurements by seed, and whether a difference between them is more than noise."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scipy.special import stdtr

from fwdfwd import api
from fwdfwd.nn.networks import Inference
from fwdfwd.runs.run import Run
from fwdfwd.sweeps.results import (
    CONVERGENCE_FACTOR,
    Cell,
    Outcome,
    Spread,
    Sweep,
    Verdict,
    sort_cells,
)

Sample = list[float]
"""A value for each seed."""

SIGNIFICANCE = 0.05
AVERAGED_EPOCHS = 5  # At a constant learning rate, the error of a single epoch is noisy.
# The standard deviation that is assumed for a single seed, as a fraction of its value.
ERROR_NOISE = 0.05
EPOCH_NOISE = 0.25


class MissingRunsError(Exception):
    """The runs that a claim needs were skipped or failed."""


class Finding(NamedTuple):
    figures: str
    verdict: Verdict


@dataclass
class Evidence:
    """One study's cells. `used_cells` records those that were looked up."""

    sweep: Sweep
    study: str
    used_cells: list[Cell] = field(default_factory=list)

    def get_cells(self, grid: str, **values: Any) -> list[Cell]:
        """Return a grid's cells with these varied `values`. A tuple allows any of its items."""
        allowed = {key: v if isinstance(v, tuple) else (v,) for key, v in values.items()}
        cells = [
            cell
            for cell in self.sweep.grids.get(f"{self.study}: {grid}", [])
            if all(cell.values[key] in options for key, options in allowed.items())
        ]
        if not cells or any(run.error and not run.diverged for cell in cells for run in cell.runs):
            raise MissingRunsError
        self.used_cells += cells
        return cells

    def get_best(self, grid: str, **values: Any) -> Cell:
        """Return the cell of `get_cells` with the lowest validation error."""
        return sort_cells(self.get_cells(grid, **values))[0]

    def load_runs(self, cell: Cell) -> list[Run]:
        """Load each seed's trained model on the CPU."""
        return [api.load(self.sweep.folder(run), device="cpu") for run in _get_finished(cell)]


def average_last_epochs(curve: list[float]) -> float:
    """Return the mean of the last `AVERAGED_EPOCHS` values."""
    return statistics.fmean(curve[-AVERAGED_EPOCHS:])


def get_errors(cell: Cell) -> Sample:
    """Return the test error over the last epochs."""
    return _measure_errors(cell, lambda run: average_last_epochs(run.test_curve))


def get_selected_errors(cell: Cell) -> Sample:
    """Return the test error at the epoch with the lowest validation error."""
    return _measure_errors(cell, lambda run: run.test_curve[run.curve.index(min(run.curve))])


def get_final_errors(cell: Cell, mode: Inference) -> Sample:
    """Return the last epoch's test error by an inference mode."""
    return _measure_errors(cell, lambda run: run.summary.test_errors[mode] if run.summary else 100)


def count_epochs(cell: Cell) -> Sample:
    """Return the first epoch whose validation error is within a tenth of the run's lowest."""
    counts: Sample = []
    for run in _get_finished(cell):
        limit = CONVERGENCE_FACTOR * min(run.curve)
        counts.append(next(epoch for epoch, error in enumerate(run.curve, 1) if error <= limit))
    return counts


def judge_less(low: Sample, high: Sample, noise: float = ERROR_NOISE) -> Verdict:
    """Judge `low` < `high` by Welch's two-sided t-test.

    A sample of one value is taken to have a known standard deviation of `noise` times that value.
    """
    variances = [
        statistics.variance(sample) / len(sample) if len(sample) > 1 else (noise * sample[0]) ** 2
        for sample in (low, high)
    ]
    difference = statistics.fmean(high) - statistics.fmean(low)
    if total := sum(variances):
        inverse_degrees = sum(
            (variance / total) ** 2 / (len(sample) - 1)
            for variance, sample in zip(variances, (low, high), strict=True)
            if len(sample) > 1
        )
        degrees_of_freedom = 1 / max(inverse_degrees, 1e-6)
        p_value = 2 * stdtr(degrees_of_freedom, -abs(difference) / math.sqrt(total))
        is_significant = p_value < SIGNIFICANCE
    else:
        is_significant = difference != 0
    if not is_significant:
        return "within noise"
    return "holds" if difference > 0 else "does not hold"


def format_pair(first: Sample, second: Sample) -> str:
    """Format two samples, each as its mean and standard deviation."""
    return f"{Spread.from_values(first)} against {Spread.from_values(second)}"


def check_lower(first: Sample, second: Sample) -> Finding:
    """Test that `first` is less than `second`."""
    return Finding(format_pair(first, second), judge_less(first, second))


def check_higher(first: Sample, second: Sample, noise: float = ERROR_NOISE) -> Finding:
    """Test that `first` is greater than `second`."""
    return Finding(format_pair(first, second), judge_less(second, first, noise))


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict on a conjunction of claims."""
    distinct = set(verdicts)
    if "does not hold" in distinct:
        return "does not hold"
    return "within noise" if "within noise" in distinct else "holds"


def _measure_errors(cell: Cell, measure: Callable[[Outcome], float]) -> Sample:
    """A run that diverged counts as 100% error."""
    return [100.0 if run.diverged else measure(run) for run in cell.runs]


def _get_finished(cell: Cell) -> list[Outcome]:
    if cell.errors:
        raise MissingRunsError
    return cell.runs
