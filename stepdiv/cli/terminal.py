"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.status import Status
from rich.table import Table
from rich.text import Text

from stepdiv.core.trace import Trace, number, printable, shakiest_step, shown_columns

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# Models' and users' text must never be read as markup.
out = Console(markup=False, highlight=False, emoji=False)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    messages.print(printable(text), soft_wrap=True)


def fail(text: str) -> NoReturn:
    note(f"error: {text}")
    sys.exit(1)


def progress() -> Progress:
    label = TextColumn("{task.description}", markup=False)
    return Progress(label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=messages)


def working(label: str) -> Status:
    return messages.status(Text(printable(label)))


def as_plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so they are written as null."""
    print(json.dumps(as_plain(value), indent=2))


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return number(float(value))
    return "-" if value is None else printable(str(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> None:
    table = Table(
        box=box.SIMPLE_HEAD,
        title=printable(title),
        title_justify="left",
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for heading in headings:
        table.add_column(printable(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    out.print(table)


def print_steps(trace: Trace) -> None:
    """The steps beside their numbers, with the one of the highest entropy marked."""
    columns, shakiest = shown_columns(trace), shakiest_step(trace)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("step", *columns):
        table.add_column(printable(heading), justify="right", no_wrap=True)
    table.add_column("text", overflow="fold")
    for i, step in enumerate(trace.steps.get("text", ())):
        text = Text(printable(step) + ("  <- shakiest" if i == shakiest else ""))
        numbers = (number(values[i]) for values in columns.values())
        table.add_row(str(i), *numbers, text, style="bold yellow" if i == shakiest else None)
    out.print(table)
