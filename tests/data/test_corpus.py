"""Reading, splitting, tokenising and batching the text of a language model."""

import gzip
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_corpus
from hypothesis import given
from hypothesis import strategies as st

from fwdfwd.data import corpus, mapped
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.preprocessing.tokenizers import UNKNOWN_TOKEN, CharacterTokenizer, SubwordTokenizer
from fwdfwd.data.readers import corpora
from fwdfwd.data.readers.sources import is_plain_text, read
from fwdfwd.data.schema import Schema
from fwdfwd.data.token_batches import TokenBatches
from fwdfwd.errors import DataError

SCHEMA = Schema(is_corpus=True)
TEXT = make_corpus()


def to_corpus(text):
    return np.frombuffer(text.encode(), np.uint8)


def read_text(source, **options):
    return read(source, schema=SCHEMA.with_options(**options)).main.x.tobytes().decode()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["plain", "mark", "utf-16", "carriage returns", "decomposed"],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    Path("book.txt").write_bytes(content)
    assert is_plain_text("book.txt")
    assert read_text("book.txt") == TEXT


def test_a_compressed_file_is_read_and_a_truncated_one_is_rejected():
    Path("book.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert is_plain_text("book.txt.gz")
    assert read_text("book.txt.gz") == TEXT
    Path("book.txt.gz").write_bytes(gzip.compress(TEXT.encode())[:100])
    with pytest.raises(DataError, match="Cannot read"):
        read_text("book.txt.gz")


def test_a_large_file_is_streamed_to_disk_in_chunks(monkeypatch):
    monkeypatch.setattr(corpora, "MAX_BUFFERED_BYTES", 100)
    monkeypatch.setattr(corpora, "CHUNK_BYTES", 50)
    monkeypatch.setattr(corpus, "CHUNK_BYTES", 50)
    monkeypatch.setattr(mapped, "LARGE_BYTES", 1000)
    Path("book.txt").write_bytes(unicodedata.normalize("NFD", TEXT).encode("utf-8-sig"))
    text = read("book.txt", schema=SCHEMA).main.x
    tokenizer = CharacterTokenizer.fit(text, 100)
    tokens = tokenizer.encode_corpus(text)
    assert mapped.is_mapped(text)
    assert mapped.is_mapped(tokens)
    assert b"".join(tokenizer.token_bytes[token] for token in tokens).decode() == TEXT
    Path("book.txt").write_bytes(TEXT.encode("utf-16"))
    with pytest.raises(DataError, match="--encoding"):
        read_text("book.txt")
    assert read_text("book.txt", encoding="utf-16") == TEXT


def test_a_directory_and_its_archive_are_joined_by_path_without_copies():
    files = {"b.txt": "two\n", "a/c.md": "one", "copy.txt": "two\r\n", "d.png": "x", ".e.txt": "x"}
    with zipfile.ZipFile("books.zip", "w") as archive:
        for name, text in files.items():
            Path("books", name).parent.mkdir(parents=True, exist_ok=True)
            Path("books", name).write_bytes(text.encode())
            archive.writestr(name, text)
    assert (
        read_text("books") == read_text("books.zip") == read_text(["one", "two\n"]) == "one\ntwo\n"
    )
    assert sorted(read("books", schema=SCHEMA).excluded.values()) == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has no text"), (b"\xef\xbb\xbf", "no text"), (b"abcde\0", "NUL")],
)
def test_a_file_without_text_is_rejected(content, message):
    Path("book.txt").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_text("book.txt")


@pytest.mark.parametrize("data", ["digits", np.zeros((3, 3)), (["a", "b"], [0, 1]), 5])
def test_data_that_is_not_running_text_is_rejected(data):
    with pytest.raises(DataError, match="list of strings"):
        read_text(data)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It was late, and dark.\nNobody came.\nThe rain, the wind, the cold.\n", True),
        ("One line, with a comma", True),
        ("good film\tpos\nbad, slow film\tneg\nfine\tpos\n", False),
        ('size,kind\n"big, round",apple\nsmall,pear\n', False),
        ("1.5 2.5 0\n3.5 4.25 1\n", False),
    ],
)
def test_only_a_file_without_columns_is_plain_text(text, expected):
    Path("file.txt").write_text(text)
    assert is_plain_text("file.txt") is expected


