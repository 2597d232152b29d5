"""Training infers which columns are inputs, identifiers and labels, and of what type."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from table_helpers import (
    make_customers,
    make_noise,
    read_table,
    write_column,
    write_table,
    write_text,
)

from fwdfwd import DataError, SettingsError
from fwdfwd.data.readers.sources import read


def test_codes_are_categories_and_serial_numbers_are_ids():
    codes = np.arange(240) * 7 % 40
    serials = np.arange(240) * 3 + 1000
    columns = {"shop": pd.Categorical(codes), "shop_id": codes, "area": [f"{n:05}" for n in codes]}
    table = make_customers().assign(
        **columns, InvoiceNo=serials, **{"Order #": serials, "n": range(240)}
    )
    dataset = read_table(table)
    kinds = dataset.schema.describe_columns()
    assert {kinds[name] for name in columns} == {"category"}
    assert kinds["InvoiceNo"] == kinds["Order #"] == kinds["n"] == "left out: an ID"
    unpadded = read(table.assign(area=codes), schema=dataset.schema)
    assert unpadded.main.fingerprint == dataset.main.fingerprint


def test_declared_types_replace_inferred_ones():
    table = pd.DataFrame({"code": [250.1, 250.8], "day": [20240131, 20240201], "churn": ["x", "y"]})
    types = {"CODE": "category", "day": "date"}
    frame = read_table(write_table(table), types=types, date_format="%Y%m%d").main.x
    assert frame.words[:, 0].tolist() == ["250.1", "250.8"]
    assert frame.numbers[:, 0].tolist() == [
        pd.Timestamp(day).timestamp() for day in ("2024-01-31", "2024-02-01")
    ]
    with pytest.raises(SettingsError, match="must be one of number"):
        read_table("t.csv", types={"code": "float"})


def test_frequent_spellings_of_a_category_stay_distinct_and_typing_errors_do_not():
    dataset = read_table(write_column(["AA", "Aa", "aa", "red"] * 10 + ["RED "]))
    assert set(dataset.main.x.words[:, 0]) == {"AA", "Aa", "aa", "red"}
    with pytest.raises(DataError, match="row 2 has 'aA'"):
        read(write_column(["Aa", "aA"]), False, dataset.schema)


def test_capitalizations_of_a_word_stay_distinct_only_if_their_labels_differ():
    words = read_table(write_column(["Polish", "polish"] * 30)).main.x.words
    assert set(words[:, 0]) == {"Polish", "polish"}
    words = read_table(write_column(["Paris", "Paris", "PARIS", "PARIS"] * 30)).main.x.words
    assert set(words[:, 0]) == {"paris"}


def test_columns_that_differ_by_case_match_exactly():
    table = make_noise(20, 2).set_axis(["T", "t", "churn"], axis=1)
    dataset = read_table(write_table(table))
    swapped = read(write_table(table[["t", "T", "churn"]]), schema=dataset.schema)
    assert swapped.main.fingerprint == dataset.main.fingerprint
    with pytest.raises(DataError, match="no column 'T'"):
        read(table[["t", "churn"]], schema=dataset.schema)


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["pos", "Pos", "pos", " ｐos.", "a", "A"], {}, ["pos"] * 4 + ["a", "A"]),
        (["Mb", "MB", "GB"] * 5, {}, ["Mb", "MB", "GB"] * 5),
        (["male", "NA", "?", "N/A", "None"], {}, ["male", "None"]),
        (["EU", "NA", ""], {}, ["EU", "NA"]),
        (["yes", "Yes", "NA"], {"types": {"churn": "category"}}, ["yes", "Yes", "NA"]),
        (["Na", "K"], {}, ["Na", "K"]),
        (["01", "1"], {}, ["01", "1"]),
        (["1", "NA", "2.0"], {}, [1, 2]),
    ],
)
def test_labels_of_a_file(labels, options, expected):
    dataset = read_table(write_table(make_noise(len(labels)).assign(churn=labels)), **options)
    assert dataset.main.y.tolist() == expected
    assert sum(dataset.excluded.values()) == len(labels) - len(expected)
    assert read("t.csv", schema=dataset.schema).main.y.tolist() == expected


@pytest.mark.parametrize(
    "labels", [["0", "1"], [0, 1], [0.0, 1.0], [0.5, 1.5], [False, True], ["true", "false"]]
)
def test_typed_formats_keep_the_type_of_labels(labels):
    table = make_noise(2).assign(churn=labels)
    for source in table, write_table(table, "t.parquet"), write_table(table, "t.jsonl"):
        assert repr(read_table(source).main.y.tolist()) == repr(labels)


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.parquet"])
def test_list_of_labels_is_rejected(name):
    with pytest.raises(DataError, match="one label a row"):
        read_table(write_table(make_noise(2).assign(churn=[["a"], ["a", "b"]]), name))


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.parquet", "spaces.csv"])
def test_arrays_in_cells_become_columns(name):
    matrix = np.random.default_rng(0).normal(size=(6, 9)).round(3).tolist()
    cells = [" ".join(map(str, row)) for row in matrix] if name == "spaces.csv" else matrix
    dataset = read_table(write_column(cells, name))
    assert dataset.main.x.numbers.tolist() == matrix
    assert (
        read(write_column(matrix[:1]), False, dataset.schema).main.x.numbers.tolist() == matrix[:1]
    )
    for cell, message in ([[0.5] * 10, "at most 9"]), (["many", "not an array"]):
        with pytest.raises(DataError, match=message):
            read(write_column([cell]), False, dataset.schema)


def test_image_paths_and_image_bytes():
    pixels = np.random.default_rng(0).integers(256, size=(6, 4, 4), dtype=np.uint8)
    paths = [f"scans/{index}.png" for index in range(6)]
    Path("data/scans").mkdir(parents=True)
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(f"data/{path}")
    structs = [{"bytes": Path("data", path).read_bytes(), "path": path} for path in paths]
    for source in write_column(paths, "data/t.csv"), write_column(structs, "t.parquet"):
        assert np.array_equal(read_table(source).main.x, pixels)
    with pytest.raises(DataError, match=r"row 1 has 'scans/0.png', which is not an image file"):
        read_table(write_column(paths))


def test_text_column_is_neither_an_id_nor_the_label_in_words():
    rows = [(f"pos/{n}.txt", ["bad", "good"][n % 2], f"film number {n}", n % 2) for n in range(9)]
    path = write_table(pd.DataFrame(rows, columns=["file", "churn_text", "body", "churn"]))
    assert read_table(path).schema.text == ("body",)
    assert read_table(path, column=["FILE", "body"]).main.x[0].split() == [
        "pos/0.txt",
        "film",
        "number",
        "0",
    ]
    with pytest.raises(DataError, match="both the text and the label"):
        read_table(path, column="churn")


def test_texts_without_a_label_are_unlabelled_text():
    dataset = read_table(write_text("text,churn\na b,x\nc d, \n,\ne f,y\n"))
    assert dataset.main.x.tolist() == ["a b", "e f"]
    assert dataset.unlabelled.x.tolist() == ["c d"]
