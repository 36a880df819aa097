"""Reads the rows of a study's file, of which some cells hold a list or name images."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stepdiv._extras import optional
from stepdiv.toolkit.files.fields import is_blank, structured
from stepdiv.toolkit.files.table_rows import AmbiguousCell, Row, column_key


def converted(rows: Iterable[Any], convert: Callable[[Any], Any], faults: list[str]) -> list[Any]:
    """A row that cannot be converted adds its place and the reason to `faults`."""
    found = []
    for row in rows:
        try:
            found.append(convert(row))
        except (TypeError, ValueError) as error:
            faults.append(f"{row.place}: {error}")
    return found


def require_some(found: list[Any], source: str, faults: list[str]) -> None:
    if not found:
        raise ValueError(
            f"nothing in {source} can be used; {faults[0] if faults else 'it is empty'}"
        )


def cells_of(row: Row, wanted: str) -> dict[str, Any]:
    """The cells that are not blank, of the columns whose key matches the pattern."""
    if row.fault:
        raise ValueError(row.fault)
    cells = {}
    for name, value in row.values.items():
        if re.fullmatch(wanted, key := column_key(name)) and not is_blank(value):
            if key in cells:
                raise ValueError(f"it has two columns for {key}")
            if isinstance(value, AmbiguousCell):
                raise ValueError(f"its {name} {value!r} {value.why}")
            cells[key] = value
    return cells


def listed(value: Any) -> list[Any]:
    """A cell as a list: JSON, or parts between "|||", or else its lines."""
    value = structured(value)
    if is_blank(value):
        return []
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        raise ValueError(f"{value!r:.60} is an object, and must be text or a list")
    if re.match(r"""\s*\[\s*["']""", str(value)):
        raise ValueError(f"{value!r:.60} looks like a list, and is not valid JSON")
    parts = str(value).split("|||") if "|||" in str(value) else str(value).splitlines()
    return [part.strip() for part in parts if part.strip()]


def images_in(value: Any, source: str) -> list[Any]:
    """Paths count from the folder of the file that gives them."""
    images = []
    for name in listed(value):
        try:
            with optional("PIL.Image", "judge").open(Path(source).parent / str(name)) as image:
                images.append(image.convert("RGB"))
        except OSError as error:
            raise ValueError(f"its image {name!r} cannot be read: {error}") from None
    return images