def test_the_test_text_is_the_last_tenth_and_validation_precedes_it():
    splits, _ = Inputs.read([TEXT], None, SCHEMA).split(0.05)
    parts = [split.x.tobytes().decode() for split in splits.get_labelled_splits().values()]
    assert "".join(parts) == TEXT
    assert len(splits.test) == pytest.approx(0.1 * len(TEXT.encode()), abs=3)
    assert len(splits.validation) == pytest.approx(0.045 * len(TEXT.encode()), abs=4)
    with pytest.raises(DataError, match="test text is the training text"):
        Inputs.read([TEXT], [TEXT], SCHEMA).split(0.05)


def test_a_test_text_inside_the_training_text_is_removed_from_it(monkeypatch):
    monkeypatch.setattr(corpus, "CHUNK_BYTES", 500)
    test = make_corpus(50, seed=1)
    splits, _ = Inputs.read([TEXT, test, "The end."], [test], SCHEMA).split(0)
    assert splits.train.x.tobytes().decode() == f"{TEXT}The end."
    assert list(splits.excluded.values()) == [len(test.encode())]


@pytest.mark.parametrize("max_hashes", [200, 10_000])
def test_a_partial_overlap_is_estimated(max_hashes, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_SENTENCE_HASHES", max_hashes)
    lines = [f"This is the line that has the number {n} in it." for n in range(1500)]
    with pytest.warns(UserWarning, match=r"About [45]\d% of the test text"):
        Inputs.read(lines[:1000], lines[500:], SCHEMA).split(0)


@given(st.text(), st.floats(0, 1))
def test_no_split_or_sample_cuts_a_character(text, fraction):
    parts = corpus.split_corpus(to_corpus(text), fraction)
    assert "".join(part.tobytes().decode() for part in parts) == text
    assert set(corpus.sample_corpus(to_corpus(text * 99), 320).tobytes().decode()) <= set(text)


def test_the_rarest_characters_and_unseen_ones_are_unknown():
    tokenizer = CharacterTokenizer.fit(to_corpus("aaa😀😀b"), 3)
    assert tokenizer.encode_text("a😀bz").tolist() == [1, 2, UNKNOWN_TOKEN, UNKNOWN_TOKEN]


def test_subwords_are_repeatable_and_lose_no_text():
    tokenizer, repeated = (SubwordTokenizer.fit(to_corpus(TEXT), 400) for _ in range(2))
    assert tokenizer.token_bytes == repeated.token_bytes
    assert len(tokenizer.encode_text(TEXT)) < len(TEXT) / 2

    @given(
        st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(" \t\n<>"))
    )
    def check_round_trip(text):
        tokens = tokenizer.encode_text(f"{text}<unk> alpha")
        assert b"".join(tokenizer.token_bytes[t] for t in tokens).decode() == f"{text}<unk> alpha"

    check_round_trip()
    with pytest.raises(DataError, match="Raise vocabulary"):
        SubwordTokenizer.fit(to_corpus(TEXT), 100)


@given(st.integers(9, 400), st.integers(0, 5))
def test_a_pass_has_distinct_windows_that_cover_the_tokens(token_count, seed):
    batches = TokenBatches(np.arange(token_count), 8, 1, 10**6, 1, seed, torch.device("cpu"))
    inputs, labels = map(torch.cat, zip(*batches.iterate_epoch(0), strict=True))
    assert torch.equal(labels, inputs + 1)
    assert torch.equal(inputs[:, 1:], labels[:, :-1])
    assert len(labels.unique()) >= token_count - 2 * 8


def test_the_last_short_epochs_make_one_whole_pass():
    batches = TokenBatches(np.arange(808), 8, 5, 400, 3, 0, torch.device("cpu"))
    starts = [batch.inputs[:, 0] for epoch in (1, 2) for batch in batches.iterate_epoch(epoch)]
    assert torch.cat(starts).sort().values.diff().tolist() == [8] * 99
