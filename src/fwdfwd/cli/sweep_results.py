"""Formats the results of sweeps and studies for standard output."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from fwdfwd.cli.results import format_arguments

if TYPE_CHECKING:
    from fwdfwd.sweeps.results import Sweep


def format_sweep(sweep: "Sweep", plugins: Sequence[Path]) -> str:
    """Format each grid's ranking, and the command that reports on it with its `plugins`."""
    from fwdfwd.sweeps.results import RESULTS_FILE, format_ranking

    lines = [f"Warning: {note}" for note in sweep.notes]
    for name, cells in sweep.grids.items():
        lines += ["", *filter(None, [name]), *_align_columns(format_ranking(cells))]
    lines += ["", f"The table is in {sweep.path / RESULTS_FILE}"]
    if any(run.summary for run in sweep.best.runs):
        lines.append(f"Next: fwdfwd report {format_arguments(sweep.path, plugins)}")
    return "\n".join(lines)


def format_claims(sweep: "Sweep") -> str:
    """Format the tables and verdicts of the studies in `sweep`."""
    lines = ["", *sweep.notes]
    for table in sweep.tables:
        lines += ["", f"{table.study}. {table.title}", *_align_columns([table.header, *table.rows])]
    for heading, judgements in sweep.claims_by_origin.items():
        counts = Counter(claim.verdict for claim in judgements)
        totals = ", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common())
        lines += ["", f"{heading} ({totals})"]
        for study, claims in groupby(judgements, lambda claim: claim.study):
            lines += ["", study]
            for claim in claims:
                dataset = f" on {claim.dataset}" if claim.dataset else ""
                paper = f"; the paper: {claim.paper}" if claim.paper else ""
                lines.append(f"  {claim.verdict:<14} {claim.claim}")
                lines.append(f"{'':<17}{claim.ours}{dataset}{paper}")
    report_path = sweep.path / "report.html"
    lines += ["", f"The report is {report_path}, beside claims.csv and results.csv."]
    return "\n".join(lines)


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
