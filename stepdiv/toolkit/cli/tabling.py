"""Shows and saves a study's tables."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepdiv.core.trace import printable, replacing
from stepdiv.toolkit.cli.terminal import as_plain, out, print_json, print_table


def _text(value: Any) -> Any:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:z.2f}"
    if isinstance(value, tuple):
        middle, low, high = map(_text, value)
        return middle if low == "-" else f"{middle} ({low}, {high})"
    return value


def _record(table: Any) -> dict[str, Any]:
    rows = [
        {name: x._asdict() if hasattr(x, "_asdict") else x for name, x in row.items()}
        for row in table.rows
    ]
    return {"title": table.title, "rows": rows}


def show(tables: Sequence[Any], as_json: bool, path: Path | None = None) -> None:
    records = {"format": "stepdiv.study", "format_version": 1, "tables": [*map(_record, tables)]}
    if path:
        with replacing(path) as file:
            file.write(json.dumps(as_plain(records), indent=1).encode())
    if as_json:
        print_json(records)
        return
    for table in tables:
        headings = list(dict.fromkeys(name for row in table.rows for name in row))
        out.print(printable(table.title), style="bold")
        print_table(headings, [[_text(row.get(name)) for name in headings] for row in table.rows])
        if table.note:
            out.print(table.note + "\n")
    out.print("In brackets: 95% bootstrap intervals, with whole problems drawn.")
