import csv
import io
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    SMALL_SETTINGS,
    copy_state,
    make_blobs,
    make_reviews,
    run_command,
    states_equal,
    train_small,
    train_until_step,
)
from PIL import Image
from scipy import sparse
from sklearn.datasets import load_iris
from table_helpers import make_customers

import fwdfwd
from fwdfwd import DataError, SettingsError, nn
from fwdfwd.methods import unsupervised


def train_unsupervised(data, **overrides):
    return train_small(data, recipe="unsupervised", **overrides)


def make_estimator():
    return fwdfwd.FFClassifier(
        "unsupervised", settings=SMALL_SETTINGS, device="cpu", random_state=0
    )


def run_onnx(path, x):
    return onnxruntime.InferenceSession(str(path)).run(None, {"input": x})[0]


def copy_feature_state(model):
    return copy_state(model.network.layers) | copy_state(model.features)


@pytest.mark.parametrize("negatives", ["hybrid", "self-contrast"])
def test_no_label_reaches_a_layer(negatives, short_readout):
    x, y = make_blobs()
    test = make_blobs(30, seed=1)
    labellings = y, np.roll(y, 1) > 0, None, np.where(np.arange(300) < 30, y, -1)
    # The validation split is stratified, so it would depend on the labels.
    options = {"test": test, "negatives": negatives, "class_weight": "balanced", "validation": 0}
    first, *others = (
        train_unsupervised((x, partial_labels), **options) for partial_labels in labellings
    )
    assert all(
        states_equal(copy_feature_state(first.model), copy_feature_state(run.model))
        for run in others
    )


@pytest.mark.parametrize("negatives", ["hybrid", "self-contrast"])
def test_layers_learn_to_distinguish_rows_from_their_mixtures(negatives):
    run = train_unsupervised(
        make_blobs(shape=(8, 8))[0], negatives=negatives, epochs=25, learning_rate=0.01
    )
    assert (np.array(run.history[-1].losses) < 0.7 * np.array(run.history[0].losses)).all()


def test_a_hybrid_is_large_patches_of_two_images_in_every_channel():
    x = torch.arange(50.0)[:, None].expand(-1, 28 * 28 * 3)
    hybrids = nn.hybrid_negatives(x, nn.ImageShape(28, 28, 3), torch.Generator().manual_seed(0))
    is_original = (hybrids == x).view(50, 28, 28, 3).float()
    assert ((hybrids == x) | (hybrids == x.roll(1, 0))).all()
    assert is_original.mean() == pytest.approx(0.5, abs=0.05)
    assert not is_original.diff(dim=3).any()
    assert 0.05 < is_original.diff(dim=2).abs().mean() < 0.2  # Random bits would give 0.5.


@pytest.mark.parametrize(
    "x",
    [
        make_blobs()[0],
        sparse.csr_array(make_blobs(shape=(6,))[0]),
        make_customers(),
        make_reviews()[0],
    ],
    ids=["images", "sparse", "table", "text"],
)
def test_data_with_no_labels_gives_features_and_no_predictions(x):
    trained = train_unsupervised(x)
    run = fwdfwd.load(trained.path, device="cpu")
    model = make_estimator()
    assert (run.summary.test_error, len(run.classes)) == (None, 0)
    assert run.transform(x).shape == (np.shape(x)[0], 64)
    assert np.allclose(model.fit_transform(x), run.transform(x), atol=1e-3)
    for function in run.predict, run.predict_proba, run.scores, run.evaluate, model.predict:
        with pytest.raises(DataError, match="trained without labels"):
            function(x)


@pytest.mark.parametrize("missing_value", [-1, None, np.nan])
def test_a_few_labels_fit_a_readout(missing_value, monkeypatch):
    monkeypatch.setattr(unsupervised, "MIN_REFIT_STEPS", 40)
    x, y = make_blobs()
    test = make_blobs(60, seed=1)
    partial_labels = [
        label if row % 25 == 0 else missing_value for row, label in enumerate(y.tolist())
    ]
    run = train_unsupervised((x, partial_labels), test=test, class_weight="balanced")
    assert run.summary.splits == {"train": 12, "unlabelled": 288, "test": 60}
    assert (run.classes.tolist(), run.summary.test_error) == ([0, 1, 2], 0)
    model = make_estimator().set_params(class_weight="balanced").fit(x, partial_labels)
    assert states_equal(copy_state(model.model_), copy_state(run.model))
    assert model.score(x, partial_labels) == 1


def test_minus_one_beside_one_other_value_is_a_class_and_beside_0_and_1_gets_a_warning(
    short_readout,
):
    x, y = make_blobs()
    assert train_unsupervised((x, np.where(y, 1, -1))).classes.tolist() == [-1, 1]
    with pytest.warns(UserWarning, match="-1 count as unlabelled"):
        assert train_unsupervised((x, y - 1)).classes.tolist() == [0, 1]


def test_no_row_of_a_table_has_only_inactive_units():
    x = load_iris().data
    features = fwdfwd.FFClassifier("unsupervised", random_state=0).fit_transform(x)
    assert np.allclose(np.square(features).mean(1), 1)


