"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fwdfwd.cli.console import report_to_stderr

DATA_HELP = (
    "digits, mnist, fashion-mnist, cifar10, imdb, shakespeare; a CSV, TSV, xlsx, JSON Lines or "
    "Parquet table; a directory or archive of images or .txt files by class; an .npz or .npy file; "
    "a directory of IDX, .npy or Parquet files; or for a language model, text files."
)
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[str | None, Argument(metavar="[DATA]", help=DATA_HELP)]
Texts = Annotated[
    list[str] | None, Option("--text", metavar="TEXT", help="A text, instead of DATA. Repeatable.")
]
Target = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A table's column to predict. Repeatable for numbers."),
]
Task = Annotated[
    str | None, Option(metavar="NAME", help="classification or regression. [default: inferred]")
]
SampleWeight = Annotated[
    str | None, Option(metavar="COLUMN", help="The weight of each row in training.")
]
Column = Annotated[
    list[str] | None,
    Option(
        "--column", metavar="COLUMN", help="Read this column as text, and use no other. Repeatable."
    ),
]
Ignore = Annotated[
    list[str] | None,
    Option("--ignore", metavar="COLUMN", help="Exclude this column. Repeatable."),
]
Id = Annotated[
    str | None,
    Option("--id", metavar="COLUMN", help="The ID column, or '' for none. [default: inferred]"),
]
Group = Annotated[
    str | None,
    Option(metavar="COLUMN", help="Keep its equal values in one split. [default: a repeating ID]"),
]
Time = Annotated[str | None, Option(metavar="COLUMN", help="Hold out the latest rows by it.")]
Types = Annotated[
    list[str] | None,
    Option(
        "--type", metavar="COLUMN=TYPE", help="number, date, category, text or image. Repeatable."
    ),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of files that are not UTF-8, as in cp1250.")
]
Delimiter = Annotated[
    str | None, Option(metavar="CHAR", help="Between a table's cells: a character, tab or space.")
]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        help="Whether a row names the columns. If not, they are 1, 2, …",
        show_default=False,
    ),
]
Decimal = Annotated[str | None, Option(metavar=".|,", help="A table's decimal separator.")]
DateFormat = Annotated[
    str | None, Option(metavar="FORMAT", help="A table's dates, as in %d/%m/%Y.")
]
ImageSize = Annotated[
    int | None,
    Option(metavar="N", help="Shrink image files to this many pixels a side. [default: 64]"),
]
EarlyExit = Annotated[
    bool, Option("--early-exit", help="Stop each row at the first layer that is confident.")
]
Int8 = Annotated[bool, Option("--int8", help="Use 8-bit products: faster, and less exact.")]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Processes = Annotated[
    int | None,
    Option(metavar="N", help="Divide the layers among N processes. [default: 1, or torchrun's]"),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace any file at the output path.")]
Mode = Annotated[
    str | None, Option(metavar="MODE", help="readout, or goodness for the layers' own scores.")
]
Voters = Annotated[
    str | None,
    Option(metavar="LAYERS", help="Whose scores are summed: all, after-first, last, or as in 2,3."),
]
Test = Annotated[str | None, Option(metavar="DATA", help="Test data, instead of DATA's.")]
Recipe = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="See `fwdfwd recipes`. [default: fast; tables for a table; lm for a text file]",
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in epochs=3. Repeatable."),
]


def _register_plugins(files: list[Path] | None) -> list[Path] | None:
    for file in files or ():
        from fwdfwd.nn.components import register_file

        with report_to_stderr():
            register_file(file)
    return files


Plugin = Annotated[
    list[Path] | None,
    Option(
        "--plugin",
        metavar="FILE.py",
        exists=True,
        dir_okay=False,
        callback=_register_plugins,
        help="Run this file, so that settings can name its components and methods. Repeatable.",
    ),
]
