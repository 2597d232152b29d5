"""Parsers for the values of command-line options."""

import os
import re
import tomllib
from typing import Any

import typer

from fwdfwd.config.overrides import nest_assignments
from fwdfwd.errors import SettingsError


def parse_value(text: str) -> Any:
    """Read TOML, allowing bare words, a bare leading point, and lists without brackets."""
    text = text.strip()
    toml = re.sub(r"(?<![\w./])\.(?=\d)", "0.", text)
    toml = re.sub(r"(?<==)\s*([a-z]+)\s*(?=[,}])", r'"\1"', toml)
    for candidate in (toml, f"[{toml}]") if text else ():
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    return text


def parse_settings(assignments: list[str]) -> dict[str, Any]:
    """Convert KEY=VALUE and KEY.FIELD=VALUE to a nested mapping."""
    pairs = [
        _split_assignment(assignment, "--set takes KEY=VALUE, as in epochs=3")
        for assignment in assignments
    ]
    return nest_assignments((key, parse_value(text)) for key, text in pairs)


def parse_variations(assignments: list[str]) -> dict[str, list[Any]]:
    """Convert each KEY=V1,V2 to a list. Commas inside brackets, braces or quotes do not split."""
    variations: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, text = _split_assignment(assignment, "--vary takes KEY=V1,V2, as in epochs=3,6")
        items = re.findall(r"""(?:\[[^]]*]|\{[^}]*}|"[^"]*"|[^,])+""", text)
        literals = [item.strip() for item in items if item.strip()]
        if len(set(literals)) < len(literals):
            raise SettingsError(
                f"--vary {key} has a value twice. A comma separates the values to try, so a list "
                "needs brackets: 'widths=[64],[64,64]'."
            )
        variations.setdefault(key, []).extend(map(parse_value, literals))
    for key, values in variations.items():
        if len(values) == 1 and isinstance(values[0], list):
            raise SettingsError(
                f"--vary {key} has one value, a list by layer. To try each, drop the brackets; "
                "to fix the list, use --set."
            )
    return variations


def get_read_options(context: typer.Context) -> dict[str, Any]:
    """Return those of a command's options that describe its data, as keyword arguments."""
    from fwdfwd.data.schema import ReadOptions

    options = {
        key: value for key, value in context.params.items() if key in ReadOptions.__annotations__
    }
    options = {key: value for key, value in options.items() if value not in (None, (), [])}
    if "types" in options:
        if not all("=" in assignment for assignment in options["types"]):
            raise SettingsError("--type takes COLUMN=TYPE, as in zip=category.")
        options["types"] = dict(assignment.rsplit("=", 1) for assignment in options["types"])
    return options


def _split_assignment(assignment: str, usage: str) -> tuple[str, str]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise SettingsError(f"{usage}, not {assignment!r}.")
    return name.strip().replace("-", "_"), text


def parse_processes(process_count: int | None) -> Any:
    """Return the `processes` argument of `train`: "torchrun" if its variables are set."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        return 1 if process_count is None else process_count
    if process_count is not None:
        raise SettingsError("Under torchrun, omit --processes, and use --nproc-per-node.")
    return "torchrun"


def parse_layers(text: str | None) -> Any:
    """Read a word such as `last`, or layer numbers such as `2,3`."""
    value = None if text is None else parse_value(text)
    return [value] if isinstance(value, int) else value
