"""The application, and the commands that train. `fwdfwd` imports PyTorch only on first use."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import fwdfwd
from fwdfwd import recipes as recipe_files
from fwdfwd.cli import results, run_commands, study_commands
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
    Plugin,
    Processes,
    Recipe,
    RunPath,
    SampleWeight,
    Target,
    Task,
    Test,
    Time,
    Types,
)
from fwdfwd.cli.parsing import get_read_options, parse_processes, parse_settings

if TYPE_CHECKING:
    from fwdfwd.runs.run import Run

app = typer.Typer(
    help="Train neural networks with the Forward-Forward algorithm. Start with: fwdfwd train",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(run_commands.app)
app.add_typer(study_commands.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fwdfwd {fwdfwd.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    context: typer.Context,
    data: Annotated[str, Argument(metavar="[DATA]", help=DATA_HELP)] = "digits",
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
    folds: Annotated[
        int | None, Option(metavar="N", help="Also cross-validate, keeping groups together.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The random seed. [default: 0]")] = None,
    device: Device = "auto",
    processes: Processes = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run directory. [default: a new one in ./runs]")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Log each epoch to RUN/tensorboard.")
    ] = False,
    plugins: Plugin = None,
    as_json: Json = False,
) -> None:
    """Train a network, and save it in a run directory."""
    with report_to_stderr() as progress:
        settings = parse_settings(overrides or []) | ({} if seed is None else {"seed": seed})
        run = fwdfwd.train(
            data,
            test=test,
            **get_read_options(context),
            folds=folds,
            recipe=recipe,
            settings=settings,
            device=device,
            processes=parse_processes(processes),
            out=out,
            overwrite=overwrite,
            tensorboard=tensorboard,
            on_step=progress.update_step,
            on_epoch=progress.print_epoch,
        )
    _print_run(run, plugins, as_json)


@app.command()
def resume(
    run: RunPath,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="The run's data, if it has moved.")
    ] = None,
    test: Annotated[str | None, Option(metavar="DATA", help="Its test data, likewise.")] = None,
    device: Annotated[str | None, Option(metavar="D", help="[default: the run's]")] = None,
    processes: Processes = None,
    plugins: Plugin = None,
    as_json: Json = False,
) -> None:
    """Finish an interrupted run."""
    with report_to_stderr() as progress:
        resumed_run = fwdfwd.resume(
            run,
            data=data,
            test=test,
            device=device,
            processes=parse_processes(processes),
            on_step=progress.update_step,
            on_epoch=progress.print_epoch,
        )
    _print_run(resumed_run, plugins, as_json)


@app.command()
def recipes(name: Annotated[str | None, Argument(metavar="[NAME]")] = None) -> None:
    """List the recipes, or print one as TOML to copy and edit."""
    if name is None:
        for recipe in recipe_files.NAMES:
            print(f"{recipe:<13} {recipe_files.get_description(recipe)}")
        return
    with report_to_stderr():
        text = recipe_files.read_recipe_text(name)
    print(text, end="")


def _print_run(run: "Run", plugins: list[Path] | None, as_json: bool) -> None:
    if run.summary is None:
        print_stderr(f"{run.path} was saved by an estimator, and has no training left to do.")
        return
    record = {"run": str(run.path), "task": run.task, **run.summary.model_dump()}
    record["columns"] = run.columns
    print(
        json.dumps(record) if as_json else results.format_summary(run, run.summary, plugins or [])
    )
