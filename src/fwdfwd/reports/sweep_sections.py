"""The sections of a report on a sweep, and on the paper's claims if the sweep tested them."""

from collections import Counter
from functools import partial
from itertools import groupby

from fwdfwd import api
from fwdfwd.reports import comparisons, weights
from fwdfwd.reports.content import Section, Table
from fwdfwd.reports.inspection import Inspection
from fwdfwd.reports.run_sections import describe_run
from fwdfwd.sweeps.measures import list_measures
from fwdfwd.sweeps.results import (
    VERDICTS,
    Cell,
    Sweep,
    format_ranking,
    get_common_metric,
)

SPREAD_CAPTION = "Means over seeds, and with several, one standard deviation."


def describe_sweep(sweep: Sweep, include_contents: bool) -> list[Section]:
    """Return a section for each grid and one for the best run, or those of a study."""
    if sweep.claims:
        return [*_describe_claims(sweep), *_describe_studies(sweep)]
    sections = [Section(name or "Results") for name in sweep.grids]
    sections[0].notes += sweep.notes
    for section, cells in zip(sections, sweep.grids.values(), strict=True):
        metric = get_common_metric(cells)
        ranked_name = list_measures(metric)[0].replace("_", " ")
        section.add_card(
            "Ranking",
            f"By {ranked_name}. {SPREAD_CAPTION}",
            partial(_build_ranking_table, cells),
            is_wide=True,
        )
        title = f"{metric.name.capitalize()} by setting"
        section.add_card(title, SPREAD_CAPTION, partial(comparisons.by_setting, cells))
        section.add_card(
            "Learning curves", "Of the best cells.", partial(comparisons.cell_curves, cells)
        )
    if best := next((run for run in sweep.best.runs if run.summary), None):
        inspection = Inspection.from_subject(sweep.folder(best))
        title = f"The best cell, {sweep.best.title}, with seed {best.seed}"
        sections.append(describe_run(inspection, title, include_contents))
    return sections


def _build_ranking_table(cells: list[Cell]) -> Table:
    header, *rows = format_ranking(cells)
    return Table(header, rows)


def _describe_claims(sweep: Sweep) -> list[Section]:
    sections = []
    for heading, claims in sweep.claims_by_origin.items():
        counts = Counter(claim.verdict for claim in claims)
        section = Section(heading, {name.capitalize(): str(counts[name]) for name in VERDICTS})
        columns = {"Claim": "claim", "Verdict": "verdict", "Here": "ours", "Data": "dataset"}
        if claims[0].origin == "paper":
            columns["The paper"] = "paper"
        for study, group in groupby(claims, lambda claim: claim.study):
            rows = [[getattr(claim, key) for key in columns.values()] for claim in group]
            section.add_card(study, "", partial(Table, list(columns), rows), is_wide=True)
        sections.append(section)
    sections[0].notes += sweep.notes
    return sections


def _describe_studies(sweep: Sweep) -> list[Section]:
    """Return a section for each study. Its grids are named "study: grid"."""
    studies: dict[str, dict[str, list[Cell]]] = {}
    for name, cells in sweep.grids.items():
        study, _, grid = name.partition(": ")
        studies.setdefault(study, {})[grid] = cells
    return [_describe_study(sweep, study, grids) for study, grids in studies.items()]


def _describe_study(sweep: Sweep, study: str, grids: dict[str, list[Cell]]) -> Section:
    section = Section(f"Study: {study}")
    for result in sweep.tables:
        if result.study == study:
            create_table = partial(Table, result.header, result.rows)
            section.add_card(result.title, SPREAD_CAPTION, create_table, is_wide=True)
    # Grids with a single cell are only informative beside the others on the same data.
    groups: dict[str, list[Cell]] = {}
    has_single_cell = any(len(cells) == 1 for cells in grids.values())
    for grid, cells in grids.items():
        title = f"Test error on {cells[0].dataset}" if has_single_cell else f"Test error: {grid}"
        groups.setdefault(title, []).extend(cells)
    for title, cells in groups.items():
        caption = f"By the readout on {cells[0].dataset}, as means over seeds."
        section.add_card(title, caption, partial(comparisons.plot_test_curves, cells))
    for grid, cells in grids.items():
        if study == "weights" and grid in ("Forward-Forward", "backprop"):
            _add_weight_figures(section, sweep, grid, cells[0])
    for grid, cells in grids.items():
        create_table = partial(_build_ranking_table, cells)
        title = f"All results: {grid}"
        section.add_card(title, SPREAD_CAPTION, create_table, is_wide=True, is_collapsed=True)
    return section


def _add_weight_figures(section: Section, sweep: Sweep, grid: str, cell: Cell) -> None:
    if not cell.runs[0].summary:
        return
    run = api.load(sweep.folder(cell.runs[0]), device="cpu")
    title = f"{grid} {cell.label}".strip()
    caption = "Of the first seed."
    section.add_card(f"{title}: weights", caption, partial(weights.weight_histograms, run))
    section.add_card(f"{title}: first layer", caption, partial(weights.first_layer, run))
