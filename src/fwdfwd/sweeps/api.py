"""`fwdfwd.sweep`."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fwdfwd import recipes
from fwdfwd.core.outputs import StrPath
from fwdfwd.data.readers.sources import Source
from fwdfwd.data.schema import ReadOptions
from fwdfwd.sweeps.grids import load_grids
from fwdfwd.sweeps.plan import create_plan
from fwdfwd.sweeps.results import Sweep
from fwdfwd.sweeps.running import Workers, run_sweep


def sweep(
    data: Source = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    *,
    file: StrPath | None = None,
    test: Source = None,
    recipe: recipes.Recipe | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    jobs: int | None = None,
    dask: str | None = None,
    device: str = "auto",
    out: StrPath | None = None,
    **overrides: Any,
) -> Sweep:
    """Train every combination of `vary` for each seed. Calling it again resumes the sweep.

    For example: `sweep("digits", {"sharpness": [4, 16]}, epochs=5)`.

    Args:
        data: As for `train`. The default is "digits".
        vary: The values to try for each setting. A value can be a custom component or method, or
            a list of blocks.
        file: A TOML sweep file. The other arguments take precedence over it.
        test: As for `train`.
        recipe: The default is "fast", or "blocks" if `blocks` is set or varied.
        settings: Overrides of the recipe, for every cell.
        seeds: The number of runs of each cell. The default is 3.
        jobs: The number of local processes.
        dask: The address of a Dask scheduler, to run on its workers.
        device: As for `train`.
        out: The output directory. The default is under ./runs, and is named by a digest.
        overrides: More settings, and the options of `train` that describe the data, such as
            `target`. If `blocks` is a list of modules, every seed starts from their weights.
    """
    arguments = {"data": data, "test": test, "recipe": recipe, "seeds": seeds, "vary": vary}
    arguments |= {
        key: overrides.pop(key) for key in ReadOptions.__annotations__ if key in overrides
    }
    plan = create_plan(load_grids(file, **arguments, set={**(settings or {}), **overrides}))
    if out is None:
        digest = hashlib.sha256(" ".join(plan.jobs).encode()).hexdigest()
        out = Path("runs", f"sweep-{digest[:8]}")
    return run_sweep(plan, Path(out).expanduser(), Workers(jobs, dask, str(device)))
