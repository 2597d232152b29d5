"""The sizes at which the studies run. Their files give the full one."""

from dataclasses import dataclass, field
from typing import Any

from fwdfwd import recipes
from fwdfwd.sweeps.grids import Grid


@dataclass(frozen=True)
class Scale:
    """Limits on a study's grids.

    Attributes:
        max_epochs: The maximum epochs of a run, or None for the authors' lengths.
        width: The width of every layer, or None for the authors' 2,000.
        seeds: The number of runs of each cell, or None for that in the study's file.
        overrides: Further settings for every run.
    """

    max_epochs: int | None = None
    width: int | None = None
    seeds: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    def shrink_grid(self, grid: Grid) -> Grid:
        """Return a copy of `grid` within these limits."""
        overrides = grid.set | self.overrides
        if self.max_epochs:
            overrides["epochs"] = min(self.max_epochs, overrides["epochs"])
        if self.width:
            depth = len(recipes.load_recipe(grid.recipe)["images"]["widths"])
            overrides["widths"] = [self.width] * depth
        return grid.model_copy(update={"seeds": self.seeds or grid.seeds, "set": overrides})


SCALES = {
    "quick": Scale(max_epochs=4, width=48, seeds=1, overrides={"batch_size": 64}),
    "standard": Scale(max_epochs=12),
    "full": Scale(),
}
