"""The specification of a sweep: files, options, and their validation."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, run_command
from hypothesis import given
from hypothesis import strategies as st
from sweep_helpers import read_csv, run_small_sweep

import fwdfwd
from fwdfwd import DataError, SettingsError
from fwdfwd.cli.parsing import parse_variations
from fwdfwd.sweeps.results import format_value


def test_options_override_a_sweep_file(tmp_path):
    (tmp_path / "study").mkdir()
    np.savez("study/d.npz", **dict(zip("xy", make_blobs(), strict=True)))
    Path("study/s.toml").write_text(
        """
        data = "d.npz"
        recipe = "paper"
        seeds = 1
        set = { widths = [8], epochs = 9 }
        vary.sharpness = ["width", 4]

        [[grid]]
        name = "=growing"
        vary.threshold_schedule.to = [2, 3]

        [[grid]]
        set.sharpness = 2
        """
    )
    result = run_command(
        "sweep", "study/s.toml", "--set", "epochs=1", "--jobs", 1, "--out", "s", "--json"
    )
    assert [cell["grid"] for cell in json.loads(result.stdout)["cells"]] == ["=growing"] * 4 + [
        "grid 2"
    ]
    assert read_csv("s/results.csv")[0]["grid"] == "'=growing"
    result = fwdfwd.Sweep.load("s")
    first, last = (fwdfwd.load(result.folder(result.cells[n].runs[0])).settings for n in (1, -1))
    assert (first.epochs, first.threshold_schedule.to, first.sharpness, last.sharpness) == (
        1,
        3,
        "width",
        2,
    )


@pytest.mark.parametrize(
    ("vary", "options", "error", "message"),
    [
        ({"epoch": [1, 2]}, {}, SettingsError, "Did you mean 'epochs'"),
        ({"activation": ["relu", "rleu"]}, {}, SettingsError, "should be one of relu"),
        ({"threshold": [1, 2]}, {}, SettingsError, "threshold has no effect"),
        ({"epochs": []}, {}, SettingsError, "needs a list"),
        ({"seed": [1, 2]}, {}, SettingsError, "seed cannot vary"),
        ({"epochs": 3}, {}, SettingsError, "needs a list"),
        ({}, {"settings": {"validation": 0}}, SettingsError, "ranks on validation"),
        ({}, {"seeds": 0}, SettingsError, "seeds"),
        ({}, {"seeds": 10**9}, SettingsError, "the limit is"),
        ({}, {"jobs": 0}, SettingsError, "jobs must be"),
        ({}, {"device": "tpu"}, SettingsError, "not available"),
        ({}, {"data": make_blobs(3)}, DataError, "too few rows"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(vary, options, error, message):
    with pytest.raises(error, match=message):
        run_small_sweep(vary, **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("argument", ["widths=64,64", "learning_rate=[0.001,0.01]"])
def test_an_ambiguous_list_is_rejected(argument):
    with pytest.raises(SettingsError, match="brackets"):
        parse_variations([argument])


NUMBERS = st.integers(0, 99) | st.sampled_from([0.5, 1e-3, 2.5e-7])
VALUES = (
    NUMBERS
    | st.booleans()
    | st.sampled_from(["width", "leaky-relu"])
    | st.lists(NUMBERS, min_size=1, max_size=3)
    | st.fixed_dictionaries({"to": NUMBERS, "shape": st.just("cosine")})
)


@given(
    st.lists(VALUES, min_size=2, max_size=4, unique_by=format_value), st.sampled_from([",", ", "])
)
def test_formatted_values_parse_to_themselves(values, separator):
    assert parse_variations([f"key={separator.join(map(format_value, values))}"]) == {"key": values}
