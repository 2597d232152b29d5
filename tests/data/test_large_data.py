"""Data that stays on disk. The limits are lowered, so that a megabyte counts as large."""

import tracemalloc
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import copy_state, make_blobs, run_command, states_equal, train_small
from hypothesis import given
from hypothesis import strategies as st

import fwdfwd
from fwdfwd import DataError
from fwdfwd.data import mapped, selections
from fwdfwd.data.preprocessing import features
from fwdfwd.data.readers.sources import read
from fwdfwd.data.rows import is_on_disk
from fwdfwd.data.schema import Schema


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(mapped, "LARGE_BYTES", 10_000)
    monkeypatch.setattr(mapped, "CHUNK_VALUES", 1000)
    monkeypatch.setattr(selections, "BLOCK_BYTES", 256)
    monkeypatch.setattr(selections, "WINDOW_BYTES", 20_000)


def save_sorted_blobs(rows=2000, convert=np.asarray, **options):
    x, y = make_blobs(rows, **options)
    np.save("x.npy", convert(x[y.argsort(kind="stable")]))
    np.save("y.npy", np.sort(y))
    return x, y


def save_table(frame, path="table.parquet", options="FORMAT parquet"):
    duckdb.connect().register("frame", frame).execute(f"COPY frame TO '{path}' ({options})")
    return path


def make_mixed_table(rows=2000):
    x, y = make_blobs(rows, (3,))
    frame = pd.DataFrame(x, columns=["a", 'b "quoted"', "c"])
    frame.insert(0, "joined", pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows), "h"))
    visits = pd.array(np.arange(rows) % 7, "Int32")
    visits[::9] = None
    towns = np.array(["Oslo", "Rome"], object)
    kinds = np.array(["low", "mid", "top"], object)
    return frame.assign(id=np.arange(rows), visits=visits, town=towns[y % 2], kind=kinds[y])


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 500), st.integers(0, 9))
def test_epoch_has_each_row_once_in_full_chunks(rows, width, size, seed):
    source = selections.MemoryMappedRows(np.zeros((rows, width), np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selections, "BLOCK_BYTES", 100)
        patch.setattr(selections, "WINDOW_BYTES", 3000)
        chunks = list(source.shuffle_indices(size, torch.Generator().manual_seed(seed), None))
    assert torch.cat(chunks).sort().values.equal(torch.arange(rows))
    assert {len(chunk) for chunk in chunks[:-1]} <= {size}
    assert len(chunks[-1])


def test_window_is_prefetched_in_blocks_and_mixes_a_sorted_file(small_limits, monkeypatch):
    source = selections.MemoryMappedRows(np.zeros((30_000, 4), np.float32))
    prefetched = set()
    monkeypatch.setattr(
        selections.MemoryMappedRows,
        "_prefetch_rows",
        lambda _, rows: prefetched.update(rows.tolist()),
    )
    for rows in source.shuffle_indices(600, torch.Generator().manual_seed(0), None):
        assert prefetched.issuperset(rows.tolist())
        assert (rows // 10_000).bincount(minlength=3).min() > 130
        assert len((rows // 16).unique()) < 170  # Rows drawn anywhere would be in 510 blocks.


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        np.float16,
        lambda x: x.astype(">f8"),
        lambda x: (x * 9 + 99).astype("u1"),
    ],
)
def test_large_npy_of_any_layout_trains_from_disk(convert, small_limits):
    x, y = save_sorted_blobs(convert=convert)
    assert is_on_disk(read("x.npy").main.x)
    run = train_small("x.npy")
    assert run.summary.test_error < 1
    assert (run.predict("x.npy") == np.sort(y)).mean() > 0.99
    assert run.evaluate("x.npy").rows == len(x) // 5


@pytest.mark.parametrize(
    "changes",
    [
        {"components": 3, "class_weight": {"0": 3}},
        {"recipe": "conv", "widths": [8], "flip": False},
        {"recipe": "unsupervised"},
    ],
)
def test_run_on_mapped_data_resumes_exactly(changes, small_limits):
    def interrupt(epoch):
        raise KeyboardInterrupt

    save_sorted_blobs()
    if changes.get("recipe") == "unsupervised":
        np.save("y.npy", np.where(np.arange(2000) % 2, np.load("y.npy"), -1))
    with pytest.raises(KeyboardInterrupt):
        train_small("x.npy", out="run", on_epoch=interrupt, **changes)
    uninterrupted = train_small((np.load("x.npy", mmap_mode="r"), np.load("y.npy")), **changes)
    assert states_equal(copy_state(fwdfwd.resume("run").model), copy_state(uninterrupted.model))
    assert uninterrupted.summary.test_error < 5


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_training_does_not_copy_mapped_data_into_memory(kind, small_limits, monkeypatch):
    monkeypatch.setattr(mapped, "CHUNK_VALUES", 1 << 16)
    monkeypatch.setattr(selections, "WINDOW_BYTES", 1 << 22)
    monkeypatch.setattr(features, "SAMPLE_ROWS", 500)
    x, y = save_sorted_blobs(40_000, shape=(250,))
    data = "x.npy" if kind == "npy" else save_table(pd.DataFrame(x).add_prefix("c").assign(y=y))
    options = {"epochs": 1, "batch_size": 512, "target": "y" if kind == "parquet" else None}
    train_small()  # This keeps lazy imports out of the measurement.
    tracemalloc.start()
    try:
        run = train_small(data, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.summary.test_error < 1
    assert peak < x.nbytes / 2


def test_estimator_and_report_accept_mapped_data(small_limits):
    save_sorted_blobs()
    x = np.load("x.npy", mmap_mode="r")
    y = np.load("y.npy")
    assert fwdfwd.FFClassifier(device="cpu", epochs=2).fit(x, y).score(x, y) > 0.99
    assert "<img" in fwdfwd.report(train_small("x.npy").path).read_text()


def test_npy_files_under_any_naming_convention_equal_their_arrays():
    x, y = make_blobs()
    expected = read((x, y)).main.fingerprint
    names = [
        ("X", "y"),
        ("train_images", "train_labels"),
        ("scans", "scans_labels"),
        ("x_train", "y_train"),
    ]
    for number, (inputs, labels) in enumerate(names):
        directory = Path(str(number))
        directory.mkdir()
        np.save(directory / inputs, x)
        np.save(directory / labels, y)
        assert read(directory / f"{inputs}.npy").main.fingerprint == expected
    np.save(directory / "x_test", x[:9])
    np.save(directory / "y_test", y[:9])
    assert train_small(directory).summary.splits["test"] == 9


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda: Path("y.npy").unlink(), "Name it y.npy"),
        (lambda: np.save("labels", np.zeros(2000)), "one file of labels beside it, and has 2"),
        (lambda: np.save("y", np.arange(5)), "2,000 rows of inputs but 5 labels"),
        (lambda: np.save("y", np.array(["a"] * 2000, object)), "y.astype(str)"),
        (lambda: Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:999]), "It is truncated"),
        (lambda: Path("x.npy").write_text("1,2,3\n4,5,6\n"), "x.npy cannot be read"),
        (lambda: np.load("x.npy", "r+").__setitem__(1500, np.nan), "first at index 1500"),
    ],
)
def test_invalid_npy_error_names_the_cause(corrupt, message, small_limits):
    save_sorted_blobs()
    corrupt()
    result = run_command("train", "x.npy")
    assert result.exit_code == 2
    assert message in result.stderr


