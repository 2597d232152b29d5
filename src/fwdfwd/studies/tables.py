"""The studies' results as tables, beside the paper's figures and the authors' logs."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence

from fwdfwd.reports.inspection import summarise_weights
from fwdfwd.studies.checks import FF
from fwdfwd.studies.evidence import (
    AVERAGED_EPOCHS,
    Evidence,
    MissingRunsError,
    average_last_epochs,
    count_epochs,
    get_errors,
    get_selected_errors,
)
from fwdfwd.sweeps.results import Cell, Spread, StudyTable, Sweep

# The paper's test error and epochs, by data set and method.
PAPER_TABLE_1 = {
    ("MNIST", FF): ["1.37", "63"],
    ("MNIST", "backprop"): ["1.16", "20"],
    ("IMDb", FF): ["15.14", "6"],
    ("IMDb", "backprop"): ["15.3", "3"],
}
PAPER_WEIGHT_RANGES = ["-14.36 to 18.19", "-11.28 to 4.95", "-9.85 to 2.69", "-6.47 to 1.53"]


def build_tables(sweep: Sweep, studies: Sequence[str]) -> Iterator[StudyTable]:
    """Yield a table for each of `studies`, without the rows whose runs failed."""
    builders = {"table1": _build_table_1, "weights": _build_weight_table}
    for study in studies:
        table = builders.get(study, _build_error_table)(Evidence(sweep, study))
        if table.rows:
            yield table


def _build_table_1(evidence: Evidence) -> StudyTable:
    rows = []
    for grid in _list_grids(evidence):
        with contextlib.suppress(MissingRunsError):
            cell = evidence.get_best(grid)
            method = grid.partition(", ")[2]
            measured = (
                Spread.from_values(get_selected_errors(cell)),
                Spread.from_values(count_epochs(cell)),
            )
            published = PAPER_TABLE_1.get((cell.dataset, method), ["", ""])
            rows.append([cell.dataset, method, *map(str, measured), *published])
    return StudyTable(
        study=evidence.study,
        title="Table 1: test error (%) at the best validation epoch, and epochs to converge",
        header=["Data", "Method", "Error", "Epochs", "The paper's error", "The paper's epochs"],
        rows=rows,
    )


def _build_error_table(evidence: Evidence) -> StudyTable:
    rows = []
    for name, cell in _list_cells(evidence):
        epochs = max(len(run.curve) for run in cell.runs)
        # The authors' run may have stopped before the last epochs of this one.
        is_logged = 0 < epochs - 1 <= len(cell.logged_curve)
        logged = f"{average_last_epochs(cell.logged_curve):.2f}" if is_logged else ""
        sizes = [str(epochs), str(len(cell.runs))]
        rows.append([name, cell.dataset, *sizes, str(Spread.from_values(get_errors(cell))), logged])
    return StudyTable(
        study=evidence.study,
        title=f"Test error (%) by the readout, averaged over the last {AVERAGED_EPOCHS} epochs",
        header=["Setting", "Data", "Epochs", "Seeds", "Error", "The authors' logs"],
        rows=rows,
    )


def _build_weight_table(evidence: Evidence) -> StudyTable:
    rows = []
    for name, cell in _list_cells(evidence):
        with contextlib.suppress(MissingRunsError):
            by_seed = map(summarise_weights, evidence.load_runs(cell))
            ranges = [
                f"{statistics.fmean(w.minimum for w in layer):.2f} to "
                f"{statistics.fmean(w.maximum for w in layer):.2f}"
                for layer in zip(*by_seed, strict=True)
            ]
            rows.append([name, str(Spread.from_values(get_errors(cell))), *ranges])
    depth = len(rows[0]) - 2 if rows else 0
    if depth == len(PAPER_WEIGHT_RANGES):
        rows.insert(0, [f"The paper's {FF}", "1.37", *PAPER_WEIGHT_RANGES])
    return StudyTable(
        study=evidence.study,
        title="The minimum and maximum weight of each layer",
        header=["Setting", "Error", *(f"Layer {number}" for number in range(1, depth + 1))],
        rows=rows,
    )


def _list_grids(evidence: Evidence) -> list[str]:
    prefix = f"{evidence.study}: "
    return [name.removeprefix(prefix) for name in evidence.sweep.grids if name.startswith(prefix)]


def _list_cells(evidence: Evidence) -> Iterator[tuple[str, Cell]]:
    for grid in _list_grids(evidence):
        with contextlib.suppress(MissingRunsError):
            for cell in evidence.get_cells(grid):
                yield cell.title.removeprefix(f"{evidence.study}: "), cell
