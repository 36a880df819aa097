"""A row of an input file, and how objects or a grid of cells under a header become rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

_LONGEST_TITLE = 50  # the rows that may stand above a header


class Row(NamedTuple):
    place: str
    """Such as "line 3": where a person would look for it."""
    values: dict[str, Any]
    fault: str | None = None
    from_spreadsheet: bool = False


class AmbiguousCell(str):
    """A cell that may not hold what its writer meant, which matters only if it is relied on."""

    why: str

    def __new__(cls, text: str, why: str = "") -> "AmbiguousCell":
        self = super().__new__(cls, text)
        self.why = why
        return self


def column_key(name: str) -> str:
    """Headers match whatever their letter case and spacing."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def as_row(place: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, {}, f"it is a {type(value).__name__}, and must be an object of named values")


def numbered(values: Iterable[Any]) -> Iterator[Row]:
    return (as_row(f"row {number}", value) for number, value in enumerate(values, 1))


class GridRow(NamedTuple):
    number: int
    cells: list[str]
    fault: str | None = None


def find_header(grid: Iterable[GridRow], wanted: Collection[str]) -> tuple[int, int] | None:
    """The width and number of the first widest row that names a wanted column."""
    found = [
        (max(i for i, cell in enumerate(cells, 1) if cell.strip()), number)
        for number, cells, _ in islice(grid, _LONGEST_TITLE + 1)
        if any(len(cell) < 1000 and column_key(cell) in wanted for cell in cells)
    ]
    return max(found, key=lambda each: each[0], default=None)


def _too_wide(cells: list[str], width: int, unit: str) -> bool:
    """Blank cells past the header are harmless, unless an unquoted 1,000 may have pushed them."""
    if unit == "line" and len(cells) > width and re.search(r"\d\0\d{3}\b", "\0".join(cells)):
        return True
    return bool("".join(cells[width:]).strip())


def under_header(
    source: object, grid: Iterable[GridRow], first: int, unit: str, if_ragged: str
) -> Iterator[Row]:
    """The header is the first row from number `first` on. `unit` is "line" or "row"."""
    header: list[str] = []
    for number, cells, fault in grid:
        place = f"{unit} {number}"
        if number < first:
            continue
        if fault:
            yield Row(place, {}, fault)
        elif not header:
            header = [cell.strip() for cell in cells]
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise ValueError(f"{source}, {place}: two columns are named {twice[0]!r}")
        elif unit == "line" and any(header[len(cells) :]):  # a workbook stores no blank cell
            why = "a cell is missing, so the others may be under the wrong names"
            yield Row(place, {}, f"it has {len(cells)} cells and the header {len(header)}; {why}")
        elif _too_wide(cells, len(header), unit):
            fault = f"it has {len(cells)} cells and the header {len(header)}; {if_ragged}"
            yield Row(place, {}, fault)
        elif [cell.strip() for cell in cells] != header:
            values = {name: x for name, x in zip(header, cells, strict=False) if name}
            yield Row(place, values, from_spreadsheet=True)
