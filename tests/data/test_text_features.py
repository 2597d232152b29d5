"""Tokenization, n-gram features, word vectors and their cache."""

import gzip
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import copy_state, make_reviews, run_python, states_equal, train_text
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

import fwdfwd
from fwdfwd import DataError
from fwdfwd.data import cache, progress
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.text import encoder
from fwdfwd.data.preprocessing.text.ngrams import Ngrams
from fwdfwd.data.preprocessing.text.tokens import Tokens
from fwdfwd.data.preprocessing.text.word2vec import read_vectors
from fwdfwd.data.preprocessing.text.word_vectors import WordVectors
from fwdfwd.data.preprocessing.weighting import MIN_WEIGHT
from fwdfwd.training import encoders

WORDS = st.lists(st.sampled_from(["a", "b", "ab", "abc", "bca", "!"]), max_size=12).map(" ".join)


def make_text_array(*texts):
    return np.array(texts, object)


def tokenize(text):
    tokens = Tokens([text])
    return tokens.get_strings(np.arange(len(tokens.hashes)))


def fit_ngrams(texts, labels=None, ngrams=2, subwords=0, weighting="none", max_terms=10**6):
    split = Split.from_arrays(texts, labels)
    return Ngrams.fit(split, ngrams, subwords, weighting, max_terms)


def to_dense(rows, fitted):
    return (rows @ torch.eye(fitted.output_size)).numpy()


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("It's GOOD<br /><br>don’t 'miss' it!!", "it's good don't miss it ! !"),
        ('<a href="x">Tom</a> &amp; me <3, 1 < 2 > 0', "tom & me < 3 , 1 < 2 > 0"),
        ("\ufeffCafe\u0301 CAFÉ ｃａｆé Straße", "café café café strasse"),
        ("a<b, so c>d <very bad>", "a < b , so c > d < very bad >"),
        ("fun👍👍 ❤️ \U0001fae9", "fun 👍 👍 ❤ \U0001fae9"),
        ("很好ok。見た ดี", "很 好 ok 。 見 た ด ี"),
        ("हिन्दी Фильм 영화 좋다", "हिन्दी фильм 영화 좋다"),
        ("a\x00b\ud800 \n\t", "a b"),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


@given(st.lists(st.text(max_size=30), min_size=1, max_size=5), st.integers(1, 4), st.integers(0, 5))
def test_terms_do_not_depend_on_the_other_texts(texts, ngrams, subwords):
    terms, counts = Tokens(texts).extract_terms(ngrams, subwords)
    individually = [Tokens([text]).extract_terms(ngrams, subwords)[0].tolist() for text in texts]
    assert [part.tolist() for part in np.split(terms, counts.cumsum()[:-1])] == individually


@given(
    st.lists(WORDS, min_size=1, max_size=8).filter(any),
    st.lists(WORDS, min_size=1),
    st.integers(1, 3),
)
def test_idf_rows_match_scikit_learn_up_to_column_order(train, new, n):
    fitted, rows = fit_ngrams(train, ngrams=n, weighting="idf")
    reference = TfidfVectorizer(ngram_range=(1, n), token_pattern=r"\S+", binary=True).fit(train)
    actual = np.vstack([to_dense(rows, fitted), to_dense(fitted(make_text_array(*new)), fitted)])
    expected = reference.transform(train + new).toarray()
    assert actual.shape == expected.shape
    assert np.allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)


def test_subwords_and_unspaced_scripts_give_character_ngrams():
    assert Tokens(["abcd a"]).extract_terms(1, 3)[1] == 2 + len([" ab", "abc", "bcd", "cd "])
    assert Tokens(["一二三四"]).extract_terms(2, 0)[1] == 4 + 3 + 2
    fitted, _ = fit_ngrams(["wonderful"], subwords=4)
    assert len(fitted(make_text_array("wonderfully")).values) == 7


