"""Training infers a schema, and each later value is read by that schema alone."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import (
    make_noise,
    parse_later,
    read_table,
    write_column,
    write_table,
    write_text,
)

from fwdfwd import DataError
from fwdfwd.data.readers.sources import read
from fwdfwd.data.tables.numbers import read_number

THOUSANDS = ["450", "1,200", "5,999.5"]
SMALL_NUMBERS = ["0.125", "1.25", "3.5"]
MONTH_FIRST = ["3/25/1950", "4/1/1990"]
UTC = ["2024-01-10T10:00:00Z", "2024-01-11T10:00:00Z"]
MIXED_ZONES = ["2024-01-10T10:00+01:00", "2024-07-11T10:00+02:00"]


def to_seconds(*texts):
    return [pd.Timestamp(text).timestamp() for text in texts]


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]))
def test_number_is_read_in_any_national_spelling(cents, separators):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", separators))
    assert read_number(text) == (cents / 100, separators[1], False, "")


@pytest.mark.parametrize(
    "date_format",
    ["%Y/%m/%d", "%d/%m/%Y", "%m-%d-%y", "%d.%m.%Y", "%B %d, %Y", "%a, %d %b %Y", "%d-%b-%y"],
)
@pytest.mark.parametrize("time_format", ["", " %H:%M:%S.%f", " %I:%M %p"])
def test_date_is_read_in_any_spelling(date_format, time_format):
    step = {"": "37D", " %H:%M:%S.%f": "3200000250ms", " %I:%M %p": "53333min"}[time_format]
    times = pd.date_range("1990-01-01", periods=200, freq=step)
    actual = read_table(write_column(times.strftime(date_format + time_format))).main.x.numbers
    assert actual[:, 0].tolist() == to_seconds(*times)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["20.5 kg", "3 kg"], [20.5, 3]),
        (["USD 1,206.5", "USD -4"], [1206.5, -4]),
        (["-$5", "($1,000)", "$2-"], [-5, -1000, -2]),
        (["50%", "12.5 %"], [0.5, 0.125]),
        (["11:21", "23:02:12.5", "12:30 PM"], [40860, 82932.5, 45000]),
        (pd.to_timedelta([90, 200_000], "s"), [90, 200_000]),
        ([True, False], [1, 0]),
        (
            ["Mon Apr 06 22:19:45 PDT 2009", "Tue Apr 07 01:00:00 PDT 2009"],
            [1239081585, 1239091200],
        ),
    ],
)
def test_units_clocks_durations_and_booleans(cells, expected):
    for name in "t.csv", "t.parquet":
        assert read_table(write_column(cells, name)).main.x.numbers[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "message", "options", "expected"),
    [
        (["01/02/2024", "03/04/2024"], "--date-format", {"date_format": "%d/%m/%Y"}, 1706745600),
        (["1/2/2024 9:00", "3/4/2024"], "--date-format", {"date_format": "%m/%d/%Y"}, 1704186000),
        (["1/2/2024", "25/1/2024", "1/25/2024"], "month first", None, None),
        (["24-09-10", "23-12-31"], "--date-format", {"date_format": "%y-%m-%d"}, 1725926400),
        (["1,234", "5,678"], "--decimal", {"decimal": ","}, 1.234),
        (["4.500", "800"], "--decimal", {"decimal": ","}, 4500),
        (["1,234", "1,5", "2.5"], "decimals or thousands", None, None),
        ([*(f"{n} kg" for n in range(30)), "500 g"], "data row 31 has '500 g'", None, None),
        ([*(f"${n}" for n in range(30)), "€5"], "data row 31 has '€5'", None, None),
        ([*(f"1:{n}:10" for n in range(10, 40)), "59:30"], "data row 31", None, None),
        ([*map(str, range(5, 64, 2)), "V57"], "row 31 has 'V57'.*value=category", None, None),
    ],
)
def test_ambiguous_training_column_is_rejected(cells, message, options, expected):
    path = write_column(cells * 2, sep=";")
    with pytest.raises(DataError, match=f"'value'.*{message}"):
        read_table(path)
    if options:
        dataset = read_table(path, **options)
        assert dataset.main.x.numbers[0, 0] == expected
        assert read(path, schema=dataset.schema).main.fingerprint == dataset.main.fingerprint


@pytest.mark.parametrize(
    ("training", "cells", "options", "expected"),
    [
        (THOUSANDS, ["5,250"], {}, [5250]),
        (THOUSANDS, ["2,5", "1.234,5"], {}, [2.5, 1234.5]),
        (THOUSANDS, ["5,250", "2,5"], {"decimal": ","}, [5.25, 2.5]),
        (SMALL_NUMBERS, ["1,234", "0,125"], {"sep": ";"}, [1.234, 0.125]),
        (SMALL_NUMBERS, ["$0.01"], {}, [0.01]),
        (["2 kg", "30 kg"], ["5", "7KG"], {}, [5, 7]),
        (["5%", "80%"], ["0.25"], {}, [0.25]),
        (MONTH_FIRST, ["3/10/1980"], {}, to_seconds("1980-03-10")),
        (MONTH_FIRST, ["25/12/1980", "1980-03-10"], {}, to_seconds("1980-12-25", "1980-03-10")),
        (MONTH_FIRST, ["3/10/1980"], {"date_format": "%d/%m/%Y"}, to_seconds("1980-10-03")),
        (MONTH_FIRST, ["3/15/45"], {}, to_seconds("1945-03-15")),
        (["3/25/35", "4/1/68", "4/1/02"], ["3/15/45"], {}, to_seconds("1945-03-15")),
        (UTC, ["2024-01-10 12:30 GMT+2"], {}, to_seconds("2024-01-10 10:30")),
        (UTC, ["2024-01-10 09:30 EST"], {}, to_seconds("2024-01-10 14:30")),
        (["2024-01-10 10:00+02:00"] * 2, ["2024-01-10 12:00"], {}, to_seconds("2024-01-10 10:00")),
    ],
)
def test_later_value_with_one_meaning_is_read(training, cells, options, expected):
    assert parse_later(training, cells, **options) == expected


@pytest.mark.parametrize(
    ("training", "cells", "options", "message"),
    [
        (THOUSANDS, ["5,250", "2,5"], {}, "row 1 has '5,250'.*--decimal"),
        (THOUSANDS, ["800", "4.500"], {"sep": ";"}, "row 2 has '4.500'.*--decimal"),
        (SMALL_NUMBERS, ["1,234"], {}, "--decimal"),
        (["20K", "99K"], ["50"], {}, "not a number in k"),
        (["2 kg", "30 kg"], ["5000"], {}, "not a number in kg"),
        (["5%", "80%"], ["25"], {}, "not a number in %"),
        (["2 mW", "30 mW"], ["9 MW"], {}, "not a number in mW"),
        (["2 Mb", "30 Mb"], ["9 MB"], {}, "not a number in Mb"),
        (["20", "80"], ["25%"], {}, "not a number"),
        (SMALL_NUMBERS, ["inf"], {}, "not a number"),
        (MONTH_FIRST, ["3/10/1980", "25/12/1980"], {}, "row 1 has '3/10/1980'.*--date-format"),
        (MONTH_FIRST, ["2/30/1980"], {}, "not a date"),
        (MONTH_FIRST, ["3/10/1980 10:00+02:00"], {}, "training values had none"),
        (["1850-01-01", "2020-01-01"], ["15 Mar 45"], {}, "century"),
        (UTC, ["3/10/2024", "3/25/2024"], {}, "month first"),
        (UTC, ["2024-01-10 09:30 IST"], {}, "time zone"),
        (UTC, ["2024-01-10 25:30"], {}, "not a date"),
        (MIXED_ZONES, ["2024-01-10 09:30"], {}, "has no time zone"),
    ],
)
def test_later_value_without_one_meaning_is_rejected(training, cells, options, message):
    with pytest.raises(DataError, match=f"'value'.*{message}"):
        parse_later(training, cells, **options)


LATER_ROWS = st.tuples(
    st.sampled_from(["5,250", "5.250", "2,5", "2.5", "1.234,5", "7", "$3", "", "NA"]),
    st.sampled_from(["1,234", "1.234", "0,5", "0.5", "3", ""]),
    st.sampled_from(["3/10/1980", "25/12/1980", "12/25/80", "1.2.1980", "1980-02-01", ""]),
    st.sampled_from(["pro", "PRO", "free", "new", ""]),
)


@settings(max_examples=15)
@given(st.lists(LATER_ROWS, min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_row_is_read_the_same_in_any_subset_order_and_format(rows, random):
    names = ["amount", "weight", "day", "plan"]
    training = pd.DataFrame(
        zip(
            THOUSANDS,
            SMALL_NUMBERS,
            [*MONTH_FIRST, ""],
            ["pro", "free", "pro"],
            "xyx",
            strict=True,
        ),
        columns=[*names, "churn"],
    )
    schema = read_table(write_table(training)).schema
    hashes = {}
    for name, options in ("n.csv", {}), ("n.csv", {"sep": ";"}), ("n.tsv", {}), ("n.jsonl", {}):
        for subset in *([row] for row in rows), rows, random.sample(rows, len(rows)):
            table = pd.DataFrame(subset, columns=names).assign(extra="x")
            try:
                split = read(write_table(table, name, **options), False, schema).main
            except DataError:  # A check on the whole file may reject it.
                assert any(set(",./") & set("".join(row)) for row in subset)
                continue
            for row, row_hash in zip(subset, split.hashes, strict=True):
                assert hashes.setdefault(row, row_hash) == row_hash


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", None])
def test_typed_time_zones_follow_the_rules_for_text(name):
    naive = pd.DataFrame({"time": pd.date_range("2024", periods=2, freq="5h"), "churn": ["x", "y"]})
    zoned = naive.assign(time=naive.time.dt.tz_localize("Asia/Tokyo"))
    source = write_table(zoned, name) if name else zoned
    dataset = read_table(source)
    assert dataset.main.x.numbers[:, 0].tolist() == to_seconds(*zoned.time)
    assert read(naive, schema=dataset.schema).main.fingerprint == dataset.main.fingerprint
    with pytest.raises(DataError, match="training values had none"):
        read(source, schema=read_table(naive).schema)


def test_polars_frame_keeps_its_field_names_and_time_zones():
    times = pd.date_range("2024", periods=2, tz="Europe/Paris")
    table = pd.DataFrame(
        {"s": [{"p": 1.5, "q": 2.5}, {"p": 3.5, "q": 4.5}], "time": times, "churn": ["x", "y"]}
    )
    expected = read_table(write_table(table, "t.parquet"))
    actual = read_table(pl.read_parquet("t.parquet"))
    assert actual.schema == expected.schema
    assert actual.main.fingerprint == expected.main.fingerprint


def test_ambiguous_number_in_the_training_dialect_is_read_as_in_training():
    schema = read_table(write_column(SMALL_NUMBERS, sep=";")).schema
    assert read(write_column(["9.500"], sep=";"), False, schema).main.x.numbers.tolist() == [[9.5]]


def test_json_keys_are_matched_in_each_row():
    schema = read_table(write_column([1.5, 2.5])).schema
    path = write_text('{"value": 1}\n{"VALUE": 2}', "new.jsonl")
    assert read(path, False, schema).main.x.numbers.tolist() == [[1], [2]]


def test_json_keys_merge_in_training_unless_one_row_has_both():
    rows = (
        '{"s": {"a": 1.5}, "T": 1.5, "t": 2.5, "churn": "x"}',
        '{"S": {"A": 2.5}, "t": 3.5, "CHURN": "y"}',
    )
    dataset = read_table(write_text("\n".join(rows), "t.jsonl"))
    assert dataset.schema.input_names == ("s.a", "T", "t")
    np.testing.assert_array_equal(dataset.main.x.numbers, [[1.5, 1.5, 2.5], [2.5, np.nan, 3.5]])


def test_error_gives_the_row_number_in_the_file():
    table = make_noise(200).astype(str)
    table.loc[:39, "churn"] = ""
    table.loc[149, "x1"] = "oops"
    with pytest.raises(DataError, match=r"'x1'.*data row 150 has 'oops'"):
        read_table(write_table(table))
