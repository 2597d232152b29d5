"""The commands that use a trained run."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fwdfwd
from fwdfwd.cli import csv_output, results
from fwdfwd.cli.console import print_stderr, report_to_stderr
from fwdfwd.cli.options import (
    Column,
    Data,
    DateFormat,
    Decimal,
    Delimiter,
    Device,
    EarlyExit,
    Encoding,
    Header,
    Int8,
    Json,
    Mode,
    OptionalData,
    Overwrite,
    Plugin,
    RunPath,
    Target,
    Texts,
    Voters,
)
from fwdfwd.cli.parsing import get_read_options, parse_layers
from fwdfwd.core.escaping import escape_controls
from fwdfwd.core.outputs import check_replaceable, write_atomically

app = typer.Typer()

# JSON has each of these as test_NAME.
TEST_METRICS = {"error", "errors", "auc", "log_loss", "loss", "bits_per_byte", "tokens"}
TEST_METRICS |= {"rmse", "mae", "r2", "coverage"}
VALIDATION_KEYS = {"regression": "validation_rmse", "language modelling": "validation_loss"}


@app.command()
def evaluate(
    context: typer.Context,
    run: RunPath,
    data: Data,
    target: Target = None,
    column: Column = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    inference: Mode = None,
    voters: Voters = None,
    early_exit: EarlyExit = False,
    int8: Int8 = False,
    context_length: Annotated[
        int | None, Option(metavar="N", help="Score a language model in shorter windows.")
    ] = None,
    device: Device = "auto",
    plugins: Plugin = None,
    as_json: Json = False,
) -> None:
    """Measure a run's error, by each inference mode and layer, or a language model's loss."""
    with report_to_stderr():
        loaded_run = fwdfwd.load(run, device=device, int8=int8)
        is_language_model = loaded_run.settings.is_language_model
        options = _get_predict_options(context)
        if is_language_model:
            options["context_length"] = context_length
        elif context_length is not None:
            raise fwdfwd.SettingsError("--context-length is for a language model.")
        evaluation: Any = loaded_run.evaluate(data, **options)
    if as_json:
        record = {"run": str(run), "epochs": len(loaded_run.history)}
        latest = loaded_run.summary or next(reversed(loaded_run.history), None)
        validation_key = VALIDATION_KEYS.get(loaded_run.task, "validation_error")
        for key in validation_key, "samples_per_second", "train_seconds":
            record[key] = getattr(latest, key, None)
        for key, value in asdict(evaluation).items():
            record[f"test_{key}" if key in TEST_METRICS else key] = value
        print(json.dumps(record))
    elif is_language_model:
        print(results.format_text_evaluation(evaluation))
    elif loaded_run.task == "regression":
        print(results.format_regression_evaluation(evaluation))
    else:
        print(results.format_evaluation(evaluation, loaded_run.settings))


@app.command()
def generate(
    run: RunPath,
    prompt: Annotated[str, Option(metavar="TEXT", help="The start of the text.")] = "",
    length: Annotated[int, Option(metavar="N", help="The number of tokens to add.")] = 500,
    temperature: Annotated[
        float, Option(metavar="T", help="Higher is more random. 0 takes the likeliest token.")
    ] = 0.8,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Choose among only the K likeliest tokens.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="The same seed gives the same text. [default: random]")
    ] = None,
    block_count: Annotated[
        int | None, Option(metavar="N", help="Run only the first N blocks, which is faster.")
    ] = None,
    device: Device = "cpu",
    plugins: Plugin = None,
) -> None:
    """Print a prompt, and a language model's continuation of it."""
    with report_to_stderr():
        pieces = fwdfwd.load(run, device=device).stream_text(
            prompt,
            length=length,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
            block_count=block_count,
        )
    try:
        for piece in pieces:
            print(escape_controls(piece), end="", flush=True)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    finally:
        if sys.stdout.isatty():  # A file gets exactly the text, and a shell's prompt a new line.
            print()


