"""Removes directories, which can name a user or a customer, from what a report shows."""

import re
from pathlib import Path

from fwdfwd.reports.inspection import get_distinct_names
from fwdfwd.sweeps.results import Sweep

PATH_SETTINGS = "recipe", "validation", "vectors"
# From the root of an absolute path to its last separator. Inner names may contain spaces.
DIRECTORY_PATTERN = re.compile(r"(?<![\w.)])(?:[A-Za-z]:|~)?[/\\](?:[^/\\\s:][^/\\\n:]*[/\\])+")


def redact_paths(sweep: Sweep) -> Sweep:
    """Return a copy whose varied values, errors and notes have file names instead of paths."""
    sweep = sweep.model_copy(deep=True)
    for key in PATH_SETTINGS:
        cells = [cell for cell in sweep.cells if isinstance(cell.values.get(key), str)]
        names = get_distinct_names([Path(cell.values[key]) for cell in cells])
        for cell, name in zip(cells, names, strict=True):
            cell.values[key] = name
    for cell in sweep.cells:
        for run in cell.runs:
            run.error = run.error and DIRECTORY_PATTERN.sub("", run.error)
    sweep.notes = [DIRECTORY_PATTERN.sub("", note) for note in sweep.notes]
    return sweep
