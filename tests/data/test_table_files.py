"""Files as people save them give the same rows as a clean one, or an error that says why."""

import csv
import io
import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import make_customers, make_noise, read_table, write_table, write_text

from fwdfwd import DataError
from fwdfwd.data import dataset
from fwdfwd.data.readers.sources import read
from fwdfwd.data.schema import Column, Schema

REVIEWS = [
    ("A naïve “café” film, it's fine", "pos"),
    ('She said "no";\ntwice', "neg"),
    ("#1 film of the year", "pos"),
    ("NA", "neg"),
    ("", "neg"),
]


def format_csv(rows, **options):
    csv.writer(stream := io.StringIO(), **options).writerows(rows)
    return stream.getvalue()


def read_pairs(path, **options):
    split = read_table(path, **options).main
    return list(zip(split.x.tolist(), split.y.tolist(), strict=True))


def read_to_predict(text, name="new.csv", **options):
    """Read `text` with the schema of a run on the columns "review" and "churn"."""
    schema = read_table(write_text(format_csv([("review", "churn"), *REVIEWS]))).schema
    return read(write_text(text, name), False, schema.with_options(**options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t.tsv", {}),
        ("t.xlsx", {}),
        ("t.xlsx", {"startrow": 3, "startcol": 2}),
        ("t.parquet", {}),
        ("t.jsonl", {}),
        ("t.csv.gz", {}),
        ("t.tsv.bz2", {}),
        ("t.data", {}),
        ("t.txt", {"sep": "\t", "encoding": "utf-16"}),
        ("t.csv", {"sep": "|", "lineterminator": "\r"}),
        ("t.csv", {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}),
        ("t.csv", {"sep": ";", "quoting": csv.QUOTE_ALL, "date_format": "%d/%m/%y"}),
        ("t.csv", {"encoding": "cp1252", "date_format": "%m/%d/%Y", "lineterminator": "\r\n"}),
        ("t.csv", {"encoding": "utf-16", "date_format": "%d %b %Y"}),
        ("t.csv", {"encoding": "utf-8-sig", "float_format": "${:,.2f}".format, "na_rep": "N/A"}),
    ],
)
def test_every_format_gives_the_same_rows(name, options):
    table = make_customers(60)
    table.loc[::7, ["spend", "plan", "joined"]] = None
    expected = read_table(write_table(table, "clean.csv"))
    assert np.array_equal(expected.main.x.numbers[:, 0], table.spend, equal_nan=True)
    path = write_table(table, name, **options)
    date_format = options.get("date_format") if "/" in options.get("date_format", "") else None
    trained = expected.schema.with_options(date_format=date_format)
    for actual in read_table(path), read(path, schema=trained):
        assert actual.main.fingerprint == expected.main.fingerprint
        assert actual.main.ids.tolist() == table.customer_id.tolist()


def test_titles_blank_rows_repeated_headers_and_case_change_nothing():
    header, *lines = make_customers(60).to_csv(index=False).splitlines()
    typed = [line.replace("pro", "PRO ") for line in lines]
    rows = [
        "Churn",
        "",
        header.upper(),
        *typed[:9],
        ",,,,,",
        "  ",
        header.upper(),
        *typed[9:],
        ",,",
    ]
    actual = read_table(write_text("\n".join(rows), "typed.csv"))
    expected = read_table(write_text("\n".join([header, *lines])))
    assert actual.main.fingerprint == expected.main.fingerprint
    assert actual.excluded == {"blank rows": 1, "rows that repeat the header": 1}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("city, state\tchurn\nA, B\tx\nC, D\ty\nA, B\ty\nC, D\tx", ["city, state"]),
        ("Mass, kg;Size, cm;churn\n1,5;2,5;x\n3,5;4,5;y", ["Mass, kg", "Size, cm"]),
        ('"churn","a","b",\nx,1.5,2.5\ny,3.5,4.5', ["a", "b"]),
        ("churn,a,b\nx,1.5,2.5,\ny,3.5,4.5,", ["a", "b"]),
        ("sep=;\na;a;churn\n1.5;2.5;x\n3.5;4.5;y", ["a", "a_1"]),
        ('churn,"net\nmass",b\nx,1.5,2.5\ny,3.5,4.5', ["net\nmass", "b"]),
        ('"a","churn"\n"1",1.5,"x"\n"2",2.5,"y"', ["a"]),
        ('"a" "churn"\n"1" 1.5 "x"\n"2" 2.5 "y"', ["a"]),
        ("a, b, churn\n1.5, 2.5, x\n3.5, 4.5, y", ["a", "b"]),
    ],
)
def test_header_is_split_at_the_right_delimiter(text, names):
    actual = read_table(write_text(text))
    assert list(actual.schema.input_names) == names
    assert set(actual.main.y) == {"x", "y"}


