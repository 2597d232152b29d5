"""Training and prediction on tables, through the command, the functions and the estimator."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from table_helpers import (
    KINDS,
    make_customers,
    make_noise,
    run_predict,
    train_table,
    write_table,
    write_text,
)

import fwdfwd

TRAIN = "--out", "run", "--device", "cpu", "--set", "widths=[32,32]", "--set", "min_steps=60"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_table(make_customers(), out=tmp_path_factory.mktemp("customers"))


@pytest.mark.parametrize("informative", KINDS)
def test_each_kind_of_column_is_learned(informative):
    run = train_table(write_table(make_customers(informative=informative)), min_steps=100)
    assert run.columns == KINDS | {"customer_id": "left out: an ID"}
    assert (
        fwdfwd.load(run.path).evaluate(write_table(make_customers(100, 1, informative))).error <= 5
    )


@settings(max_examples=15)
@given(
    indices=st.lists(st.integers(0, 29), min_size=1),
    name=st.sampled_from(["t.csv", "t.parquet", "t.jsonl"]),
)
def test_prediction_is_the_same_in_any_subset_order_and_format(run, indices, name):
    table = make_customers(30, 1)
    actual = run.predict_proba(write_table(table.iloc[indices], name))
    np.testing.assert_allclose(actual, run.predict_proba(table)[indices], atol=1e-5)


def test_columns_match_by_name_and_a_missing_one_is_named(run):
    table = make_customers(20, 1)
    shuffled = table.iloc[:, ::-1].rename(columns=str.title).assign(extra=1)
    assert np.array_equal(run.predict_proba(write_table(shuffled)), run.predict_proba(table))
    with pytest.raises(fwdfwd.DataError, match="has no column 'plan'"):
        run.predict(table.drop(columns="plan"))


def test_unseen_categories_and_new_gaps_are_predicted(run):
    table = make_customers(40, 1)
    table.loc[::2, ["plan", "joined", "note"]] = "platinum", None, None
    assert run.predict(table).tolist() == table.churn.tolist()
    with pytest.warns(UserWarning, match="no category in column 'plan'"):
        run.predict(table.assign(plan="platinum"))
    with pytest.warns(UserWarning, match="no value in column 'joined'"):
        assert run.predict(table[:1]).tolist() == ["stay"]


@pytest.mark.parametrize(
    ("factor", "message"), [(np.nan, "no value"), (1000, "values near"), (0.01, "values near")]
)
def test_empty_or_rescaled_column_is_rejected(run, factor, message):
    table = make_customers(40, 1)
    estimator = fwdfwd.FFClassifier(widths=[8], epochs=1).fit(table[["spend"]], table.churn)
    for function in run.predict, run.evaluate, run.transform, estimator.predict:
        with pytest.raises(fwdfwd.DataError, match=f"{message}.* column 'spend'"):
            function(table.assign(spend=table.spend * factor))


@pytest.mark.parametrize("shape", [(5, 5), (25,)])
@pytest.mark.parametrize("factors", [(1, 1 / 255), (1 / 255, 1)])
def test_rescaled_pixels_are_rejected(shape, factors):
    pixels = np.random.default_rng(0).integers(256, size=(60, *shape))
    run = fwdfwd.train((pixels * factors[0], np.arange(60) % 2), widths=[8], epochs=1, device="cpu")
    assert len(run.predict(pixels // 3 * factors[0])) == 60
    with pytest.raises(fwdfwd.DataError, match="another scale"):
        run.predict(pixels * factors[1])


def test_missing_value_can_predict_the_label():
    table = make_customers(informative=None)
    table.loc[table.churn == "leave", "spend"] = None
    assert train_table(table, min_steps=60).summary.test_error == 0


def test_blank_row_gets_a_prediction_and_trailing_ones_are_counted():
    train_table(make_noise(60, 2), out="run", epochs=1)
    result = run_command("predict", "run", write_text("x0,x1\n2,1\n,\n-2,1\n,\n"))
    assert len(result.stdout.splitlines()) == 1 + 3
    assert "Excluded blank rows: 1" in result.stderr


@pytest.mark.parametrize("labels", [["-1", "1"], ["TRUE", "FALSE"], ["1.0", "2.0"]])
def test_predictions_keep_the_spelling_of_labels_and_ids(labels):
    run_command(
        "train",
        write_table(make_customers().assign(churn=labels * 120)),
        "--target",
        "churn",
        *TRAIN,
    )
    table = make_customers(3, 1).assign(customer_id=["007", "=1+1", "C2"]).drop(columns="churn")
    rows = run_predict("run", write_table(table, "new.csv"))
    assert [row["customer_id"] for row in rows] == ["007", "'=1+1", "C2"]
    assert [row["prediction"] for row in rows] == [*labels, labels[0]]


def test_summary_lists_the_columns_and_the_excluded_rows():
    table = make_customers().assign(site="north", churn_code=[0, 1] * 120, secret=range(240, 0, -1))
    table.loc[:9, "churn"] = "NA"
    options = "--target", "churn", "--ignore", "secret", "--time", "joined"
    output = run_command("train", write_table(table), *options, *TRAIN, "--set", "epochs=1").stdout
    for line in [
        "Numbers: 'spend'",
        "Categories: 'plan'",
        "Dates: 'joined'",
        "Text: 'note'",
        "Left out (an ID): 'customer_id'",
        "Left out (as asked): 'secret'",
        "Left out (the same in every row): 'site'",
        "Left out (the label in other words): 'churn_code'",
        "Split by time: 'joined'",
        "Excluded rows without a label: 10",
    ]:
        assert line in output


def test_commands_take_the_options_that_describe_a_file():
    table = make_customers()[["spend", "joined", "plan", "churn"]].replace({"stay": "żółć"})
    path = write_table(
        table, "t.txt", sep="~", header=False, encoding="cp1250", date_format="%Y%m%d"
    )
    options = "--no-header", "--delimiter", "~", "--encoding", "cp1250", "--date-format", "%Y%m%d"
    run_command("train", path, "--target", "4", "--type", "2=date", *options, *TRAIN)
    assert fwdfwd.load("run").columns == {"1": "number", "2": "date", "3": "category"}
    assert [row["prediction"] for row in run_predict("run", path)] == table.churn.tolist()
    later = write_text("1;2;3\n2.100;20210301;pro\n")
    assert run_command("predict", "run", later, "--header").exit_code == 2
    assert run_predict("run", later, "--header", "--decimal", ",")[0]["prediction"] == "leave"


def test_evaluation_by_class_and_of_an_unknown_class(run):
    table = make_customers(10, 1).assign(churn=["stay", "leave"] * 3 + ["stay"] * 3 + ["moved"])
    result = json.loads(run_command("evaluate", run.path, write_table(table), "--json").stdout)
    assert result["recall"] == pytest.approx({"leave": 100, "stay": 500 / 6, "moved": 0})
    assert result["balanced_accuracy"] == pytest.approx((100 + 500 / 6) / 3)
    assert (result["test_error"], result["majority_class"]) == (20, "stay")
    assert result["baseline_error"] == pytest.approx(40)


def test_class_of_one_row_is_trained_on():
    table = make_customers()
    table.loc[10, "churn"] = "rare"
    assert train_table(table, epochs=1).classes.tolist() == ["leave", "rare", "stay"]


@pytest.mark.parametrize(
    ("target", "message"),
    [(None, "--target.*'churn'"), ("chrun", "no column 'chrun'")],
)
def test_invalid_target_is_rejected(target, message):
    with pytest.raises(fwdfwd.DataError, match=message):
        train_table(write_table(make_customers()), target=target)


def test_text_columns_have_separate_features():
    fillers = make_customers().note.str.partition(",")[2]
    topics = np.array(["soup", "maps"])
    y = np.arange(240) % 2
    table = pd.DataFrame(
        {"liked": topics[y] + fillers, "disliked": topics[1 - y] + fillers, "churn": y}
    )
    run = train_table(table, widths=[16], min_steps=60)
    assert run.columns == {"liked": "text", "disliked": "text"}
    assert run.summary.test_error == 0


def test_run_on_image_paths_predicts_tables_and_files():
    y = np.arange(60) % 2
    paths = [f"{index}.png" for index in range(60)]
    pixels = np.random.default_rng(0).integers(100, size=(60, 6, 6), dtype=np.uint8)
    pixels[y == 1, :3] += 150
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    table = pd.DataFrame({"scan": paths, "churn": y})
    run = train_table(write_table(table), out="run")
    assert run.predict("t.csv").tolist() == y.tolist()
    assert run.predict("1.png").tolist() == [1]
    assert [row["scan"] for row in run_predict("run", "t.csv")] == paths


@pytest.mark.parametrize("recipe", ["accurate", "paper", "backprop"])
def test_other_recipes_take_tables(recipe):
    run = train_table(make_customers(), recipe=recipe, epochs=40, batch_size=16)
    assert run.summary.test_error < 10
    assert fwdfwd.report(run, data=make_customers()).stat().st_size > 10_000


def test_run_on_a_table_resumes_exactly():
    def interrupt(progress):
        if progress.step == progress.steps // 2:
            raise KeyboardInterrupt

    path = write_table(make_customers().assign(ward=np.arange(240) // 8), "t.xlsx")
    options = {"class_weight": "balanced", "group": "ward", "epochs": 4}
    with pytest.raises(KeyboardInterrupt):
        train_table(path, out="interrupted", on_step=interrupt, **options)
    expected = train_table(path, **options).scores(path)
    assert np.array_equal(fwdfwd.resume("interrupted").scores(path), expected)
