"""Results as tables that print well."""

import math
from dataclasses import dataclass, field
from typing import Any

from stepdiv.core.trace import printable


def _text(value: Any) -> str:
    if isinstance(value, tuple):  # a value and its interval
        middle, low, high = map(_text, value)
        return middle if low == "-" else f"{middle} ({low}, {high})"
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:z.2f}"
    return "-" if value is None else printable(str(value))


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    note: str = ""

    def __str__(self) -> str:
        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = [[_text(name), *(_text(row.get(name)) for row in self.rows)] for name in names]
        padded = ([text.ljust(max(map(len, column))) for text in column] for column in columns)
        lines = ("  " + "  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
        return "\n".join([printable(self.title), *lines, self.note]).rstrip() + "\n"
