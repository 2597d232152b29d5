"""Synthetic tables, and functions that save, read and train on them."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import run_command

import fwdfwd
from fwdfwd.data.readers.sources import read
from fwdfwd.data.schema import Schema

KINDS = {"spend": "number", "plan": "category", "joined": "date", "note": "text"}


def make_customers(row_count=240, seed=0, informative="spend"):
    """Return a table with each kind of column. Only the `informative` one predicts `churn`."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    bits = {name: y if name == informative else rng.integers(2, size=row_count) for name in KINDS}
    fillers = rng.choice(["café", "today", "again", "phone", "bill", "shop"], (row_count, 4))
    days = pd.to_timedelta(400 * bits["joined"] + rng.integers(300, size=row_count), "D")
    plans = np.array([["free", "basic"], ["plus", "pro"]])
    return pd.DataFrame(
        {
            "customer_id": [f"C{seed}{n:04}" for n in range(row_count)],
            "spend": (1000 + 900 * bits["spend"] + 500 * rng.random(row_count)).round(2),
            "plan": plans[bits["plan"], rng.integers(2, size=row_count)],
            "joined": pd.Timestamp("2021-01-01") + days,
            "note": [
                f"{['happy', 'angry'][bit]}, {' '.join(words)}"
                for bit, words in zip(bits["note"], fillers, strict=True)
            ],
            "churn": np.array(["stay", "leave"])[y],
        }
    )


def make_noise(row_count=200, column_count=8, seed=0):
    """Return a table whose `churn` cannot be predicted."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, column_count)).round(3)).add_prefix("x")
    return table.assign(churn=rng.choice(["stay", "leave"], row_count))


def write_table(table, name="t.csv", **options):
    if name.endswith(".xlsx"):
        table.to_excel(name, index=False, **options)
    elif name.endswith(".jsonl"):
        table.to_json(name, orient="records", lines=True, date_format="iso")
    elif name.endswith(".parquet"):
        table.to_parquet(name, index=False)
    else:
        table.to_csv(name, index=False, **{"sep": "\t" if ".tsv" in name else ",", **options})
    return name


def write_text(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def read_table(source, **options):
    """Infer a schema, as training does, and return the data set."""
    return read(source, schema=Schema(target="churn").with_options(**options))


def write_column(cells, name="t.csv", **options):
    """Save `cells` as the column "value", beside labels."""
    labels = [["stay", "leave"][index % 2] for index in range(len(cells))]
    return write_table(pd.DataFrame({"value": cells, "churn": labels}), name, **options)


def parse_later(training_cells, cells, sep=",", **options):
    """Return the values of `cells` under the schema that `training_cells` give."""
    schema = read_table(write_column(training_cells)).schema.with_options(**options)
    return (
        read(write_column(cells, "new.csv", sep=sep), False, schema).main.x.numbers[:, 0].tolist()
    )


def train_table(data, **options):
    return fwdfwd.train(data, **{"target": "churn", "device": "cpu", "widths": [32, 32], **options})


def run_predict(*arguments):
    return list(csv.DictReader(io.StringIO(run_command("predict", *arguments).stdout)))
