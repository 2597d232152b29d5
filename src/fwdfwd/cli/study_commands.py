"""The commands that work on many runs: sweep, reproduce and report."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import fwdfwd
from fwdfwd import studies
from fwdfwd.cli import sweep_results
from fwdfwd.cli.console import print_stderr, report_to_stderr
from fwdfwd.cli.options import (
    DATA_HELP,
    Column,
    DateFormat,
    Decimal,
    Delimiter,
    Device,
    Encoding,
    Group,
    Header,
    Id,
    Ignore,
    ImageSize,
    Json,
    Overrides,
    Overwrite,
    Plugin,
    Recipe,
    SampleWeight,
    Target,
    Task,
    Test,
    Time,
    Types,
)
from fwdfwd.cli.parsing import get_read_options, parse_settings, parse_variations

if TYPE_CHECKING:
    from fwdfwd.sweeps.results import Sweep

app = typer.Typer()

Jobs = Annotated[
    int | None, Option(metavar="N", help="Processes. [default: one per core; 1 on a GPU]")
]
Dask = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="[default: a directory in ./runs]")]


@app.command()
def sweep(
    context: typer.Context,
    data: Annotated[str | None, Argument(metavar="[DATA]", help=DATA_HELP)] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=V1,V2", help="Values to try, as in 'widths=[64],[64,64]'. Repeatable."),
    ] = None,
    file: Annotated[Path | None, Option(metavar="FILE.toml", help="A sweep file.")] = None,
    test: Test = None,
    target: Target = None,
    task: Task = None,
    sample_weight: SampleWeight = None,
    ignore: Ignore = None,
    id: Id = None,
    column: Column = None,
    group: Group = None,
    time: Time = None,
    types: Types = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    image_size: ImageSize = None,
    recipe: Recipe = None,
    overrides: Overrides = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Runs of each cell. [default: 3]")
    ] = None,
    jobs: Jobs = None,
    dask: Dask = None,
    device: Device = "auto",
    out: Out = None,
    plugins: Plugin = None,
    as_json: Json = False,
) -> None:
    """Train a grid of settings over several seeds, and rank it. Run it again to continue."""
    if data and not file and data.lower().endswith(".toml"):
        file = Path(data)
        data = None
    with report_to_stderr():
        result = fwdfwd.sweep(
            data,
            parse_variations(vary or []),
            file=file,
            test=test,
            **get_read_options(context),
            recipe=recipe,
            settings=parse_settings(overrides or []),
            seeds=seeds,
            jobs=jobs,
            dask=dask,
            device=device,
            out=out,
        )
    if as_json:
        print(json.dumps({"sweep": str(result.path), "cells": result.rows()}))
    else:
        print(sweep_results.format_sweep(result, plugins or []))
    _exit_if_all_runs_failed(result)


@app.command()
def reproduce(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[STUDY]...", help=f"{', '.join(studies.NAMES)}. [default: all]"),
    ] = None,
    scale: Annotated[
        str | None,
        Option(metavar="SIZE", help="quick (a smoke test), standard (the default) or full."),
    ] = None,
    mnist: Annotated[str | None, Option(metavar="DATA", help="A local copy of MNIST.")] = None,
    imdb: Annotated[str | None, Option(metavar="DATA", help="A local copy of aclImdb.")] = None,
    overrides: Overrides = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Runs of each cell. [default: 3 if close, else 1]")
    ] = None,
    jobs: Jobs = None,
    dask: Dask = None,
    device: Device = "auto",
    out: Out = None,
    print_file: Annotated[
        bool, Option("--print", help="Print one study's sweep file, to copy and edit.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Rerun the paper's studies, and judge each of its claims. Run it again to continue."""
    with report_to_stderr():
        if print_file:
            if not names or len(names) > 1:
                raise fwdfwd.SettingsError(f"--print takes one of: {', '.join(studies.NAMES)}.")
            if scale not in (None, "full") or overrides or seeds is not None:
                raise fwdfwd.SettingsError(
                    "--print gives the full size. Pass --set and --seeds to `fwdfwd sweep`."
                )
            print(studies.get_study_path(names[0]).read_text("utf-8"), end="")
            return
        result = fwdfwd.reproduce(
            *names or (),
            scale=scale or "standard",
            mnist=mnist,
            imdb=imdb,
            settings=parse_settings(overrides or []),
            seeds=seeds,
            jobs=jobs,
            dask=dask,
            device=device,
            out=out,
        )
    record = {"sweep": str(result.path), **result.model_dump(include={"claims", "tables", "notes"})}
    print(json.dumps(record) if as_json else sweep_results.format_claims(result))
    _exit_if_all_runs_failed(result)


@app.command()
def report(
    subjects: Annotated[
        list[Path],
        Argument(metavar="RUN_OR_DIR...", help="Runs, directories of runs, sweeps or studies."),
    ],
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Rows to use instead of the test split.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="[default: report.html, in RUN_OR_DIR if there is only one]"),
    ] = None,
    figures: Annotated[
        str | None, Option(metavar="png|svg", help="Also save each figure as a file.")
    ] = None,
    include_contents: Annotated[
        bool, Option("--include-contents", help="Show the contents and IDs of example rows.")
    ] = False,
    overwrite: Overwrite = False,
    plugins: Plugin = None,
) -> None:
    """Write one self-contained HTML page of figures and tables."""
    with report_to_stderr():
        path = fwdfwd.report(
            *subjects,
            data=data,
            out=out,
            figures=figures,
            include_contents=include_contents,
            overwrite=overwrite,
        )
    print(path)


def _exit_if_all_runs_failed(result: "Sweep") -> None:
    if not any(run.summary for cell in result.cells for run in cell.runs):
        print_stderr("Error: every run failed.")
        raise typer.Exit(2)
