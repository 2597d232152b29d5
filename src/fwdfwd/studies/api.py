"""`fwdfwd.reproduce`."""

import logging
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from fwdfwd import recipes, studies
from fwdfwd.config.overrides import nest_assignments
from fwdfwd.config.validation import get_active_values, resolve_settings, to_plain_value
from fwdfwd.core.outputs import StrPath
from fwdfwd.data.readers.sources import Source
from fwdfwd.errors import SettingsError
from fwdfwd.reports.page import report
from fwdfwd.studies.claims import judge_claims
from fwdfwd.studies.datasets import identify_dataset, resolve_sources
from fwdfwd.studies.estimate import estimate_cost
from fwdfwd.studies.logs import get_logged_curve
from fwdfwd.studies.scales import SCALES
from fwdfwd.studies.tables import build_tables
from fwdfwd.sweeps.grids import Grid, load_grids
from fwdfwd.sweeps.plan import Plan, create_plan
from fwdfwd.sweeps.results import Sweep
from fwdfwd.sweeps.running import Workers, read_outcomes, run_sweep

log = logging.getLogger(__name__)

DATA_KINDS = {"mnist": "images", "imdb": "text"}
NEUTRAL_SETTINGS = {"epochs", "seed", "precision"}  # Changing these keeps the authors' set-up.
SCALE_NOTES = {
    "quick": "Scale quick is a smoke test on narrow networks, and gives no verdicts.",
    "standard": (
        "Scale standard: the authors' networks, for up to 12 epochs. A claim that needs their "
        "training lengths is not tested until --scale full."
    ),
    "full": "Scale full: the authors' networks and training lengths.",
}
METHOD_NOTE = (
    "Figures are test error in percent unless a claim names another measure, as the mean and "
    "standard deviation over seeds. A verdict is Welch's t-test at 5%. A single seed is assumed to "
    "have a standard deviation of 5% of its value, or 25% for a number of epochs. (logs) marks the "
    "best epoch in the authors' logs, from github.com/Ads-cmu/ForwardForward."
)


def reproduce(
    *names: str,
    scale: str = "standard",
    mnist: Source = None,
    imdb: Source = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    jobs: int | None = None,
    dask: str | None = None,
    device: str = "auto",
    out: StrPath | None = None,
) -> Sweep:
    """Run the paper's studies and judge their claims. Call it again to continue.

    Args:
        names: The studies. The default is all of them.
        scale: "quick", "standard" or "full".
        mnist: A local copy of MNIST.
        imdb: A local copy of IMDb.
        settings: Overrides for every run on which they have an effect. Any but `epochs`, `seed` and
            `precision` departs from the authors' set-up, so that no verdicts are given.
        seeds: The number of runs of each cell, instead of the studies' own numbers.
        jobs: The number of local processes.
        dask: The address of a Dask scheduler.
        device: As for `train`.
        out: The directory for the runs, claims.csv, results.csv and report.html.

    Returns:
        The sweep, with its `claims` and `tables`.
    """
    if scale not in SCALES:
        raise SettingsError(f"scale should be one of {', '.join(SCALES)}, not {scale!r}.")
    if seeds is not None and seeds < 1:
        raise SettingsError(f"seeds should be 1 or more, not {seeds}.")
    study_names = list(dict.fromkeys(names or studies.NAMES))
    overrides = nest_assignments(to_plain_value(settings or {}).items())
    study_grids = _apply_overrides(_read_grids(study_names, scale, seeds), overrides)
    local_copies = {"mnist": mnist, "imdb": imdb}
    required = {grid.data: local_copies[grid.data] for grid in study_grids}
    sources, data_notes = resolve_sources(required, is_quick=scale == "quick")
    plan = create_plan(
        [g.model_copy(update={"data": sources[g.data]}) for g in study_grids if g.data in sources]
    )

    changed_keys = sorted(overrides.keys() - NEUTRAL_SETTINGS)
    is_authors_setup = scale != "quick" and not changed_keys
    _annotate_cells(plan, is_authors_setup)
    datasets = dict.fromkeys(cell.dataset for cell in plan.cells)
    notes = [SCALE_NOTES[scale], f"Data: {', '.join(datasets)}.", *data_notes]
    if changed_keys:
        notes.append(f"Changing {', '.join(changed_keys)} leaves the authors' set-up: no verdicts.")
    for note in notes:
        log.info("%s", note)

    default_name = "-".join(["reproduce", scale, *(study_names if names else [])])
    output_directory = Path(out or Path("runs", default_name)).expanduser()
    workers = Workers(jobs, dask, str(device))
    _log_estimate(plan, output_directory, workers)
    sweep = run_sweep(plan, output_directory, workers)
    sweep.claims = list(judge_claims(sweep, study_names, is_authors_setup))
    sweep.tables = list(build_tables(sweep, study_names))
    sweep.notes = [*notes, METHOD_NOTE]  # The runs' own warnings are of deliberate thresholds.
    sweep.save()
    report(sweep)
    return sweep


def _read_grids(names: Sequence[str], scale: str, seeds: int | None) -> list[Grid]:
    study_grids = []
    for name in names:
        for grid in map(SCALES[scale].shrink_grid, load_grids(studies.get_study_path(name))):
            update = {"name": f"{name}: {grid.name}", "seeds": seeds or grid.seeds}
            study_grids.append(grid.model_copy(update=update))
    return study_grids


def _apply_overrides(study_grids: list[Grid], overrides: dict[str, Any]) -> list[Grid]:
    """Give each grid the overrides that have an effect on it. Each must have one on some grid."""
    updated_grids = []
    unused_keys = set(overrides)
    for grid in study_grids:
        if varied := sorted(overrides.keys() & grid.vary.keys()):
            raise SettingsError(
                f"{varied[0]} cannot be set, since '{grid.name}' varies it. To edit a study, save "
                "the output of --print and run it with `fwdfwd sweep`."
            )
        recipe = recipes.load_recipe(grid.recipe)[DATA_KINDS[grid.data]]
        active_values = get_active_values(
            resolve_settings(recipe, grid.set | overrides, drop_inactive=True)
        )
        applied = {key: value for key, value in overrides.items() if key in active_values}
        unused_keys -= applied.keys()
        updated_grids.append(grid.model_copy(update={"set": grid.set | applied}))
    if unused_keys:
        raise SettingsError(f"{min(unused_keys)} has no effect on any run of these studies.")
    return updated_grids


def _annotate_cells(plan: Plan, is_authors_setup: bool) -> None:
    """Name each cell's data, and attach the authors' curve where the cell repeats their run."""
    names: dict[int, str] = {}
    for cell in plan.cells:
        if (job := plan.jobs.get(str(cell.runs[0].name))) is None:  # Its settings are invalid.
            continue
        if id(job.data) not in names:
            names[id(job.data)] = identify_dataset(job.data.read_inputs())
        cell.dataset = names[id(job.data)]
        if is_authors_setup and cell.dataset == "MNIST":
            cell.logged_curve = get_logged_curve(job)


def _log_estimate(plan: Plan, output_directory: Path, workers: Workers) -> None:
    outcomes = read_outcomes(plan, output_directory)
    process_count, thread_count = workers.allocate_cores(len(plan.jobs))
    pending = [job for name, job in plan.jobs.items() if name not in outcomes]
    device = "cpu" if workers.dask else workers.device
    seconds, byte_count = estimate_cost(pending, device, process_count, thread_count)
    duration = f"{timedelta(seconds=round(seconds))}{' on one core' if workers.dask else ''}"
    log.info("Estimated time: %s, and %.2f GB of disk.", duration, byte_count / 1e9)
