"""Held-out rows are unrelated to the training rows, and `evaluate` scores the two apart."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from table_helpers import make_noise, read_table, train_table, write_table

from fwdfwd import DataError
from fwdfwd.data.dataset import Dataset, Split
from fwdfwd.data.splits import split_dataset


def split_table(table, test=None, **options):
    """Return the rows of `table` in each split, and the counts of excluded rows."""
    dataset = read_table(write_table(table), **options)
    splits = split_dataset(dataset, test, 0.2)
    parts = splits.get_labelled_splits().values()
    return [table.iloc[split.row_numbers - 1] for split in parts], splits.excluded


def assert_disjoint(parts, columns):
    keys = [set(map(tuple, part[columns].to_numpy())) for part in parts]
    assert len(keys) == 3
    assert sum(map(len, keys)) == len(set().union(*keys))


def make_visits(name, values):
    """Return six different rows for each of the `values` of column `name`."""
    return make_noise(6 * len(values)).assign(**{name: np.repeat(values, 6)})


@pytest.mark.parametrize("is_binary", [False, True])
def test_duplicates_stay_in_one_split_whatever_their_labels(is_binary):
    inputs = make_noise(300, 14).drop(columns="churn")
    inputs = pd.concat([(inputs > 0).astype(int) if is_binary else inputs] * 5)
    parts, _ = split_table(inputs.assign(churn=make_noise(1500).churn.to_numpy()))
    assert_disjoint(parts, list(inputs))
    assert [len(part) for part in parts] == pytest.approx([960, 240, 300], abs=30)


def test_combinations_of_a_few_categories_are_in_every_split():
    table = make_noise(600, 3)
    table[["x0", "x1", "x2"]] = table[["x0", "x1", "x2"]] > 0
    parts, excluded = split_table(table)
    assert [len(part.drop_duplicates(["x0", "x1", "x2"])) for part in parts] == [8, 8, 8]
    assert not excluded


def test_equal_images_of_any_dtype_have_equal_hashes():
    x = np.random.default_rng(0).integers(256, size=(50, 4, 4), dtype=np.uint8)
    assert np.array_equal(Split(x).hashes, Split(x.astype(np.float32)).hashes)
    assert len(set(Split(x).hashes)) == 50


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("id", range(1, 30), {}),
        ("PatientID", range(1000, 1020), {}),
        ("subject", [f"S{n}" for n in range(20)], {}),
        ("ptid", range(500, 520), {}),
        ("enrolment", [f"01-{n}" for n in range(700, 760)], {}),
        ("order_id", [f"O{n}" for n in range(60)], {}),
        ("ward", [f"W{n}" for n in range(20)], {"id": "ward"}),
        ("ward", [f"W{n}" for n in range(20)], {"group": "WARD"}),
    ],
)
def test_rows_of_one_identifier_stay_in_one_split(name, values, options):
    table = make_visits(name, values)
    assert name not in read_table(table, **options).schema.input_names
    assert_disjoint(split_table(table, **options)[0], [name])


@pytest.mark.parametrize("options", [{"group": ""}, {"types": {"id": "category"}}])
def test_automatic_grouping_can_be_disabled(options):
    (train, _, test), _ = split_table(make_visits("id", range(30)), **options)
    assert set(train.id) & set(test.id)


def test_time_holds_out_the_latest_rows():
    table = make_visits("day", pd.date_range("2024-01-01", periods=50)).sample(
        frac=1, random_state=0
    )
    (train, validation, test), _ = split_table(table, time="day", ignore="day")
    assert train.day.max() < validation.day.min() <= validation.day.max() < test.day.min()
    assert len(test) == 60


@pytest.mark.parametrize(
    ("cells", "message"),
    [([1.5, None], "needs a value in every row"), (["a", "b"], "dates or numbers")],
)
def test_unusable_time_column_is_rejected(cells, message):
    with pytest.raises(DataError, match=message):
        read_table(make_noise(20).assign(day=cells * 10), time="day")


def test_duplicate_in_another_group_is_not_trained_on():
    table = make_noise(200).assign(ward=np.arange(200) // 5)
    parts, excluded = split_table(
        pd.concat([table, table.assign(ward=table.ward + 40)]), group="ward"
    )
    assert_disjoint([parts[0], parts[1][:0], parts[2]], ["x0", "x1"])
    assert sum(map(len, parts)) + sum(excluded.values()) == 400


def test_training_rows_that_are_in_the_test_data_are_excluded():
    table = make_noise(200)
    run = train_table(table, test=table[:50], validation=0, epochs=1)
    assert run.summary.splits == {"train": 150, "test": 50}
    assert run.summary.excluded == {"training rows that duplicate a test row": 50}


def test_groups_shared_with_the_test_data_get_a_warning():
    table = make_visits("id", range(30))
    with pytest.warns(UserWarning, match="90 test rows share their 'id'"):
        train_table(table[::2], test=table[1::2], epochs=1)


def test_row_hashes_survive_formats_that_keep_fewer_digits():
    table = make_noise(50).assign(x0=np.random.default_rng(0).normal(size=50))
    rounded = read_table(write_table(table, float_format="%.15g")).main
    assert np.array_equal(rounded.hashes, read_table(table).main.hashes)


def test_unlabelled_test_split_is_replaced_by_held_out_rows():
    x = np.random.default_rng(0).normal(size=(120, 3))
    splits = split_dataset(Dataset(Split(x[:100], np.arange(100) % 2), Split(x[100:])), None, 0)
    assert (len(splits.train), len(splits.test)) == (80, 20)
    assert splits.excluded == {"test rows without a label": 20}


def test_evaluate_scores_unseen_rows_apart_from_training_rows():
    table = make_noise(200, 30)
    run = train_table(write_table(table), epochs=60, weight_decay=0)
    changed = write_table(table.sort_values("x0"), "sorted.parquet")
    for path in "t.csv", changed:
        result = json.loads(run_command("evaluate", run.path, path, "--json").stdout)
        assert (result["rows"], result["training_rows"]) == (40, 160)
        assert result["test_error"] == run.summary.test_error > result["training_error"] + 10
    assert "160 rows that the run was trained" in run_command("evaluate", run.path, changed).stdout
    assert run.evaluate(make_noise(50, 30, seed=1)).training_error is None
    seen = table.drop(index=run.get_test_rows("t.csv").row_numbers - 1)
    with pytest.warns(UserWarning, match="all of these rows"):
        assert run.evaluate(seen).training_rows == 160
