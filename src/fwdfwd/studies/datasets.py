"""Locates and identifies the studies' data sets."""

from pathlib import Path

import numpy as np

from fwdfwd.data.inputs import Inputs
from fwdfwd.data.readers.downloads import fetch_dataset
from fwdfwd.data.readers.sources import Source
from fwdfwd.errors import DataError

# The paper's data sets, by their training rows of each class and their number of test rows.
PAPER_DATASETS = {
    ((5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949), 10_000): "MNIST",
    ((12_500, 12_500), 25_000): "IMDb",
}


def resolve_sources(
    local_copies: dict[str, Source], is_quick: bool
) -> tuple[dict[str, Source], list[str]]:
    """Choose the source of each data set.

    Args:
        local_copies: For each of "mnist" and "imdb" that is needed, the user's copy or None.
        is_quick: Whether to avoid downloads.

    Returns:
        The sources of the available data sets, and a note on each one that is skipped.
    """
    sources = {name: name if copy is None else copy for name, copy in local_copies.items()}
    is_missing = {name: copy is None for name, copy in local_copies.items()}
    if is_quick and is_missing.get("mnist"):
        sources["mnist"] = "digits"
    if is_missing.get("imdb"):
        try:
            if is_quick:
                raise DataError("It is not bundled.")
            fetch_dataset("imdb")
        except DataError as error:
            del sources["imdb"]
            reason = str(error).splitlines()[0].rstrip(":")
            return sources, [f"Skipped IMDb; --imdb takes a local copy. {reason}"]
    return sources, []


def identify_dataset(inputs: Inputs) -> str:
    """Return "MNIST" or "IMDb" if the row counts are theirs, otherwise the data's own name."""
    dataset = inputs.dataset
    class_counts = tuple(np.unique(dataset.main.labels, return_counts=True)[1].tolist())
    if name := PAPER_DATASETS.get((class_counts, len(dataset.test or ()))):
        return name
    name = Path(inputs.data_path or "arrays").name
    is_misleading = any(known.lower() in name.lower() for known in PAPER_DATASETS.values())
    return f"{name} (not the paper's data)" if is_misleading else name
