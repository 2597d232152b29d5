"""The paper's studies: a sweep file for each, and its claims, judged from the runs."""

from pathlib import Path

from fwdfwd.errors import SettingsError

NAMES = ("table1", "threshold", "pyramid", "scheduler", "activations", "weights", "controls")


def get_study_path(study: str) -> Path:
    """Return the path of the sweep file of `study`."""
    if study not in NAMES:
        raise SettingsError(f"There is no study {study!r}. They are: {', '.join(NAMES)}.")
    return Path(__file__).with_name(f"{study}.toml")
