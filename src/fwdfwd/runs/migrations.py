"""Conversion of older manifests to the current format. Stored files are never modified."""

from typing import Any

DATE_ORDERS = {"day first": "DMY", "month first": "MDY"}
FIRST_YEAR = 1977  # Format 1 read two-digit years as within 50 years of its release.
MISSING_SINCE_FORMAT_2 = {"na", "n/a", "?"}


def migrate_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's values with the current fields. `format` keeps the stored version."""
    if values["format"] > 1:
        return values
    layout = values.get("layout", {})
    columns = [_migrate_column(*column) for column in layout.get("columns", ())]
    input_names = layout.get("text") or [column["name"] for column in columns]
    classes = map(str, values.get("classes", ()))
    schema = layout | {
        "version": 1,
        "group": "",
        "columns": columns,
        "file_columns": input_names if layout.get("id") is not None else (),
        "file_delimiter": ";" if any(column.get("decimal") == "," for column in columns) else ",",
        "literal_labels": [name for name in classes if name.lower() in MISSING_SINCE_FORMAT_2],
        "image_shape": layout.get("picture", ()),
        "value_scale": (255, True) if layout.get("picture") else None,
    }
    return values | {"input_schema": schema}


def _migrate_column(name: str, kind: str, value_format: str = "", unit: str = "") -> dict[str, Any]:
    column: dict[str, Any] = {"name": name, "kind": kind}
    if kind == "date":
        order = DATE_ORDERS.get(value_format, "")
        return column | {"date_order": order, "time_zone": 0, "first_year": FIRST_YEAR}
    from fwdfwd.data.tables.numbers import normalize_unit  # It imports Arrow, which is slow.

    return column | {"decimal": value_format or ".", "unit": normalize_unit(unit)}
