"""How a source is read: the user's options, and what training inferred from the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypedDict, Unpack, get_args

from fwdfwd.errors import SettingsError

ColumnKind = Literal["number", "date", "category", "text", "image"]
Names = str | Sequence[str]
TaskName = Literal["classification", "regression"]

VERSION = 3  # Of the rules for labels, texts and splits. A run keeps those that it started with.
IMAGE_SIZE = 64
LARGEST_IMAGE_SIZE = 1024
FIELD_SEPARATOR = "\x1f\n"  # Between the cells of a row's text columns.
TITLES = {"number": "Numbers", "date": "Dates", "category": "Categories", "text": "Text"}
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class FileOptions(TypedDict, total=False):
    """Options that describe one file. docs/tables.md explains each."""

    column: Names | None
    encoding: str | None
    delimiter: str | None
    header: bool | None
    decimal: str | None
    date_format: str | None


class ReadOptions(FileOptions, total=False):
    """Options that also describe the training task."""

    target: Names | None
    task: str | None
    sample_weight: str | None
    ignore: Names | None
    id: str | None
    group: str | None
    time: str | None
    types: Mapping[str, str] | None
    image_size: int | None


@dataclass(frozen=True)
class Column:
    """How the cells of one input column are parsed."""

    name: str
    kind: ColumnKind
    is_complete: bool = False  # No training value was missing.
    decimal: str = "."
    unit: str = ""
    magnitudes: tuple[float, float] | None = None  # The usual range of nonzero absolute values.
    date_order: str = ""  # "DMY", "MDY" or "YMD". Empty if the training values showed none.
    time_zone: int | Literal["none", "mixed"] = "none"  # An int is a UTC offset in seconds.
    first_year: int | None = None  # Start of the century of two-digit years.
    literals: tuple[str, ...] = ()  # Categories that differ only in spelling, and stay distinct.


@dataclass(frozen=True)
class Schema:
    """Everything that reading depends on. It is stored with a run, and applied to later data.

    The inputs of a table are `text`, `image_column` or `columns`. For `id` and `group`, None means
    that the column is still to be inferred, and "" that there is none.
    """

    target: str | None = None
    other_targets: tuple[str, ...] = ()
    task: TaskName | None = None
    sample_weight: str | None = None
    text: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    id: str | None = None
    group: str | None = None
    time: str | None = None
    types: tuple[tuple[str, ColumnKind], ...] = ()
    image_size: int | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    needs_labels: bool = True
    is_corpus: bool = False  # Whether the source is one running text, for a language model.

    version: int = VERSION
    file_columns: tuple[str, ...] = ()  # All columns of the training table, in order.
    file_delimiter: str = ","
    columns: tuple[Column, ...] = ()
    target_columns: tuple[Column, ...] = ()  # Of a regression.
    image_column: str = ""
    time_column: Column | None = None
    left_out: tuple[tuple[str, str], ...] = ()  # Column names and reasons.
    literal_labels: tuple[str, ...] = ()  # Labels that are neither merged nor treated as missing.
    label_spellings: tuple[tuple[str, str], ...] = ()  # `str(label)`, and the file's spelling.
    value_scale: tuple[float, bool] | None = None  # The result of `arrays.measure_scale`.
    image_shape: tuple[int, ...] = ()
    bit_depths: tuple[int, ...] = ()  # Of the training image files: 8, 16 or both.
    pixel_minimum: int = 0  # The 16-bit values that map to 0 and 255.
    pixel_maximum: int = 65535
    background: int = 255  # The grey level behind transparent pixels.

    def with_options(self, **options: Unpack[ReadOptions]) -> Self:
        """Return a copy with every option that is not None validated and applied."""
        values: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        if unknown := values.keys() - ReadOptions.__annotations__:
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        for option, field in ("column", "text"), ("ignore", "ignore"):
            if names := values.pop(option, ()):
                values[field] = (names,) if isinstance(names, str) else tuple(map(str, names))
        if isinstance(values.get("target"), list | tuple):
            first, *others = dict.fromkeys(map(str, values.pop("target") or [""]))
            values |= {"target": first, "other_targets": tuple(others)} if first else {}
        if not isinstance(values.get("sample_weight", ""), str | int):
            raise SettingsError(
                "sample_weight names a column of a table. For an array of weights, use "
                "FFClassifier or FFRegressor."
            )
        for key in values.keys() & {"target", "sample_weight", "id", "group", "time"}:
            values[key] = str(values[key])
        if "types" in values:
            values["types"] = tuple((str(name), kind) for name, kind in values["types"].items())
        if "delimiter" in values:
            values["delimiter"] = DELIMITER_NAMES.get(values["delimiter"], values["delimiter"])
        _validate_options(values)
        return replace(self, **values) if values else self

    @property
    def target_names(self) -> tuple[str, ...]:
        return (self.target, *self.other_targets) if self.target else ()

    @property
    def infers_task(self) -> bool:
        """Whether the targets are still to decide between classification and regression."""
        return self.task is None and self.version > 2 and self.needs_labels

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the table columns that the model takes."""
        if self.image_column:
            return (self.image_column,)
        return self.text or tuple(column.name for column in self.columns)

    def name_by_position(self, count: int) -> list[str]:
        """Name `count` columns that have no header: as in training if possible, or 1, 2 and on."""
        unlabelled = [name for name in self.file_columns if name not in self.target_names]
        numbered = [str(number) for number in range(1, count + 1)]
        candidates = list(self.file_columns), unlabelled, list(self.input_names), numbered
        return next(names for names in candidates if len(names) == count)

    def describe_columns(self) -> dict[str, str]:
        """Map each column's name to its kind, or to the reason why it was left out."""
        kinds = dict.fromkeys(self.input_names, "image" if self.image_column else "text")
        kinds |= {column.name: column.kind for column in self.columns}
        return kinds | {name: f"left out: {reason}" for name, reason in self.left_out}

    def format_summary(self) -> list[str]:
        """Return one line for each kind of column, and for each reason to leave one out."""
        groups: dict[str, list[str]] = {}
        for name, kind in self.describe_columns().items():
            reason = kind.partition(": ")[2]
            title = f"Left out ({reason})" if reason else TITLES.get(kind, "Images")
            groups.setdefault(title, []).append(name)
        groups["Split by group"] = [self.group] if self.group else []
        groups["Split by time"] = [self.time] if self.time else []
        return [f"{title}: {format_names(names)}" for title, names in groups.items() if names]


