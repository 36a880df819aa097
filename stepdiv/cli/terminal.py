"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import numpy as np
import typer
from rich import box
from rich.color import Color, blend_rgb
from rich.color_triplet import ColorTriplet
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.status import Status
from rich.style import Style
from rich.table import Table
from rich.text import Text

from stepdiv.core.trace import (
    Trace,
    departures,
    marked_step,
    number,
    number_under,
    palette,
    pieces_of,
    printable,
    shown_columns,
)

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


def _shade(kl: float, darkest: float) -> Style:
    """Both colours are set, since the terminal's own are unknown. So the palest have none."""
    if math.isnan(kl):
        return Style(color="red", underline=True)
    if (share := min(kl / darkest, 1)) < 1 / 8:
        return Style()
    colour = blend_rgb(
        ColorTriplet(255, 255, 255), Color.parse(palette.SHADE).get_truecolor(), share
    )
    return Style(color="#000000", bgcolor=Color.from_triplet(colour))


def print_shade_key(darkest: float) -> None:
    levels = ((f" {kl:g} ", _shade(kl, darkest)) for kl in np.linspace(0, darkest, 5))
    other = ("[->x]", "cyan"), " is what the other model would have written."
    out.print(Text.assemble("Token KL in nats:", *levels, " ", *other), end="\n\n")


def _shaded_steps(trace: Trace, darkest: float) -> dict[int, Text]:
    pieces, steps = pieces_of(trace), defaultdict[int, Text](Text)
    for i, step in enumerate(pieces.step):
        style = _shade(pieces.shade[i], darkest) if pieces.included[i] else "dim"
        steps[step].append(re.sub(r"\s+", " ", pieces.text[i]), style)
        if (other := pieces.instead(i)) is not None:
            steps[step].append(f"[->{other}]", "cyan")
    return steps


def print_legend(traces: Iterable[Trace], *more: str) -> None:
    """What the columns of `print_steps` mean."""
    for heading in dict.fromkeys(x for trace in traces for x in shown_columns(trace)):
        out.print(printable(f"{heading}: {heading.meaning}"))
    for line in more:
        out.print(line)


def print_steps(trace: Trace, darkest_kl: float | None = None) -> None:
    """The steps beside their numbers, with the one of the highest entropy or KL marked."""
    columns, (marked, _) = shown_columns(trace), marked_step(trace)
    compared = departures.is_compared(trace)
    shaded = _shaded_steps(trace, darkest_kl or departures.darkest_kl([trace])) if compared else {}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("step", *columns):
        table.add_column(printable(heading), justify="right", no_wrap=True)
    table.add_column("text", overflow="fold")
    for i, step in enumerate(trace.steps.get("text", ())):
        text, style = shaded[i] if compared else Text(printable(step)), None
        if i == marked:
            text.append("  <- differs most" if compared else "  <- shakiest")
            style = "bold" if compared else "bold yellow"
        numbers = (number_under(heading, values[i]) for heading, values in columns.items())
        table.add_row(str(i), *numbers, text, style=style)
    out.print(table)