@app.command()
def predict(
    context: typer.Context,
    run: RunPath,
    data: OptionalData = None,
    texts: Texts = None,
    column: Column = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    all_classes: Annotated[
        bool, Option("--all-classes", help="Add a column with each class's probability.")
    ] = False,
    interval: Annotated[
        float | None,
        Option(metavar="P", help="Add low and high bounds that hold this fraction, as in 0.9."),
    ] = None,
    inference: Mode = None,
    voters: Voters = None,
    early_exit: EarlyExit = False,
    int8: Int8 = False,
    device: Device = "auto",
    plugins: Plugin = None,
) -> None:
    """Print each row's predicted class and its probability, or its number, as CSV."""
    with report_to_stderr():
        source = _select_source(data, texts)
        loaded_run = fwdfwd.load(run, device=device, int8=int8)
        options = _get_predict_options(context)
        predictions: Any
        is_numeric = interval is not None or (loaded_run.task == "regression" and not all_classes)
        if is_numeric:
            predictions = loaded_run.predict_interval(source, interval, **options)
        else:
            predictions = loaded_run.classify(source, **options)
    if is_numeric:
        target_names = [bins.name for bins in loaded_run.manifest.bins]
        csv_output.write_estimates(predictions, target_names, sys.stdout)
        return
    spellings = dict(loaded_run.manifest.input_schema.label_spellings)
    names = [spellings.get(str(label), label) for label in loaded_run.classes.tolist()]
    csv_output.write_predictions(predictions, names, all_classes, sys.stdout)


@app.command()
def embed(
    context: typer.Context,
    run: RunPath,
    data: OptionalData = None,
    texts: Texts = None,
    column: Column = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    split: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="test, or train for all other rows. [default: test, if DATA has one]",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.npy", help="Write a new NumPy file, instead of CSV.")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    plugins: Plugin = None,
) -> None:
    """Print each row's learned features, as CSV."""
    with report_to_stderr():
        if out and (out.suffix != ".npy" or not out.parent.is_dir()):
            raise fwdfwd.ExportError(f"{out} must end in .npy, and be in a directory that exists.")
        if out:
            check_replaceable(out, None, overwrite, fwdfwd.ExportError)
        source = _select_source(data, texts)
        loaded_run = fwdfwd.load(run, device=device)
        embedding = loaded_run.embed(source, split=split, **get_read_options(context))  # type: ignore[arg-type]
        if out:
            import numpy as np

            with write_atomically(out, fwdfwd.ExportError) as file:
                np.save(file, embedding.features)
            row_count, feature_count = embedding.features.shape
            print_stderr(f"Wrote {row_count:,} rows of {feature_count:,} to {out}")
            return
    csv_output.write_features(embedding, sys.stdout)


@app.command()
def export(
    run: RunPath,
    file: Annotated[Path, Argument(metavar="FILE.onnx")],
    inference: Mode = None,
    voters: Voters = None,
    features: Annotated[
        bool, Option("--features", help="Give the features of `embed`, and no probabilities.")
    ] = False,
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="Rows to verify on. [default: the run's data]"),
    ] = None,
    overwrite: Overwrite = False,
    plugins: Plugin = None,
) -> None:
    """Write a run as ONNX: raw rows in, and probabilities or predicted numbers out."""
    with report_to_stderr():
        options: dict[str, Any] = {"inference": inference, "voters": parse_layers(voters)}
        path = fwdfwd.export(
            run, file, features=features, data=data, overwrite=overwrite, **options
        )
    print(path)


def _select_source(data: str | None, texts: list[str] | None) -> object:
    if (data is None) == (not texts):
        raise fwdfwd.DataError("Give DATA or --text, and not both.")
    return texts or data


def _get_predict_options(context: typer.Context) -> dict[str, Any]:
    options = {key: context.params[key] for key in ("inference", "early_exit")}
    return options | {"voters": parse_layers(context.params["voters"])} | get_read_options(context)