def test_mapped_parquet_equals_the_in_memory_table(monkeypatch):
    frame = make_mixed_table()
    frame.loc[::50, "kind"] = None
    path = save_table(frame)
    schema = Schema(target="kind")
    small = read(path, schema=schema)
    direct = read(frame, schema=schema)
    monkeypatch.setattr(mapped, "LARGE_BYTES", 10_000)
    large = read(path, schema=schema)
    assert [is_on_disk(dataset.main.x) for dataset in (small, large)] == [False, True]
    assert small.main.fingerprint == large.main.fingerprint == direct.main.fingerprint
    assert large.schema.describe_columns() == direct.schema.describe_columns()
    run = train_small(path, target="kind", epochs=6)
    assert run.summary.test_error < 3
    assert run.classify(path).ids["id"][:2].tolist() == ["0", "1"]
    assert "<img" in fwdfwd.report(run.path).read_text()


def test_parquet_lists_and_structs_of_numbers_are_columns():
    x, y = make_blobs(shape=(3,))
    flat = pd.DataFrame(x, columns=["v.1", "v.2", "s.heat"]).assign(y=y)
    nested = duckdb.from_df(flat).project("[#1, #2] AS v, {'heat': #3} AS s, y")
    nested.write_parquet("nested.parquet")
    actual = read("nested.parquet", schema=Schema(target="y"))
    expected = read(flat, schema=Schema(target="y"))
    assert actual.schema.columns == expected.schema.columns
    assert actual.main.fingerprint == expected.main.fingerprint


def test_directory_of_parquet_files_is_one_table():
    frame = make_mixed_table(600)
    Path("parts [1]").mkdir()
    for number in range(12):
        save_table(frame[50 * number :][:50], f"parts [1]/part-{number}.parquet")
    schema = Schema(target="kind")
    expected = read(save_table(frame), schema=schema).main.fingerprint
    assert read("parts [1]", schema=schema).main.fingerprint == expected
    by_kind = save_table(frame, "by kind", "FORMAT parquet, PARTITION_BY kind")
    assert train_small(by_kind, target="kind").classes.tolist() == ["low", "mid", "top"]
    save_table(frame, "parts [1]/train-0.parquet")
    save_table(frame, "parts [1]/test-0.parquet")
    with pytest.raises(DataError, match="mixes the files of test and train splits"):
        train_small("parts [1]", target="kind")


def test_insufficient_scratch_space_is_rejected_before_writing(small_limits, monkeypatch):
    save_sorted_blobs(convert=np.float16)
    monkeypatch.setattr(mapped.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 99}))
    with pytest.raises(DataError, match=r"scratch space in .*FWDFWD_CACHE"):
        train_small("x.npy")
