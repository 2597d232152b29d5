"""Language models from end to end: training, scoring, generating, and the other commands."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SMALL_LANGUAGE_SETTINGS,
    copy_state,
    make_blobs,
    make_corpus,
    run_command,
    states_equal,
    train_language_model,
    train_small,
    train_until_step,
)

import fwdfwd
from fwdfwd.runs import language

TEXT = make_corpus()
VARIANTS = [
    {"dropout": 0.1, "ngram_dropout": 0.1},
    {"method": "backprop", "optimizer": "adam"},
    {"tokenizer": "subwords", "head": "goodness"},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("language")
    (directory / "book.txt").write_text(TEXT, "utf-8")
    settings = SMALL_LANGUAGE_SETTINGS | {"recipe": None, "epoch_tokens": 6000}
    return fwdfwd.train(directory / "book.txt", out=directory / "run", **settings)


def test_a_text_file_gets_a_language_model_that_learns_its_words(run):
    assert run.manifest.recipe == "lm"
    assert run.summary.test_loss < 0.7  # The text's entropy is 0.47, and its letters' is 2.8.
    assert set(run.generate_text(length=60, temperature=0).split()[:-1]) <= set(TEXT.split())


def test_loss_is_the_mean_over_windows_that_do_not_overlap(run):
    text = make_corpus(10, seed=1) + "ü"
    tokens = torch.from_numpy(run.model.encoder.encode_text(text)).long()
    with torch.no_grad():
        logits = torch.cat([run.model.compute_logits(w[None])[0] for w in tokens[:-1].split(16)])
    total = float(F.cross_entropy(logits, tokens[1:], reduction="sum"))
    evaluation = run.evaluate([text])
    assert (evaluation.tokens, evaluation.unknown_tokens) == (len(text) - 1, 1)
    assert evaluation.loss == pytest.approx(total / (len(text) - 1), rel=1e-5)
    expected_bits = total / math.log(2) + 8 * len("ü".encode())
    assert evaluation.bits_per_byte == pytest.approx(expected_bits / len(text[1:].encode()), 1e-5)
    assert run.evaluate([text], voters=[1]).loss == pytest.approx(evaluation.layer_losses[0])


def test_shorter_windows_give_a_higher_loss(run):
    assert run.evaluate(run.manifest.data, context_length=2).loss > run.summary.test_loss + 0.05
    with pytest.raises(fwdfwd.SettingsError, match="from 1 to the run's 16"):
        run.evaluate(run.manifest.data, context_length=17)


@pytest.mark.filterwarnings("ignore:.*bfloat16")
def test_bfloat16_gives_about_the_loss_of_float32():
    options = {"epochs": 1, "attention_span": 4}
    runs = [train_language_model(precision=name, **options) for name in ("float32", "bfloat16")]
    assert runs[1].summary.test_loss == pytest.approx(runs[0].summary.test_loss, rel=0.03)


def test_evaluate_uses_the_held_out_text_of_the_runs_own_data(run):
    result = run_command("evaluate", run.path, run.manifest.data, "--json")
    record = json.loads(result.stdout)
    for key in "test_loss", "test_bits_per_byte", "test_tokens", "validation_loss":
        assert record[key] == pytest.approx(getattr(run.summary, key))
    assert "windows of 16" in run_command("evaluate", run.path, run.manifest.data).stdout


def test_evaluate_warns_about_the_training_text():
    lines = [f"This is the line that has the number {n} in it." for n in range(60)]
    trained = train_language_model(lines[:50], test=lines[50:], epochs=1)
    for text in lines[:50], lines[10:20]:
        with pytest.warns(UserWarning, match="loss is too low"):
            trained.evaluate(text)


def test_a_text_of_short_lines_trains():
    assert train_language_model(["Anna", "Bob"] * 200, epochs=1).summary.test_loss < 2.3


def test_a_sweep_ranks_tokenizers_by_bits_per_byte():
    settings = SMALL_LANGUAGE_SETTINGS | {"epochs": 1}
    vary = {"tokenizer": ["characters", "subwords"]}
    rows = fwdfwd.sweep([TEXT], vary, seeds=1, jobs=1, **settings).rows()
    assert rows[0]["validation_bits_per_byte"] < rows[1]["validation_bits_per_byte"]
    assert rows[0]["validation_loss"] > rows[1]["validation_loss"]


def test_a_large_test_split_is_sampled(monkeypatch):
    monkeypatch.setattr(language, "MAX_SUMMARY_BYTES", 320)
    assert 150 < train_language_model(epochs=1).summary.test_tokens < 330


@pytest.mark.parametrize("prompt", ["a", TEXT[:300]], ids=["short", "long"])
@pytest.mark.parametrize("block_count", [1, 3])
def test_the_cache_gives_the_same_text_as_recomputing(run, prompt, block_count):
    tokenizer = run.model.encoder
    voters = [1] if block_count == 1 else None
    expected = prompt
    with torch.no_grad():
        for _ in range(40):
            tokens = torch.from_numpy(tokenizer.encode_text(expected)).long()
            token = run.model(tokens[None], voters=voters)[0, -1].argmax()
            expected += tokenizer.token_bytes[token].decode()
    assert run.generate_text(prompt, length=40, temperature=0, block_count=block_count) == expected
    assert run.generate_text(prompt, length=40, top_k=1, block_count=block_count) == expected


def test_samples_follow_the_models_probabilities(run):
    tokens = torch.from_numpy(run.model.encoder.encode_text("golf ")).long()
    with torch.no_grad():
        expected = (run.model.compute_logits(tokens[None])[0, -1, 1:] / 2).softmax(0)
    samples = [run.generate_text("golf ", length=1, temperature=2, seed=n) for n in range(300)]
    sampled_tokens = run.model.encoder.encode_text("".join(text[-1] for text in samples))
    frequencies = np.bincount(sampled_tokens, minlength=1 + len(expected))[1:] / 300
    np.testing.assert_allclose(frequencies, expected, atol=0.06)


def test_the_command_prints_the_text_of_the_function(run):
    options = "--prompt", "golf", "--length", 50, "--seed", 3, "--temperature", 1.5, "--top-k", 5
    expected = run.generate_text("golf", length=50, seed=3, temperature=1.5, top_k=5)
    assert run_command("generate", run.path, *options).stdout == expected
    assert len(expected) == 54
    assert run.generate_text(length=80) != run.generate_text(length=80)


def test_a_prompt_with_unseen_characters_is_continued(run):
    result = run_command("generate", run.path, "--prompt", "☃ bra", "--temperature", 0)
    assert result.stdout.startswith("☃ bravo")
    assert "'☃'" in result.stderr
    assert len(run.generate_text("☃", length=5)) == 6


def test_control_characters_are_escaped_on_standard_output():
    trained = train_language_model(["\x1b[2J\x07\x9b\u202e" * 100], epochs=1)
    assert "\x1b" in trained.generate_text(length=100, seed=0)
    stdout = run_command("generate", trained.path, "--length", 100, "--seed", 0).stdout
    assert stdout.isprintable()
    assert r"\x1b" in stdout


@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
def test_a_resumed_run_equals_an_uninterrupted_one(overrides, monkeypatch):
    monkeypatch.setattr("fwdfwd.nn.token_heads.MAX_EXACT_VOCABULARY", 100)
    expected = train_language_model(**overrides)
    for step in 2, 10:  # Before the first checkpoint, and after it.
        directory = train_until_step(step, train_language_model, overwrite=True, **overrides)
        resumed = fwdfwd.resume(directory, data=[TEXT])
        assert states_equal(copy_state(resumed.model), copy_state(expected.model))
        assert resumed.summary.test_loss == expected.summary.test_loss
    text = fwdfwd.load(directory).generate_text("é", length=30, seed=0)
    assert text == expected.generate_text("é", length=30, seed=0)


def test_two_processes_give_the_weights_of_one():
    runs = [train_language_model(processes=count, dropout=0.1) for count in (1, 2)]
    assert states_equal(*(copy_state(run.model) for run in runs))
    assert runs[0].summary.test_loss == runs[1].summary.test_loss
    assert len({run.generate_text(length=30, seed=0) for run in runs}) == 1


def test_a_sweep_ranks_by_loss_and_its_report_has_samples():
    Path("book.txt").write_text(TEXT.replace("golf", "<b>"), "utf-8")
    settings = SMALL_LANGUAGE_SETTINGS | {"recipe": None, "epoch_tokens": 4000}
    sweep = fwdfwd.sweep("book.txt", {"learning_rate": [1e-5, 0.02]}, seeds=1, jobs=1, **settings)
    assert sweep.best.values == {"learning_rate": 0.02}
    with (sweep.path / "results.csv").open() as file:
        best_row = next(csv.DictReader(file))
    assert float(best_row["test_loss"]) == round(sweep.best.runs[0].summary.test_loss, 4)
    page = fwdfwd.report(sweep).read_text("utf-8")
    for expected in "Validation loss (nats per token)", "Loss by block", "Samples", "&lt;b&gt;":
        assert expected in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--length", -1], "length must be"),
        (["generate", "--temperature", "nan"], "temperature must be"),
        (["generate", "--top-k", 0], "top_k must be"),
        (["generate", "--block-count", 4], "has 3 blocks"),
        (["predict", "--text", "alpha"], "fwdfwd generate"),
        (["embed", "--text", "alpha"], "fwdfwd generate"),
        (["export", "model.onnx"], "cannot be exported"),
        (["evaluate", "book.txt", "--early-exit"], "early_exit has no effect"),
    ],
)
def test_an_invalid_request_is_explained(run, arguments, message):
    result = run_command(arguments[0], run.path, *arguments[1:])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": ["too short"]}, "needs more than context_length"),
        ({"test": ["a"]}, "test text"),
        ({"widths": [16, 32]}, "equal widths"),
        ({"widths": [18]}, "multiple of 4"),
        ({"noise": 0.1}, "noise has no effect"),
        ({"head": "mlp"}, "linear or goodness"),
        ({"learning_rate": "auto"}, "cannot be auto"),
        ({"target": "label"}, "for tables"),
    ],
    ids=str,
)
def test_invalid_training_is_rejected_before_anything_is_written(options, message):
    with pytest.raises(fwdfwd.FwdFwdError, match=message):
        train_language_model(**options)
    assert not Path("runs").exists()


def test_classifiers_and_language_models_are_not_confused():
    with pytest.raises(fwdfwd.SettingsError, match="not a language model"):
        train_small().generate_text()
    with pytest.raises(fwdfwd.SettingsError, match="A language model needs"):
        fwdfwd.FFClassifier(recipe="lm").fit(*make_blobs())
    with pytest.raises(fwdfwd.SettingsError, match="A language model needs"):
        fwdfwd.train([TEXT], recipe="lm", method="two-pass")