@pytest.mark.parametrize("classes", [2, 5])
def test_bayes_weights_are_the_largest_ratio_against_the_rest(classes):
    texts, labels = make_reviews(60, classes="abcde"[:classes])
    fitted, rows = fit_ngrams(texts, labels, weighting="bayes")
    present = to_dense(rows, fitted) > 0
    ratios = []
    for label in set(labels):
        class_counts, other_counts = (
            present[(np.array(labels) == label) == side].sum(0) + 1 for side in (True, False)
        )
        ratios.append(
            np.log(class_counts / class_counts.sum() / (other_counts / other_counts.sum()))
            * (class_counts > 1)
        )
    assert np.allclose(fitted.table, np.max(ratios, 0).clip(MIN_WEIGHT), atol=1e-5)


def test_vocabulary_keeps_the_most_frequent_terms():
    fitted, _ = fit_ngrams(["a b c", "a b d", "a"], ngrams=1, max_terms=3)
    assert fitted(make_text_array("a", "b", "c", "d", "e")).offsets.diff().tolist() == [
        1,
        1,
        0,
        0,
        0,
    ]
    with pytest.raises(DataError, match="vocabulary=1"):
        fit_ngrams(["a b"], max_terms=1)
    with pytest.raises(DataError, match="no words"):
        fit_ngrams(["", " "])


def test_word2vec_averages_stems_without_html_and_stop_words():
    fitted = WordVectors.from_texts(
        make_text_array("the films <br> ended", "not ending, a film"), 99, 8, 5, 1
    )
    assert fitted.shape == (3, 8)
    film, end, mixed, nothing = fitted(
        make_text_array("Film", "ends", "the <b>films</b>, ending x", "of it")
    )
    torch.testing.assert_close(mixed, (film + end) / 2)
    assert film.any()
    assert not nothing.any()


def test_word2vec_learns_from_the_end_of_a_very_long_text():
    start = " ".join(f"w{n}" for n in range(12_000))
    first, second = (
        WordVectors.from_texts(make_text_array(f"{start} {end}"), 10**5, 8, 2, 1)(
            make_text_array("x")
        )
        for end in ("x y z " * 50, "x y " * 50 + "z " * 50)
    )
    assert not torch.equal(first, second)


def test_word2vec_is_the_same_in_another_process():
    script = """
import sys, numpy as np
from fwdfwd.data.preprocessing.text.word_vectors import WordVectors
print(WordVectors.from_texts(np.array(sys.argv[1:] * 40, object), 99, 4, 3, 2).table.tolist())
"""
    texts = make_reviews(50)[0]
    result = run_python("-c", script, *texts, env={"PYTHONHASHSEED": "7"})
    assert result.stdout.strip() == str(
        WordVectors.from_texts(make_text_array(*texts * 40), 99, 4, 3, 2).table.tolist()
    )


VECTORS = {"Good": [1, 2], "good": [9, 9], "naïve": [3, 0], "rare": [5, 5], "running": [0, 4]}


@pytest.mark.parametrize("name", ["glove.txt", "fasttext.vec", "word2vec.bin", "word2vec.bin.gz"])
def test_pretrained_vectors_in_each_format(name, tmp_path):
    content = b"" if "glove" in name else b"5 2\n"
    for word, vector in VECTORS.items():
        numbers = np.float32(vector).tobytes() if "bin" in name else b"%d %d" % tuple(vector)
        content += word.encode() + b" " + numbers + b"\n"
    (tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
    fitted = WordVectors.from_file(
        str(tmp_path / name), make_text_array("running good"), max_terms=3
    )
    assert fitted(make_text_array("GOOD naïve", "running", "rare run")).tolist() == [
        [2, 1],
        [0, 4],
        [0, 0],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cannot be read|no vectors"),
        (b"<html>not found</html>", "cannot be read"),
        (b"film1 1 2\nfilm2 1 2 3\n", "cannot be read"),
        (b"3 2\nfilm1 1 2\n", "cannot be read"),
        (b"film1 1 nan\n", "NaN"),
        (b"99999999999 300\n", "the limit is"),
        (b"chat 1 2\n", "none of the training texts' words"),
    ],
)
def test_invalid_vector_file_is_rejected(content, message, tmp_path):
    (tmp_path / "v.txt").write_bytes(content)
    with pytest.raises(DataError, match=message):
        train_text(vectors="v.txt")


