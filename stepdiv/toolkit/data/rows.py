"""A row of an input file, and the limits that every format keeps."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

LARGEST_FILE = 2_000_000_000  # bytes
LARGEST_ROW = 20_000_000  # characters
DEEPEST = 100  # levels of lists and objects

TOO_LONG = f"it is over the limit of {LARGEST_ROW:,} characters for a row"
TOO_DEEP = f"it is nested deeper than the limit of {DEEPEST} levels"


class Row(NamedTuple):
    place: str
    """Such as "line 3": where a person would look for it."""
    values: dict[str, Any]
    fault: str | None = None
    from_spreadsheet: bool = False


class Doubtful(str):
    """A cell that may not hold what its writer meant, which matters only if it is relied on."""

    why: str

    def __new__(cls, text: str, why: str = "") -> "Doubtful":
        self = super().__new__(cls, text)
        self.why = why
        return self


def column_key(name: str) -> str:
    """Headers match whatever their letter case and spacing."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def check_size(path: Path, size: int, limit: int = LARGEST_FILE, unit: str = "bytes") -> None:
    if size > limit:
        raise ValueError(f"{path} is over the limit of {limit:,} {unit}; split it into parts")


def measure(value: Any) -> int:
    """Its characters, with one more for each value. A ValueError says if it is past a limit."""
    size, level = 0, [value]
    for _ in range(DEEPEST + 1):
        size += len(level) + sum(len(x) for x in level if isinstance(x, str | bytes))
        if size > LARGEST_ROW:
            raise ValueError(TOO_LONG)
        nests = [x for x in level if isinstance(x, dict | list | tuple)]
        if not nests:
            return size
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    raise ValueError(TOO_DEEP)


def within_limits(rows: Iterable[Row], path: Path | None = None) -> Iterator[Row]:
    """A row past a limit becomes a fault. With `path`, rows past the limit together are refused."""
    total = 0
    for row in rows:
        try:
            total += measure(row.values)
        except ValueError as error:
            row = Row(row.place, {}, str(error))
        if path:
            check_size(path, total, unit="characters in its cells")
        yield row
