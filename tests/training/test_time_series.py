"""Causal blocks as classifiers of time series."""

import numpy as np
import pytest
import torch
from helpers import make_blobs

import fwdfwd

SETTINGS = {"recipe": "sequence", "widths": [16, 16], "context_length": 8, "device": "cpu"}


def make_waves(row_count, seed):
    """The frequency gives the class. Phases are random, and the channels' units differ."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    angles = (0.3 + 0.4 * y)[:, None, None] * np.arange(21)[:, None]
    return np.sin(angles + rng.uniform(0, 7, (row_count, 1, 2))) * [1, 500] + [0, 9000], y


@pytest.mark.parametrize("method", ["blocks", "backprop"])
def test_series_are_classified_whatever_their_phase_and_units(method):
    x, y = make_waves(200, seed=0)
    run = fwdfwd.train((x, y), test=make_waves(60, seed=1), method=method, epochs=8, **SETTINGS)
    assert fwdfwd.load(run.path).evaluate(make_waves(60, seed=1)).error < 5
    scales = run.model.features.scale.view(21, 2)
    torch.testing.assert_close(scales, torch.tensor([0.707, 354]).expand(21, 2), rtol=0.02, atol=0)
    with pytest.raises(fwdfwd.DataError, match="Reorder its axes"):
        run.predict(x.swapaxes(1, 2))


def test_rows_with_three_axes_are_rejected():
    with pytest.raises(fwdfwd.SettingsError, match=r"\(rows, steps, channels\)"):
        fwdfwd.train(make_blobs(shape=(4, 4, 3)), **SETTINGS)
