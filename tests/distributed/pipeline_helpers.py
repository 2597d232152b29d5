"""The comparison of a pipelined run with a single-process run."""

from helpers import copy_state, states_equal
from safetensors.torch import load_file

TIMING_FIELDS = {"train_seconds", "samples_per_second"}


def assert_runs_identical(actual, expected):
    assert states_equal(_read_checkpoint(actual), _read_checkpoint(expected))
    assert states_equal(copy_state(actual.model), copy_state(expected.model))
    assert _get_records(actual) == _get_records(expected)


def _read_checkpoint(run):
    return load_file(run.path / "checkpoint.safetensors")


def _get_records(run):
    return [record.model_dump(exclude=TIMING_FIELDS) for record in (*run.history, run.summary)]