def format_names(names: Sequence[str], limit: int = 20) -> str:
    """Quote at most `limit` names for a message."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name[:40]) for name in names[:limit]) + suffix


def _validate_options(values: Mapping[str, Any]) -> None:
    if values.get("image_size", IMAGE_SIZE) not in range(2, LARGEST_IMAGE_SIZE + 1):
        size = values["image_size"]
        raise SettingsError(f"image_size must be 2 to {LARGEST_IMAGE_SIZE}, not {size}.")
    if values.get("task", "regression") not in get_args(TaskName):
        raise SettingsError(f"task must be classification or regression, not {values['task']!r}.")
    if values.get("other_targets") and values.get("task") == "classification":
        raise SettingsError("Classification takes one target. Several targets must be numbers.")
    if values.get("decimal", ".") not in (".", ","):
        raise SettingsError(f"decimal must be '.' or ',', not {values['decimal']!r}.")
    if len((delimiter := values.get("delimiter", ",")).encode()) != 1 or delimiter in '"\r\n':
        raise SettingsError(f"delimiter must be one character, tab or space, not {delimiter!r}.")
    if "%" not in (date_format := values.get("date_format", "%")):
        raise SettingsError(f"date_format must be like %d/%m/%Y, not {date_format!r}.")
    for name, kind in values.get("types", ()):
        if kind not in get_args(ColumnKind):
            kinds = ", ".join(get_args(ColumnKind))
            raise SettingsError(f"The type of column {name!r} must be one of {kinds}: {kind!r}.")
