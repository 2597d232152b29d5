"""`FFClassifier` on each kind of input, in streams, and inside scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_blobs
from input_factories import INPUT_FACTORIES, make_frame
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from table_helpers import KINDS

import fwdfwd
from fwdfwd import FFClassifier


def make_classifier(**options):
    return FFClassifier(**{"device": "cpu", "random_state": 0, **options})


def make_small_classifier(**options):
    """For tests that do not depend on the recipe's widths or its number of steps."""
    return make_classifier(**{"widths": [32, 32], "settings": {"min_steps": 50}, **options})


def make_overlapping_classes(rows, seed=0, fraction=0.5):
    """Two normal classes, whose true probabilities are known."""
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < fraction).astype(int)
    x = rng.normal(size=(rows, 3)) + np.outer(2 * y - 1, [0.8, 0, 0])
    return x, y, 1 / (1 + (1 - fraction) / fraction * np.exp(-1.6 * x[:, 0]))


@parametrize_with_checks(
    [
        FFClassifier(widths=[32, 16], epochs=3, batch_size=32),
        fwdfwd.FFRegressor(widths=[32], epochs=5, batch_size=32),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", INPUT_FACTORIES)
def test_each_kind_of_input_is_learned_saved_and_pickled(kind, tmp_path):
    model = make_small_classifier().fit(*INPUT_FACTORIES[kind](300))
    x, y = INPUT_FACTORIES[kind](60, 1)
    assert not list(tmp_path.iterdir())
    assert model.score(x, y) > 0.95
    assert model.transform(x).shape == (60, len(model.get_feature_names_out()))
    probabilities = model.predict_proba(x)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_proba(x), probabilities)
    model.save("run")
    np.testing.assert_allclose(fwdfwd.load("run").predict_proba(x), probabilities, atol=1e-4)


@pytest.mark.parametrize("kind", INPUT_FACTORIES)
def test_partial_fit_learns_each_kind_of_input(kind):
    model = make_small_classifier()
    x, y = INPUT_FACTORIES[kind](60, 99)
    for seed in range(25):
        model.partial_fit(*INPUT_FACTORIES[kind](100, seed), classes=np.unique(y))
    assert model.score(x, y) > 0.95


def test_stream_can_start_with_one_row_and_introduce_a_class_late():
    x, y = make_blobs(3000, (5,))
    model = make_classifier()
    order = np.r_[np.flatnonzero(y < 2)[:1000], np.arange(3000)]
    for rows in np.split(order, [1, 2, *range(50, 4000, 50)]):
        model.partial_fit(1e6 * x[rows], y[rows], classes=[0, 1, 2])
    assert model.score(1e6 * x, y) > 0.98
    with pytest.raises(ValueError, match=r"not in classes: \[7\]"):
        model.partial_fit(x[:1], [7])


def test_partial_fit_on_single_rows_keeps_the_accuracy_of_fit():
    x, y = datasets.load_digits(return_X_y=True)
    model = make_classifier().fit(x[:1200], y[:1200])
    initial_accuracy = model.score(x[1400:], y[1400:])
    for row in range(1200, 1400):
        model.partial_fit(x[row : row + 1], y[row : row + 1])
    assert model.score(x[1400:], y[1400:]) > initial_accuracy - 0.015


def test_stream_of_frames_can_start_with_single_rows():
    x, y = make_frame(150)
    model = make_classifier()
    for row in range(100):
        model.partial_fit(x[row : row + 1], y[row : row + 1], classes=["leave", "stay"])
    assert model.score(x[100:], y[100:]) > 0.9


@pytest.mark.parametrize("fraction", [0.02, 0.2])
def test_missing_value_sentinel_does_not_distort_scaling(fraction):
    rng = np.random.default_rng(0)
    x = rng.random((2000, 1))
    is_sentinel = rng.random(2000) < fraction
    model = make_classifier().fit(np.where(is_sentinel[:, None], -999, x), x[:, 0] > 0.5)
    assert model.score(x, x[:, 0] > 0.5) > 0.95


def test_activation_can_be_a_module_or_its_class():
    x, y = make_blobs(shape=(4,))
    for activation in torch.nn.PReLU(), torch.nn.PReLU:
        model = make_small_classifier(activation=activation).fit(x, y)
        assert (model.predict_proba(x).argmax(1) == y).mean() > 0.95


def test_estimator_works_in_pipelines_searches_and_cross_validation():
    x, y = make_frame(150)
    pipeline = make_pipeline(
        make_column_transformer(("passthrough", ["plan"])), make_small_classifier()
    )
    assert cross_val_score(pipeline, x, y, cv=2).min() == 1
    search = GridSearchCV(make_classifier(), {"widths": [[1], [64, 64]]}, cv=2)
    moons = datasets.make_moons(200, noise=0.1, random_state=0)
    assert search.fit(*moons).best_params_ == {"widths": [64, 64]}
    assert make_pipeline(make_classifier(), LogisticRegression()).fit(*moons).score(*moons) > 0.98


def test_frame_columns_are_matched_by_name():
    x, y = make_frame(200)
    model = make_small_classifier(epochs=1).fit(x, y)
    assert model.columns_ == KINDS | {"customer_id": "left out: an ID"}
    assert np.array_equal(model.predict_proba(x.iloc[:, ::-1]), model.predict_proba(x))


@pytest.mark.parametrize(
    "classes",
    [
        ["a", "A", ""],
        ["pos", "Pos", "pos."],
        [-1.0, 0.0, 5.0],
        np.array(["2024-01-01", "2024-02-01", "2023-03-01"], "M8[D]"),
        pd.Categorical(["low", "high", "mid"]),
        np.array([b"x", b"y", b"z"]),
    ],
)
def test_predictions_have_the_values_and_type_of_the_labels(classes):
    x, y = make_blobs(90, (4,))
    labels = [classes[index] for index in y] if isinstance(classes, list) else classes[y]
    assert list(make_small_classifier().fit(x, labels).predict(x)) == list(labels)


def test_probabilities_are_calibrated():
    x, _, true_probabilities = make_overlapping_classes(2000, 1)
    fitted = make_classifier(settings={"smoothing": 0.5}).fit(*make_overlapping_classes(8000)[:2])
    assert abs(fitted.predict_proba(x)[:, 1] - true_probabilities).mean() < 0.05


def test_class_weights_raise_the_recall_of_a_rare_class():
    x_train, y_train, _ = make_overlapping_classes(3000, fraction=0.05)
    x, y, _ = make_overlapping_classes(3000, seed=1, fraction=0.05)
    unweighted = make_classifier().fit(x_train, y_train).predict(x)
    assert recall_score(y, unweighted) < 0.35
    for class_weight in "balanced", {0: 1, 1: 19}:
        weighted = make_classifier(class_weight=class_weight).fit(x_train, y_train).predict(x)
        assert recall_score(y, weighted) > 0.65


def test_accuracy_is_robust_to_feature_scales_and_outliers():
    x, y = datasets.make_moons(600, noise=0.1, random_state=0)
    x = x * [1e-12, 1e3] + [0, 1.7e9]
    x[0] = 1e20
    assert make_classifier().fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.97


def test_many_classes_are_learned():
    x, y = datasets.make_blobs(2400, 16, centers=200, random_state=0)
    assert make_classifier().fit(x[:2000], y[:2000]).score(x[2000:], y[2000:]) > 0.95


def test_many_features_are_learned():
    x = np.random.default_rng(0).normal(size=(200, 20_000))
    y = np.arange(200) % 2
    x[:, :200] += y[:, None]
    assert make_classifier().fit(x[:100], y[:100]).score(x[100:], y[100:]) > 0.9


def test_fit_gives_the_same_model_as_train():
    x, y = make_blobs(shape=(6,))
    run = fwdfwd.train((x, y), test=make_blobs(9, (6,), seed=1), device="cpu", seed=3)
    model = make_classifier(random_state=3).fit(x, y)
    np.testing.assert_allclose(model.predict_proba(x), run.predict_proba(x), atol=1e-4)
