"""Early exit and int8 products, against full float32 inference."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import METHOD_NAMES, make_blobs, run_command, train_small

import fwdfwd
from fwdfwd.data.dataset import Split
from fwdfwd.model.calibration import Exit
from fwdfwd.model.early_exit import compute_early_exit_logits
from fwdfwd.model.model import Chunking


def make_shells(row_count, seed):
    """Return 3-D points whose class depends on their norm."""
    rows = np.random.default_rng(seed).normal(size=(row_count, 3)).astype(np.float32)
    return rows, np.digitize(np.linalg.norm(rows, axis=1), [1.2, 1.9])


# The pairwise recipe runs a layer once for each of the 3 labels.
@pytest.mark.parametrize(("recipe", "max_passes"), [("fast", 0.6), ("pairwise", 0.9 * 3)])
def test_early_exit_skips_later_layers_and_keeps_the_predictions(recipe, max_passes):
    settings = {"widths": [32, 32, 32], "epochs": 6, "batch_size": 128, "validation": 0.4}
    run_directory = train_small(make_shells(8000, 0), recipe=recipe, **settings).path
    run = fwdfwd.load(run_directory, device="cpu")
    rows, _ = make_shells(5000, 1)
    expected = run.predict(rows, inference="goodness")
    last_layer = run.model.network.layers[-1]
    last_layer.project = Mock(wraps=last_layer.project)
    assert (run.predict(rows, inference="goodness", early_exit=True) != expected).mean() < 0.003
    projected_count = sum(len(call.args[0]) for call in last_layer.project.call_args_list)
    assert 0 < projected_count < len(rows) * max_passes


def test_a_row_exits_at_the_first_layer_that_exceeds_its_margin():
    model = train_small(make_shells(2000, 0), widths=[16, 16, 16], voters="all").model
    inputs = next(model.iterate_chunks(Split(make_shells(200, 1)[0]), Chunking("goodness")))
    with torch.no_grad():
        layer_scores = model.network.compute_layer_scores(inputs)
        mean_scores = layer_scores.cumsum(0) / torch.arange(1, 4)[:, None, None]
        margins = -mean_scores.topk(2).values.diff()[..., 0]
        thresholds = margins[0].quantile(0.6), margins[1].quantile(0.3)
        exits = [Exit(float(threshold), 1.0) for threshold in thresholds]
        actual = compute_early_exit_logits(model.network, inputs, exits, 1.0)
    later_indices = torch.where(margins[1] > thresholds[1], 1, 2)
    exit_indices = torch.where(margins[0] > thresholds[0], 0, later_indices)
    assert set(exit_indices.tolist()) == {0, 1, 2}
    torch.testing.assert_close(actual, mean_scores[exit_indices, torch.arange(200)])


def test_early_exit_requires_validation_rows_and_goodness():
    rows, _ = make_blobs()
    with pytest.raises(fwdfwd.SettingsError, match="validation"):
        train_small(validation=0).predict(rows, early_exit=True)
    with pytest.raises(fwdfwd.SettingsError, match="inference by goodness"):
        train_small(recipe="paper").predict(rows, early_exit=True)


@pytest.mark.filterwarnings("ignore:.*VNNI")
@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name != "blocks"])
def test_int8_is_close_to_float32_and_independent_of_the_batch(method, short_readout):
    run = train_small(method=method, widths=[64, 48, 32], epochs=5)
    quantised_run = fwdfwd.load(run.path, int8=True)
    rows, _ = make_blobs(60, seed=1)
    for mode in run.model.network.modes:
        expected = run.scores(rows, inference=mode)
        actual = quantised_run.scores(rows, inference=mode)
        assert 0 < abs(actual - expected).max() < 0.03 * abs(expected).max()
        assert np.allclose(quantised_run.scores(rows[:1], inference=mode), actual[:1], atol=2e-3)
    np.savez("new.npz", x=rows)
    lines = run_command("predict", run.path, "new.npz", "--int8").stdout.splitlines()[1:]
    assert [line.split(",")[0] for line in lines] == run.predict(rows).astype(str).tolist()


@pytest.mark.parametrize("settings", [{"widths": [8]}, {"method": "blocks"}])
def test_int8_is_rejected_without_a_layer_to_quantise(settings):
    with pytest.raises(fwdfwd.SettingsError, match="dense layers after the first"):
        fwdfwd.load(train_small(**settings).path, int8=True)
