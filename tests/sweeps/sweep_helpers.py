"""Small sweeps, for the tests in this directory."""

import csv
from pathlib import Path

import fwdfwd

SMALL_SETTINGS = {"widths": [16, 16], "epochs": 2, "batch_size": 64}
SMALL_OPTIONS = ["--set", "widths=16,16", "--set", "epochs=2", "--device", "cpu"]


def run_small_sweep(vary, data="digits", settings=None, **options):
    defaults = {"seeds": 2, "jobs": 1, "device": "cpu"}
    return fwdfwd.sweep(
        data, vary, settings=SMALL_SETTINGS | (settings or {}), **defaults | options
    )


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
