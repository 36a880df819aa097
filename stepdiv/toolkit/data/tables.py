"""Turns a grid of cells, from a text file or a workbook, into rows under their header."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from stepdiv.toolkit.data.rows import Row, column_key

LONGEST_TITLE = 50  # the rows that may stand above a header


class Record(NamedTuple):
    number: int
    cells: list[str]
    fault: str | None = None


def find_header(opening: Iterable[Record], wanted: Collection[str]) -> tuple[int, int] | None:
    """The width and number of the first widest record that names a wanted column."""
    found = [
        (max(i for i, cell in enumerate(cells, 1) if cell.strip()), number)
        for number, cells, _ in opening
        if any(len(cell) < 1000 and column_key(cell) in wanted for cell in cells)
    ]
    return max(found, key=lambda each: each[0], default=None)


def _too_wide(cells: list[str], width: int, unit: str) -> bool:
    """Blank cells past the header are harmless, unless an unquoted 1,000 may have pushed them."""
    if unit == "line" and len(cells) > width and re.search(r"\d\0\d{3}\b", "\0".join(cells)):
        return True
    return bool("".join(cells[width:]).strip())


def under_header(
    source: object, records: Iterable[Record], first: int, unit: str, if_ragged: str
) -> Iterator[Row]:
    """The header is the first record from number `first` on. `unit` is "line" or "row"."""
    header: list[str] = []
    damaged = False  # after a stray quote, a short row may be a piece of a cell
    for number, cells, fault in records:
        place = f"{unit} {number}"
        if number < first:
            continue
        if fault:
            damaged = True
            yield Row(place, {}, fault)
        elif not header:
            header = [cell.strip() for cell in cells]
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise ValueError(f"{source}, {place}: two columns are named {twice[0]!r}")
        elif _too_wide(cells, len(header), unit) or (damaged and len(cells) < len(header)):
            fault = f"it has {len(cells)} cells and the header {len(header)}; {if_ragged}"
            yield Row(place, {}, fault)
        elif [cell.strip() for cell in cells] != header:
            values = {name: x for name, x in zip(header, cells, strict=False) if name}
            yield Row(place, values, from_spreadsheet=True)
