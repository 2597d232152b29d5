"""Overrides of settings, as the nested mapping that TOML would give."""

from collections.abc import Iterable
from typing import Any


def nest_assignments(assignments: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Collect KEY and KEY.FIELD assignments into a mapping. A later one replaces an earlier one."""
    nested: dict[str, Any] = {}
    for name, value in assignments:
        key, _, field = name.partition(".")
        if field:
            previous = nested.get(key)
            nested[key] = (previous if isinstance(previous, dict) else {}) | {field: value}
        else:
            nested[key] = value
    return nested
