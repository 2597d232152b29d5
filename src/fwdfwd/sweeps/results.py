"""A sweep's results: a cell for each combination of settings, with its runs' outcomes."""

import json
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, Field

from fwdfwd.core.outputs import StrPath, has_signature, write_file
from fwdfwd.data.csv_writer import write_csv
from fwdfwd.errors import RunError
from fwdfwd.runs.records import ERROR, Metric, Summary, get_metric
from fwdfwd.sweeps.measures import MEASURES, list_measures, round_measure

FORMAT = 1
MARKER_FILE = ".fwdfwd-sweep"
RECORD_FILE = "sweep.json"
RUNS_DIRECTORY = "runs"
RESULTS_FILE = "results.csv"
CLAIMS_FILE = "claims.csv"
REPORT_FILE = "report.html"
REPORT_SIGNATURE = b'<meta name="generator" content="fwdfwd">'
RESULTS_SIGNATURE = b"epochs_to_converge,epochs_to_converge_std,train_seconds,train_seconds_std"
CLAIMS_SIGNATURE = b"study,claim,paper,ours,verdict"
CONVERGENCE_FACTOR = 1.1  # Of the final validation error.

Verdict = Literal["holds", "does not hold", "within noise", "not tested"]
VERDICTS = get_args(Verdict)
ORIGINS = {"paper": "The paper's claims", "fwdfwd": "Our own questions"}


class Spread(NamedTuple):
    """A mean and a sample standard deviation. Either is NaN if there are too few values."""

    mean: float
    deviation: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Self:
        """Summarise those `values` that are not NaN."""
        sample = [value for value in values if not math.isnan(value)]
        mean = statistics.fmean(sample) if sample else math.nan
        return cls(mean, statistics.stdev(sample) if len(sample) > 1 else math.nan)

    def __str__(self) -> str:
        return self.format_values(".2f")

    def format_values(self, number_format: str) -> str:
        """Format those of the mean and the deviation that exist."""
        return " ± ".join(f"{n:{number_format}}" for n in self if not math.isnan(n)) or "–"


class Outcome(BaseModel):
    """One run: the name of its directory under runs/, and its results or its error."""

    name: str | None = None
    seed: int | None = None
    summary: Summary | None = None
    curve: list[float] = Field(default_factory=list)  # Validation error, or loss, by epoch.
    test_curve: list[float] = Field(default_factory=list)  # Only with `test_every_epoch`.
    error: str | None = None
    diverged: bool = False
    warnings: list[str] = Field(default_factory=list)

    @property
    def epochs_to_converge(self) -> float:
        """The interpolated epoch after which validation error stays within 10% of its last."""
        limit = CONVERGENCE_FACTOR * self.curve[-1]
        epoch = max((n for n, error in enumerate(self.curve, 1) if error > limit), default=0)
        if not epoch:
            return 1.0
        before, after = self.curve[epoch - 1 : epoch + 1]
        return epoch + (before - limit) / (before - after)


class Cell(BaseModel):
    """`values` are the varied settings, and `runs` has an outcome for each seed."""

    grid: str
    values: dict[str, Any]
    runs: list[Outcome] = Field(default_factory=list)
    # In a study of the paper: the name of the data, and the authors' test error by epoch.
    dataset: str = ""
    logged_curve: list[float] = Field(default_factory=list)

    @property
    def label(self) -> str:
        return " ".join(f"{key}={format_value(value)}" for key, value in self.values.items())

    @property
    def title(self) -> str:
        return ": ".join(filter(None, [self.grid, self.label]))

    @property
    def errors(self) -> list[str]:
        return [run.error for run in self.runs if run.error]

    def spread(self, measure: str | None = None) -> Spread:
        """Return the mean and deviation of a key of `MEASURES`, over the finished runs.

        The default is "validation_error", or for a language model "validation_bits_per_byte".
        """
        measure = measure or list_measures(get_common_metric([self]))[0]
        is_in_summary = measure in Summary.model_fields
        records = (run.summary if is_in_summary else run for run in self.runs if run.summary)
        values = (getattr(record, measure) for record in records)
        return Spread.from_values(value for value in values if value is not None)


class Judgement(BaseModel):
    """A claim of the paper or a question of this project's, with our figures and verdict."""

    study: str
    claim: str
    paper: str
    ours: str
    verdict: Verdict
    origin: Literal["paper", "fwdfwd"] = "paper"
    dataset: str = ""


class StudyTable(BaseModel):
    """A study's results, formatted for display."""

    study: str
    title: str
    header: list[str]
    rows: list[list[str]]