def test_table_without_a_header():
    table = make_noise(40, 3)
    path = write_table(table, "t.data", header=False)
    for target in "churn", "4", "stay", None:
        with pytest.raises(DataError, match="--no-header"):
            read(path, schema=Schema(target=target, needs_labels=bool(target)))
    trained = read_table(path, target="4", header=False)
    assert trained.main.x.numbers.tolist() == table.iloc[:, :3].to_numpy().tolist()
    unlabelled = write_table(table.iloc[:, :3], "new.csv", header=False)
    named = read_table(table).schema.with_options(header=False)
    for schema in trained.schema, named:
        assert np.array_equal(
            read(unlabelled, False, schema).main.x.numbers, trained.main.x.numbers
        )


def test_frame_with_default_names_is_matched_by_position():
    path = write_table(make_noise(20, 3), header=False)
    trained = read_table(path, target="4", header=False)
    frame = pd.read_csv(path, header=None)
    for source in frame, frame.assign(extra=1), frame[[1, 0, 2, 3]]:
        assert read(source, schema=trained.schema).main.fingerprint == trained.main.fingerprint


def test_txt_file_is_one_text_unless_it_starts_like_the_training_table():
    assert read_to_predict("Great, loved it\nA review", "new.txt").main.x.shape == (1,)
    assert read_to_predict("id\treview\n1\tfine\n2\tbad", "new.txt").main.x.tolist() == [
        "fine",
        "bad",
    ]
    path = write_text("ham,see you at noon\nspam,win a prize now\n", "sms.txt")
    assert len(read(path, False, read_table(path, target="1", header=False).schema).main) == 2


def test_version_1_reads_parquet_durations_and_lists_as_it_learned_them():
    table = pd.DataFrame(
        {"wait": pd.to_timedelta([1, 2], "s").as_unit("ms"), "tags": [["a", "b"], []]}
    )
    columns = Column("wait", "number"), Column("tags", "category")
    schema = Schema(version=1, file_columns=("wait", "tags"), columns=columns)
    frame = read(write_table(table, "t.parquet"), False, schema).main.x
    assert frame.numbers.tolist() == [[1000], [2000]]
    assert frame.words.tolist() == [["[a, b]"], ["[]"]]


def test_space_aligned_columns():
    path = write_text("  1.5   10  x\n 12.5    2  y\n", "t.data")
    actual = read_table(path, target="3", header=False, delimiter="space")
    assert actual.main.x.numbers.tolist() == [[1.5, 10], [12.5, 2]]


def test_odd_cell_after_the_first_block_of_plain_numbers():
    lines = ["a,churn", *(f"{n}.5,{'xy'[n % 2]}" for n in range(300)), '"1,000.5",x', "Unknown ,y"]
    values = read_table(write_text("\n".join(lines))).main.x.numbers[-3:, 0]
    assert np.array_equal(values, [299.5, 1000.5, np.nan], equal_nan=True)


@given(
    st.lists(
        st.tuples(st.text("ab ,;|\t\n\"'#\\", max_size=12), st.sampled_from("xy")),
        min_size=1,
        max_size=6,
    )
)
def test_output_of_a_csv_writer_is_read_back(rows):
    assert read_pairs(write_text(format_csv([("text", "churn"), *rows])), column="text") == rows


def test_late_quote_and_very_long_text():
    rows = [("plain words", "x")] * 30_000 + [("long, " * 500_000, "y")]
    assert read_pairs(write_text(format_csv([("text", "churn"), *rows]))) == rows


