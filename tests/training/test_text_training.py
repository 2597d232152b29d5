"""Training on text, and predicting from it."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    copy_state,
    make_blobs,
    make_reviews,
    run_command,
    states_equal,
    train_small,
    train_text,
    train_until_step,
)

import fwdfwd
from fwdfwd import DataError, SettingsError, nn
from fwdfwd.config.validation import resolve_settings
from fwdfwd.kernels.sparse_rows import OuterProduct
from fwdfwd.methods import Batch, ModelSpec
from fwdfwd.methods.step_state import Progress
from fwdfwd.tasks import create_task
from fwdfwd.training.setup import build_method, get_model_spec

UNUSUAL_TEXTS = [
    "",
    "   ",
    "zzz qqq",
    "👍🏽",
    "é",
    "\ufeff",
    "<br />",
    None,
    "pos1word film2 " * 70_000,
]
WORD2VEC = {"dimensions": 32, "window": 10, "word2vec_epochs": 30}  # Few words need many epochs.


def make_sparse_rows(rows=9, columns=20):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)).sub(1).relu()
    matrix[2] = 0
    csr = matrix.nonzero()[:, 1].int(), matrix[matrix > 0], matrix.count_nonzero(1)
    return matrix, nn.SparseRows.from_counts(*csr)


def write_csv(name, header, *columns):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *zip(*columns, strict=True)])


def run_predict(*arguments):
    result = run_command("predict", *arguments)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_sparse_rows_behave_as_their_matrix():
    matrix, rows = make_sparse_rows()
    eye = torch.eye(20)
    indices = torch.tensor([8, 2, 0, 8])
    assert torch.equal(rows[indices] @ eye, matrix[indices])
    assert [(part @ eye).tolist() for part in rows.split(4)] == [
        p.tolist() for p in matrix.split(4)
    ]


@pytest.mark.parametrize("function_name", ["compute_closed_form", "compute_by_autograd"])
def test_an_embedding_has_the_gradient_of_a_dense_layer(function_name):
    def make_method(layer):
        settings = resolve_settings({"widths": [8], "sharpness": 4})
        spec = ModelSpec(20, create_task(range(3)), (20,))
        return build_method(settings, nn.EveryLayerNetwork([layer], 3), spec)

    matrix, rows = make_sparse_rows()
    targets = torch.eye(3).repeat(3, 1)
    dense = nn.LabelDense(20, 8, 3, normalise="none")
    embedding = nn.LabelDense(20, 8, 3, embedding=True)
    embedding.load_state_dict(dense.state_dict())
    expected = make_method(dense).compute_by_autograd(0, matrix, targets)
    with torch.no_grad():
        actual = getattr(make_method(embedding), function_name)(0, rows, targets)
    outer_product, bias_gradient = actual.gradients
    assert isinstance(outer_product, OuterProduct)
    weight_gradient = torch.zeros(20, 8)
    outer_product.add_to(weight_gradient, 1.0)
    actual = actual._replace(gradients=[weight_gradient, bias_gradient])
    torch.testing.assert_close(actual, expected)


def test_an_embedding_has_no_moments_and_updates_only_the_batchs_terms():
    run = train_text(epochs=1, widths=[8, 8])
    method = build_method(run.settings, run.model.network, get_model_spec(run.settings, run.model))
    weight = method.network.layers[0].weight
    rows = run.model.encoder(np.array(["pos1word film3", "neg2word"], object))
    unused = ~torch.isin(torch.arange(len(weight)), rows.columns)
    before = weight.detach().clone()
    batch = Batch(rows, torch.tensor([0, 1]))
    method.run_step(batch, Progress(0, 9))
    assert (weight == before).all(1).equal(unused)
    assert [t.shape for t in method.state_dict().values()].count(weight.shape) == 1


def test_later_layers_do_not_affect_the_embedding():
    first, second = (train_text(widths=[16, width], epochs=3).model.network for width in (8, 9))
    assert states_equal(copy_state(first.layers[0]), copy_state(second.layers[0]))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"recipe": "accurate"},
        {"weighting": "none", "widths": [300, 64, 64], "sharpness": 16},
        {"activation": "gelu"},
        {"recipe": "backprop", "vectors": "learned", "widths": [32], "epochs": 40},
        *(
            {"recipe": recipe, "widths": [64, 64], "epochs": 15, "batch_size": 16} | WORD2VEC
            for recipe in ("paper", "hinton", "pairwise", "backprop")
        ),
    ],
)
def test_every_recipe_learns_text_and_accepts_unusual_texts(overrides):
    texts, labels = make_reviews(400)
    run = train_text((texts + UNUSUAL_TEXTS, labels + ["pos"] * len(UNUSUAL_TEXTS)), **overrides)
    texts, labels = make_reviews(60, seed=1)
    assert run.evaluate((texts, labels)).error < 5
    predictions = fwdfwd.load(run.path, device="cpu").classify(UNUSUAL_TEXTS + texts)
    assert predictions.labels.tolist() == run.predict(UNUSUAL_TEXTS + texts).tolist()
    assert predictions.labels[len(UNUSUAL_TEXTS) - 1] == "pos"
    assert np.allclose(predictions.probabilities.sum(1), 1)
    assert np.allclose(predictions.probabilities[:3], run.predict_proba([""]), atol=1e-5)
    assert np.allclose(predictions.probabilities[-1], run.predict_proba(texts[-1:]), atol=1e-5)


def test_many_classes_of_short_texts_are_learned():
    classes = [f"c{n}x" for n in range(200)]
    assert train_text(make_reviews(4000, classes=classes)).summary.test_error < 5


def test_character_order_is_learned_in_a_script_without_spaces():
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    filler = ["".join(rng.choice(list("这部电影我们觉得"), 6)) for _ in y]
    texts = [f[:3] + ("好不", "不好")[label] + f[3:] for f, label in zip(filler, y, strict=True)]
    assert train_text((texts, y)).summary.test_error == 0


@pytest.mark.parametrize("vectors", ["learned", "word2vec"])
def test_test_and_validation_texts_change_no_feature_and_no_weight(vectors, monkeypatch):
    runs = []
    for seed in 1, 2:
        monkeypatch.setenv("FWDFWD_CACHE", f"cache{seed}")
        texts, labels = make_reviews(60, seed)
        texts = [f"{text} novel{seed}" for text in texts]
        write_csv("v.csv", ["text", "y"], texts[:30], np.roll(labels, seed)[:30])
        write_csv("t.csv", ["text", "y"], *make_reviews())
        test = texts[30:], np.roll(labels, seed)[30:]
        options = {"test": test, "validation": "v.csv", "vectors": vectors, "epochs": 2}
        runs.append(train_text("t.csv", target="y", **options))
    assert states_equal(*(copy_state(run.model) for run in runs))


def test_unlabelled_text_trains_word2vec():
    texts, labels = make_reviews()
    write_csv("t.csv", ["text", "y"], [*texts, "zebra"], [*labels, ""])
    run = train_text("t.csv", target="y", vectors="word2vec", epochs=1)
    assert run.model.encoder(np.array(["zebras"], object)).any()


def test_labels_match_in_any_letter_case():
    texts, labels = make_reviews(20, seed=1)
    assert train_text().evaluate((texts, [label.upper() for label in labels])).error == 0


@pytest.mark.parametrize("copies", [1, 3])
def test_shuffled_labels_give_chance_accuracy_even_if_texts_repeat(copies):
    texts, labels = make_reviews(1500)
    run = train_text(
        (texts * copies, np.random.default_rng(0).permutation(labels).tolist() * copies)
    )
    assert run.summary.test_error > 42
    assert run.predict_proba(make_reviews(50, seed=1)[0]).max(1).mean() < 0.65


@pytest.mark.parametrize("overrides", [{"widths": [16, 16]}, {"recipe": "paper", "widths": [16]}])
@pytest.mark.parametrize("step", [1, 9])
def test_a_resumed_text_run_equals_an_uninterrupted_one(overrides, step, monkeypatch):
    write_csv("t.csv", ["text", "y"], *make_reviews())
    overrides = {"target": "y", "epochs": 4, "batch_size": 16, **overrides}
    uninterrupted = train_text("t.csv", **overrides)
    directory = train_until_step(step, train_text, "t.csv", **overrides)
    monkeypatch.setenv("FWDFWD_CACHE", "elsewhere")
    assert states_equal(copy_state(uninterrupted.model), copy_state(fwdfwd.resume(directory).model))


def test_the_commands_work_on_a_table_of_texts():
    write_csv("t.csv", ["review", "stars"], *make_reviews(200, classes=("=1", "5 stars")))
    summary = json.loads(
        run_command("train", "t.csv", "--target", "stars", "--out", "run", "--json").stdout
    )
    evaluated = json.loads(run_command("evaluate", "run", "t.csv", "--json").stdout)
    assert (evaluated["rows"], evaluated["test_error"]) == (40, summary["test_error"])

    texts = ["1", "5 stars1word, really", ""]
    write_csv("new.csv", ["note", "REVIEW"], ["some other words"] * 3, texts)
    rows = run_predict("run", "new.csv", "--all-classes")
    run = fwdfwd.load("run")
    assert list(rows[0]) == ["prediction", "probability", "probability_5 stars", "probability_=1"]
    assert rows[1]["prediction"] == "5 stars"
    table = np.array([list(row.values())[1:] for row in rows], float)
    assert np.allclose(table[:, 1:], run.predict_proba(texts), atol=1e-5)
    assert np.array_equal(table[:, 0], table[:, 1:].max(1))
    assert run_predict("run", "--all-classes", *(f"--text={text}" for text in texts)) == rows

    write_csv("other.csv", ["id", "body"], range(3), texts)
    assert "no column 'review'" in run_command("predict", "run", "other.csv").stderr
    with_ids = [row | {"id": str(number)} for number, row in enumerate(rows)]
    assert run_predict("run", "other.csv", "--column", "body", "--all-classes") == with_ids
    write_csv("alone.csv", ["body"], texts)
    assert run_predict("run", "alone.csv", "--all-classes") == rows
    for arguments in [], ["a", "--text=b"]:
        assert run_command("predict", "run", *arguments).exit_code == 2


def test_predictions_for_files_name_them(tmp_path):
    (tmp_path / "new").mkdir()
    for name, text in {"b.txt": "pos1word", "a.txt": "neg1word"}.items():
        (tmp_path / "new" / name).write_text(text)
    run = train_text().path
    assert [(r["file"], r["prediction"]) for r in run_predict(run, "new")] == [
        ("a.txt", "neg"),
        ("b.txt", "pos"),
    ]
    assert run_predict(run, "new/b.txt")[0]["prediction"] == "pos"


def test_texts_can_be_in_any_container():
    run = train_text()
    texts = ["pos1word", "neg1word"]
    for container in tuple(texts), np.array(texts), np.array(texts, object)[:, None]:
        assert run.predict(container).tolist() == ["pos", "neg"]


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"noise": 0.1}, SettingsError, "noise has no effect: vectors is 'learned'"),
        ({"recipe": "paper", "ngrams": 2}, SettingsError, "ngrams has no effect"),
        ({"method": "two-pass"}, SettingsError, "vectors=word2vec"),
        ({"vectors": "glove"}, SettingsError, "learned, word2vec or a file"),
        ({"recipe": "augmented"}, SettingsError, "warp needs images"),
        ({"precision": "bfloat16"}, SettingsError, "float32"),
        ({"target": "y"}, DataError, "for tables"),
        ({"test": make_blobs()}, DataError, "test data is numbers, but the model takes text"),
        ({"data": (["a", 3], [0, 1])}, DataError, "row 1 is int"),
        ({"data": make_blobs(), "vectors": "word2vec"}, SettingsError, "only text takes it"),
    ],
)
def test_invalid_requests_are_rejected_before_anything_is_written(overrides, error, message):
    with pytest.raises(error, match=message):
        train_text(**overrides)
    assert not Path("runs").exists()


def test_inputs_of_the_wrong_kind_are_rejected():
    with pytest.raises(DataError, match="pass a list"):
        train_text(epochs=1).predict("a fine film " * 100)
    with pytest.raises(DataError, match="is text, but the model takes numbers"):
        train_small().predict(["a fine film"])
