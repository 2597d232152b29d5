"""CSV output with protection against formula injection."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fwdfwd.core.outputs import write_file

# Text that a spreadsheet would evaluate. A plain number such as -1 is safe.
FORMULA = re.compile(r"\s*(?:[=@]|[+-](?!\d*\.?\d*$))")


def escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if it is a string that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows`, which must have the same keys, to `path` under a header of those keys."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(escape_formula, row.values()) for row in rows)
    write_file(path, buffer.getvalue())