@pytest.mark.parametrize("last", ['for good"', "for good", "the critics'"])
def test_quotation_marks_in_a_tsv_merge_no_rows(last):
    rows = [('"So he said', "x"), ("'tis a film", "y"), (last, "x"), ("the end", "y")]
    text = "".join(f"{text}\t{label}\n" for text, label in [("text", "churn"), *rows])
    assert read_pairs(write_text(text, "t.tsv")) == rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("review\r\ngreat\r\n\r\nawful\r\n\r\n", ["great", "", "awful"]),
        ("review\nGreat, loved it\nBad, hated it", ["Great, loved it", "Bad, hated it"]),
        ("body\ngreat\nawful", ["great", "awful"]),
        ("review,churn\na b,x\nc d, \n,\ne f,y\n,\n", ["a b", "c d", "", "e f"]),
    ],
)
def test_every_text_to_predict_keeps_its_index(text, expected):
    assert read_to_predict(text).main.x.tolist() == expected


def test_file_of_texts_without_a_header():
    text = "I loved it, truly\nSo did I, my friend, yes"
    with pytest.raises(DataError, match=r"as many cells|--no-header"):
        read_to_predict(text)
    assert read_to_predict(text, header=False).main.x.tolist() == text.split("\n")
    with pytest.raises(DataError, match="no column 'review'"):
        read_to_predict("churn\npos\nneg")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "text,label\na b,x\n", "no column 'churn'"),
        ("t.csv", "text,churn\na b,x\nc\nd e,y\n", "see line 3"),
        ("t.csv", "Title\n\ntext,churn\na,x\nb, c,y\n", "see line 5"),
        ("t.csv", "text,churn\na, b,x\nc,y\n", "as many cells"),
        ("t.csv", 'churn,text\nx,a\ny,"b\nx,c\n', "line 3 .* never closed"),
        ("t.csv", 'churn,text\nx,a\ny,"b\nx,c\ny,"d" e\n', "line 3 .* never closed"),
        ("t.csv", 'text,churn\na,x\n"b,y\nc,x\n', "line 3 .* never closed"),
        ("t.csv", "text,churn\na b,\n", "is blank"),
        ("t.csv", "text,churn\n", "no rows"),
        ("t.csv", "text,churn", "no rows"),
        ("t.csv", "", "no rows"),
        ("t.csv.gz", "text,churn\na,x", "truncated or corrupt"),
        ("t.csv", f"churn,text\n{'long ' * 99},x y\n", "one is a text"),
        ("t.jsonl", '{"text": "a"}\n{"text', "Line 2 .* not JSON"),
        ("t.jsonl", '["a"]', "not an object"),
        ("t.jsonl", "", "no rows"),
        ("t.parquet", "text,churn", "cannot be read as a table"),
        ("t.xlsx", "text,churn", "not a readable .xlsx"),
    ],
)
def test_invalid_file_is_rejected(name, text, message):
    with pytest.raises(DataError, match=message):
        read_table(write_text(text, name))


def test_compressed_table_over_the_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(dataset, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(DataError, match="the limit"):
        read_table(write_table(make_noise(), "t.csv.gz"))


def test_parquet_directory_has_only_its_own_partitions_and_files():
    table = make_noise(20)
    for directory in "year=2023", "year=2024", "year=2024/_temporary", "year=2024/.checkpoints":
        Path("churn=x/data", directory).mkdir(parents=True)
        write_table(table, f"churn=x/data/{directory}/part.parquet")
    actual = read_table("churn=x/data").main
    assert actual.y.tolist() == 2 * table.churn.tolist()
    assert actual.x.numbers[:, -1].tolist() == [2023] * 20 + [2024] * 20


def test_parquet_binary_strings_and_decimals():
    rows = "('caf\\xC3\\xA9'::BLOB, 0.07, 'x'), ('tea'::BLOB, 1.15, 'y')"
    duckdb.sql(f"FROM (VALUES {rows}) t(drink, price, churn)").write_parquet("t.parquet")
    frame = read_table("t.parquet").main.x
    assert frame.words.tolist() == [["café"], ["tea"]]
    assert frame.numbers.tolist() == [[0.07], [1.15]]


def test_json_lines_with_mixed_types_and_nested_fields():
    rows = [{"a": 1, "s": {"heat": 0.5}, "churn": "x"}, {"a": "2", "s": {"heat": 2}, "churn": "y"}]
    actual = read_table(write_text("\n".join(map(json.dumps, rows)) + "\n\n", "t.jsonl"))
    assert actual.schema.input_names == ("a", "s.heat")
    assert actual.main.x.numbers.tolist() == [[1, 0.5], [2, 2]]
