"""Temperature scaling, and the rows that recipes hold out for it."""

import numpy as np
import pytest
import torch
from helpers import CLASSIFIER_RECIPES

import fwdfwd
from fwdfwd import recipes
from fwdfwd.config.validation import resolve_settings
from fwdfwd.model.calibration import fit_scale
from fwdfwd.sweeps import plan
from fwdfwd.sweeps.grids import Grid

CALIBRATED_RECIPES = [
    name for name in CLASSIFIER_RECIPES if not name.startswith(("paper", "augmented"))
]


def sample_scores(row_count, scale, noise=0.0):
    """Return scores, and labels drawn from softmax(scale × scores) mixed with uniform noise."""
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(row_count, 4, generator=generator)
    probabilities = (1 - noise) * (scale * scores).softmax(1) + noise / 4
    return scores, torch.multinomial(probabilities, 1, generator=generator)[:, 0]


@pytest.mark.parametrize("training_scale", [0.01, 1, 16, 1000])
def test_true_scale_is_recovered_from_a_distant_training_scale(training_scale):
    scores, labels = sample_scores(5000, 3)
    assert fit_scale(scores, labels, torch.ones(5000), training_scale) == pytest.approx(3, rel=0.05)


def test_confidence_matches_accuracy_under_label_noise():
    scores, labels = sample_scores(20_000, 30, noise=0.3)
    scale = fit_scale(scores, labels, torch.ones(20_000), 1)
    accuracy = (scores.argmax(1) == labels).float().mean().item()
    assert (scale * scores).softmax(1).amax(1).mean() == pytest.approx(accuracy, abs=0.01)


@pytest.mark.parametrize("label", [0, 1])
def test_one_row_keeps_the_scale_near_the_training_scale(label):
    scale = fit_scale(torch.tensor([[0.1, 0]]), torch.tensor([label]), torch.ones(1), 16)
    assert 6 < scale < 40


def test_split_without_errors_does_not_imply_certainty():
    scale = fit_scale(torch.eye(2).repeat(499, 1), torch.arange(998) % 2, torch.ones(998), 7)
    assert torch.tensor([scale, 0]).softmax(0)[0] == pytest.approx(0.999, abs=1e-4)


def test_row_weights_set_the_confidence():
    labels = torch.arange(4000) % 2
    scores = torch.tensor([1.0, 0]).repeat(4000, 1)
    scale = fit_scale(scores, labels, 3.0 - 2 * labels, 1)
    assert torch.tensor([scale, 0]).softmax(0)[0] == pytest.approx(0.75, abs=0.002)


@pytest.mark.parametrize("recipe", CALIBRATED_RECIPES)
def test_recipes_hold_out_rows_for_every_kind_of_data(recipe):
    assert all(
        resolve_settings(values).validation for values in recipes.load_recipe(recipe).values()
    )


@pytest.mark.parametrize("recipe", recipes.NAMES)
def test_sweep_validation_fraction_is_independent_of_the_calibration_fraction(recipe):
    settings = plan.resolve_cell(Grid(data="digits", recipe=recipe), {}, "images").settings
    assert settings.validation == (0.05 if recipe == "fast" else 0.1)


def test_accurate_recipe_is_calibrated_on_a_noisy_table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 5))
    y = x[:, 0] + rng.normal(size=12_000) > 0
    # Heavy smoothing leaves the uncalibrated confidence over 10 points below the accuracy.
    options = {"widths": [32], "epochs": 4, "smoothing": 0.6, "device": "cpu"}
    run = fwdfwd.train((x[:8000], y[:8000]), recipe="accurate", **options)
    predictions = run.classify(x[8000:])
    accuracy = (run.predict(x[8000:]) == y[8000:]).mean()
    assert predictions.probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.03)