@pytest.mark.parametrize("header", [b"", b"2 2\n"])
def test_truncated_utf8_word_and_trailing_blank_lines_are_read(header, tmp_path):
    (tmp_path / "v.txt").write_bytes(header + b"caf\xc3 1 2\ngood 3 4\n\n\r\n")
    words, vectors = read_vectors("v.txt")
    assert words == ["caf\ufffd", "good"]
    assert vectors.tolist() == [[1, 2], [3, 4]]


def test_fasttext_binary_model_is_rejected(tmp_path):
    (tmp_path / "v.bin").write_bytes(b"\xba\x16\x4f\x2f" + bytes(100))
    with pytest.raises(DataError, match=r"fastText's \.vec"):
        read_vectors("v.bin")


def test_run_stores_pretrained_vectors_and_a_changed_file_is_reread(tmp_path):
    path = tmp_path / "v.txt"
    texts, labels = make_reviews(20, seed=1)
    for size in 1, 2:
        path.write_text(
            "".join(
                f"{c}{n}word{f' {ord(c[0])}' * size}\n" for c in ("neg", "pos") for n in range(6)
            )
        )
        run = train_text(vectors=path)
        assert run.manifest.shape == (12, size)
    path.unlink()
    assert fwdfwd.load(run.path).predict(texts).tolist() == labels


@pytest.fixture
def fit_calls(monkeypatch):
    calls = []
    fit_encoder = encoders.fit_encoder

    def record_call(*arguments):
        calls.append(arguments)
        return fit_encoder(*arguments)

    monkeypatch.setattr(encoders, "fit_encoder", record_call)
    return calls


@pytest.mark.parametrize("vectors", ["learned", "word2vec"])
def test_features_are_fitted_once_and_the_cache_changes_no_result(vectors, fit_calls, tmp_path):
    def train_state(data=None, **changes):
        return copy_state(train_text(data, vectors=vectors, epochs=2, **changes).model)

    first = train_state()
    assert states_equal(first, train_state())
    train_state(seed=1, widths=[8, 8])
    assert len(fit_calls) == 1
    (file,) = tmp_path.glob("cache/derived/*.npz")
    file.write_bytes(file.read_bytes()[:300] + b"oops" + file.read_bytes()[304:])
    assert states_equal(first, train_state())
    texts, labels = make_reviews()
    train_state((texts, labels[::-1]))
    train_state(validation=0.5)
    assert len(fit_calls) == 4


def test_concurrent_runs_fit_once(fit_calls):
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda _: train_text(epochs=1), range(3)))
    assert len(fit_calls) == 1


def test_cache_is_bounded_and_optional(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    for ngrams in 1, 2:
        run = train_text(ngrams=ngrams, epochs=1)
    assert len(list(tmp_path.glob("cache/derived/*.npz"))) == 1
    monkeypatch.setenv("FWDFWD_CACHE", str(run.path / "config.toml"))  # A file, not a directory.
    assert states_equal(copy_state(run.model), copy_state(train_text(ngrams=2, epochs=1).model))


def test_fitting_logs_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(encoder, "CHUNK_CHARACTERS", 2000)
    caplog.set_level("INFO", "fwdfwd")
    train_text(vectors="word2vec", epochs=1)
    for description in "Finding words", "Training Word2Vec":
        assert len(set(re.findall(rf"{description}: (\d+)%, .* left", caplog.text))) > 2
