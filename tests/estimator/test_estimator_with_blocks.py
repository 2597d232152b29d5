"""`FFClassifier` with custom blocks and custom methods."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import copy_state, make_blobs, states_equal
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

import fwdfwd
from fwdfwd import FFClassifier
from fwdfwd.nn.components import get_custom_components

X, Y = make_blobs(120, (6,))


class Shift(nn.Module):
    """Its `repr` does not show `offset`, so all instances give their list the same name."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, inputs):
        return inputs + self.offset


class Float32Projection(nn.Module):
    def forward(self, inputs):
        return inputs @ torch.eye(6)


def make_blocks(input_shape=(6,), offset=0.0):
    first = nn.Sequential(nn.Linear(input_shape[0], 16), nn.BatchNorm1d(16), nn.Dropout(0.1))
    return [first, nn.Sequential(Shift(offset), nn.ReLU(), nn.Linear(16, 16))]


def make_classifier(blocks, **parameters):
    defaults = {"epochs": 3, "batch_size": 32, "device": "cpu", "random_state": 0}
    return FFClassifier(blocks=blocks, **defaults | parameters)


def test_scikit_learn_checks_pass():
    model = make_classifier(make_blocks, epochs=2, learning_rate=0.03, batch_size=64)
    results = check_estimator(model, on_fail=None, on_skip=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert results
    assert not failures


@pytest.mark.parametrize("method", ["blocks", "backprop"])
@pytest.mark.parametrize("is_function", [False, True])
def test_fit_gives_the_same_weights_as_train(method, is_function):
    blocks = make_blocks if is_function else make_blocks()
    options = {"epochs": 3, "batch_size": 32, "device": "cpu", "seed": 3, "method": method}
    run = fwdfwd.train((X, Y), test=make_blobs(9, (6,), seed=1), blocks=blocks, **options)
    model = make_classifier(blocks, random_state=3, settings={"method": method}).fit(X, Y)
    assert states_equal(model.model_.state_dict(), run.model.state_dict())
    np.testing.assert_allclose(model.predict_proba(X), run.predict_proba(X), atol=1e-5)


def test_default_recipe_depends_on_blocks():
    def get_saved_recipe(model):
        return model.fit(X, Y).save("run", overwrite=True).manifest.recipe

    assert get_saved_recipe(make_classifier(None)) == "tables"
    assert get_saved_recipe(make_classifier(make_blocks())) == "blocks"
    assert get_saved_recipe(make_classifier(None, settings={"blocks": make_blocks})) == "blocks"
    assert get_saved_recipe(make_classifier(make_blocks(), recipe="backprop")) == "backprop"


def test_fit_leaves_the_blocks_unchanged_and_a_clone_trains_the_same_weights():
    blocks = nn.Sequential(*make_blocks())
    expected_state = copy_state(blocks)
    model = make_classifier(blocks).fit(X, Y)
    assert model.blocks is blocks
    assert states_equal(copy_state(blocks), expected_state)
    assert states_equal(clone(model).fit(X, Y).model_.state_dict(), model.model_.state_dict())


def test_pickled_model_predicts_trains_and_saves_without_the_registry(monkeypatch):
    model = make_classifier(make_blocks()).partial_fit(X[:30], Y[:30], classes=[0, 1, 2])
    probabilities = model.predict_proba(X)
    content = pickle.dumps(model)
    expected = model.partial_fit(X[30:], Y[30:]).predict_proba(X)
    assert not np.array_equal(expected, probabilities)
    monkeypatch.delitem(get_custom_components(), model.settings_["blocks"])
    restored = pickle.loads(content)
    np.testing.assert_array_equal(restored.predict_proba(X), probabilities)
    np.testing.assert_array_equal(restored.partial_fit(X[30:], Y[30:]).predict_proba(X), expected)
    restored.save("run")
    run = fwdfwd.load("run", blocks=make_blocks())
    np.testing.assert_allclose(run.predict_proba(X), expected, atol=1e-5)


def test_model_is_independent_of_later_blocks_with_the_same_name():
    blocks = make_blocks()
    reference = make_classifier(copy.deepcopy(blocks))
    for rows in slice(30), slice(30, None):  # The second chunk rebuilds the network.
        reference.partial_fit(X[rows], Y[rows], classes=[0, 1, 2])
    expected = reference.predict_proba(X)

    model = make_classifier(blocks).partial_fit(X[:30], Y[:30], classes=[0, 1, 2])
    nn.init.zeros_(blocks[0][0].weight)
    other_blocks = nn.ModuleList(make_blocks(offset=5.0))
    name = model.settings_["blocks"]
    fwdfwd.register(other_blocks, name)
    np.testing.assert_array_equal(model.partial_fit(X[30:], Y[30:]).predict_proba(X), expected)
    np.testing.assert_allclose(model.save("run").predict_proba(X), expected, atol=1e-5)
    assert get_custom_components()[name] is other_blocks
    run = fwdfwd.load("run", blocks=make_blocks())
    np.testing.assert_allclose(run.predict_proba(X), expected, atol=1e-5)


def test_blocks_that_require_float32_predict_in_float32():
    model = make_classifier([Float32Projection()]).fit(X, Y)
    np.testing.assert_array_equal(model.predict_proba(X).argmax(1), model.predict(X))
    assert model.transform(X).shape == (len(X), len(model.get_feature_names_out()))