class Sweep(BaseModel):
    """A finished sweep. `notes` are shown with it, and a study of the paper has `claims`."""

    format: int = FORMAT
    cells: list[Cell]
    notes: list[str] = Field(default_factory=list)
    claims: list[Judgement] = Field(default_factory=list)
    tables: list[StudyTable] = Field(default_factory=list)
    path: Path = Field(Path(), exclude=True)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the sweep at `path`, which is its directory or its sweep.json."""
        path = Path(path).expanduser()
        path = path.parent if path.name == RECORD_FILE else path
        try:
            values = json.loads((path / RECORD_FILE).read_bytes())
            if values["format"] <= FORMAT:
                return cls.model_validate(values | {"path": path})
        except FileNotFoundError:
            raise RunError(
                f"{path} contains no finished sweep. Run the sweep to finish it."
            ) from None
        except (ValueError, KeyError, TypeError):
            message = f"{path / RECORD_FILE} is corrupt. Run the sweep again to rewrite it."
            raise RunError(message) from None
        raise RunError(f"{path} is from a newer fwdfwd: upgrade this one.")

    @property
    def grids(self) -> dict[str, list[Cell]]:
        """Each grid's cells, in the order of their definition."""
        names = dict.fromkeys(cell.grid for cell in self.cells)
        return {name: [cell for cell in self.cells if cell.grid == name] for name in names}

    @property
    def best(self) -> Cell:
        """The cell with the lowest mean validation error."""
        return sort_cells(self.cells)[0]

    @property
    def claims_by_origin(self) -> dict[str, list[Judgement]]:
        """The paper's claims and this project's questions, each under its heading if it has any."""
        return {
            heading: claims
            for origin, heading in ORIGINS.items()
            if (claims := [claim for claim in self.claims if claim.origin == origin])
        }

    def folder(self, run: Outcome) -> Path:
        """Return the directory of `run`, which `fwdfwd.load` opens."""
        return self.path / RUNS_DIRECTORY / str(run.name)

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of results.csv, in a form that `pandas.DataFrame` accepts."""
        keys = dict.fromkeys(key for cell in self.cells for key in cell.values)
        metrics = [get_common_metric(cells) for cells in self.grids.values()]
        measures = [key for key in MEASURES if any(key in list_measures(m) for m in metrics)]
        rows = []
        for name, cells in self.grids.items():
            for rank, cell in rank_cells(cells):
                row: dict[str, Any] = {"grid": name} if name else {}
                row["rank"] = rank
                row |= {key: format_value(cell.values.get(key, "")) for key in keys}
                for measure in measures:
                    pair = map(round_measure, cell.spread(measure))
                    row |= dict(zip([measure, f"{measure}_std"], pair, strict=True))
                row["runs"] = len(cell.runs)
                row["failed"] = len(cell.errors)
                paths = [f"{RUNS_DIRECTORY}/{run.name}" for run in cell.runs if run.summary]
                row["folders"] = " ".join(paths)
                row["error"] = " ".join(dict.fromkeys(cell.errors))
                rows.append(row)
        return rows

    def save(self) -> None:
        """Write sweep.json and the CSV tables, and delete a report or claims that are outdated."""
        if has_signature(self.path / REPORT_FILE, REPORT_SIGNATURE):
            (self.path / REPORT_FILE).unlink()
        write_file(self.path / RECORD_FILE, self.model_dump_json())
        _write_table(self.path / RESULTS_FILE, RESULTS_SIGNATURE, self.rows())
        if self.claims:
            claims = [claim.model_dump() for claim in self.claims]
            _write_table(self.path / CLAIMS_FILE, CLAIMS_SIGNATURE, claims)
        elif has_signature(self.path / CLAIMS_FILE, CLAIMS_SIGNATURE):
            (self.path / CLAIMS_FILE).unlink()


def _write_table(path: Path, signature: bytes, rows: list[dict[str, Any]]) -> None:
    if path.exists() and not has_signature(path, signature):
        raise RunError(
            f"{path} was not written by fwdfwd. Move it and repeat the command: finished runs "
            "are not trained again."
        )
    write_csv(path, rows)


def get_common_metric(cells: Iterable[Cell]) -> Metric:
    """Return the metric that the cells of a grid are ranked by."""
    summaries = (run.summary for cell in cells for run in cell.runs if run.summary)
    return next(map(get_metric, summaries), ERROR)


def sort_cells(cells: Iterable[Cell]) -> list[Cell]:
    """Sort by the fraction of failed runs, and then by mean validation error."""
    return sorted(cells, key=_get_rank_key)


def rank_cells(cells: Iterable[Cell]) -> list[tuple[int, Cell]]:
    """Return the sorted cells, each with its rank from 1. Cells that tie share a rank."""
    ranks: dict[object, int] = {}
    return [
        (ranks.setdefault(_get_rank_key(cell), number), cell)
        for number, cell in enumerate(sort_cells(cells), 1)
    ]


def _get_rank_key(cell: Cell) -> tuple[float, float]:
    mean = cell.spread().mean
    return len(cell.errors) / len(cell.runs), math.inf if math.isnan(mean) else float(
        f"{mean:.11g}"
    )


def format_ranking(cells: list[Cell]) -> list[list[str]]:
    """Return one grid's ranking as rows of text, the first of which is the header."""
    measures = list_measures(get_common_metric(cells))
    rows = [["Rank", *cells[0].values, *(MEASURES[key].title for key in measures), "Failed"]]
    for rank, cell in rank_cells(cells):
        spreads = [cell.spread(key).format_values(MEASURES[key].number_format) for key in measures]
        errors = cell.errors
        failures = f"{len(errors)} of {len(cell.runs)}: {errors[0]}" if errors else ""
        rows.append([str(rank), *map(format_value, cell.values.values()), *spreads, failures])
    return rows if any(cell.errors for cell in cells) else [row[:-1] for row in rows]


def format_value(value: object) -> str:
    """Format a setting's value in the syntax of `--set`."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(format_value, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else str(value)