def test_a_stream_may_mix_labelled_and_unlabelled_chunks():
    model = make_estimator().set_params(learning_rate=1e-3)
    for seed in range(12):
        x, y = make_blobs(seed=seed)
        model.partial_fit(x, y if seed % 2 else None, classes=[0, 1, 2])
    assert model.score(*make_blobs(seed=99)) > 0.95
    assert make_estimator().partial_fit(x).partial_fit(x).transform(x).shape == (300, 64)


@pytest.mark.parametrize("missing_value", ["", "-1"])
def test_a_table_with_blank_labels_trains_resumes_sweeps_and_embeds_every_row(
    missing_value, short_readout
):
    table = make_customers()
    table.assign(churn=table.churn.where(np.arange(240) % 8 < 3, missing_value)).to_csv(
        "t.csv", index=False
    )
    uninterrupted = train_unsupervised("t.csv", target="churn")
    assert uninterrupted.summary.splits["unlabelled"] == 150
    directory = train_until_step(9, train_unsupervised, "t.csv", target="churn")
    assert states_equal(copy_state(fwdfwd.resume(directory).model), copy_state(uninterrupted.model))
    sweep = fwdfwd.sweep(
        "t.csv",
        {"sharpness": [4]},
        target="churn",
        recipe="unsupervised",
        seeds=1,
        jobs=1,
        **SMALL_SETTINGS,
    )
    assert sweep.cells[0].runs[0].summary.splits["unlabelled"] == 150
    header, *rows = csv.reader(
        io.StringIO(run_command("embed", uninterrupted.path, "t.csv").stdout)
    )
    assert header[:64] == [f"feature_{n}" for n in range(1, 65)]
    assert np.allclose(
        np.array(rows)[:, :64].astype(float), uninterrupted.transform("t.csv"), atol=1e-4
    )


@pytest.mark.parametrize("directories", [[""], ["all"], ["unlabelled"], ["a", "b", "unlabelled"]])
def test_every_image_in_a_directory_is_embedded(directories, short_readout):
    for number, image in enumerate(np.random.default_rng(0).integers(255, size=(20, 6, 6))):
        directory = Path("photos", directories[number % len(directories)])
        directory.mkdir(exist_ok=True, parents=True)
        Image.fromarray(image.astype(np.uint8)).save(directory / f"={number}.png")
    options = "--set=widths=8", "--set=epochs=1", "--out=run"
    assert (
        "fwdfwd embed run"
        in run_command("train", "photos", "--recipe=unsupervised", *options).stdout
    )
    rows = list(csv.DictReader(io.StringIO(run_command("embed", "run", "photos").stdout)))
    assert len({row["file"] for row in rows}) == 20
    assert not any(row["file"].startswith("=") for row in rows)


def test_features_go_to_a_new_file_to_onnx_and_a_report_is_written():
    x, _ = make_blobs()
    np.savez("d.npz", x_train=x, x_test=x[:7])
    run = train_unsupervised("d.npz")
    assert run_command("embed", run.path, "d.npz", "--split=train", "--out=f.npy").exit_code == 0
    assert np.array_equal(np.load("f.npy"), run.transform(x))
    assert "exists already" in run_command("embed", run.path, "d.npz", "--out=f.npy").stderr
    assert "It has: train, test" in run_command("embed", run.path, "d.npz", "--split=val").stderr
    assert len(run.transform("d.npz")) == 7
    assert np.allclose(run_onnx(fwdfwd.export(run, "f.onnx"), x), run.transform(x), atol=1e-3)
    titles = re.findall(r"<h3>(.*?)</h3>", fwdfwd.report(run).read_text("utf-8"))
    assert {"Receptive fields", "Goodness"} <= set(titles)


def test_a_labelled_run_exports_its_features_on_request():
    run = train_small(recipe="conv")
    x, _ = make_blobs(5)
    features = run_onnx(fwdfwd.export(run, "f.onnx", features=True), x)
    assert np.allclose(features, run.transform(x), atol=1e-3)


def test_a_custom_sampler_of_negatives_takes_the_rows(short_readout):
    assert (
        train_unsupervised(make_blobs(), negatives=lambda x: x.flip(1), epochs=4).summary.test_error
        < 5
    )
    with pytest.raises(SettingsError, match="must keep the rows' shape"):
        train_unsupervised(make_blobs(), negatives=lambda x: x[1:])


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (make_blobs(shape=(5,)), {"negatives": "hybrid"}, "negatives=hybrid needs images"),
        (make_blobs(), {"negatives": "hard"}, "takes hybrid or self-contrast"),
        (make_blobs(), {"select": 3}, "select has no effect"),
        (make_blobs(), {"epochs": "auto"}, "cannot be auto, which needs labels"),
        (make_reviews(), {"vectors": "learned"}, "needs dense inputs"),
    ],
)
def test_invalid_settings_are_rejected(data, overrides, message):
    with pytest.raises(SettingsError, match=message):
        train_unsupervised(data, **overrides)
