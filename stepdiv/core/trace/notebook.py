"""A trace as HTML for a notebook. It has no script, and inherits the notebook's text colour."""

import math
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from stepdiv.core.trace import departures, display
from stepdiv.core.trace.palette import DARKEST_AT, MOST_OPAQUE, PENS, SHADE
from stepdiv.core.trace.pieces import Pieces, pieces_of

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Trace

MOST_PIECES = 4000
"""A notebook stores its outputs, so only the start of a longer trace is shown."""

_TEXT = "text-align:start;white-space:pre-wrap;overflow-wrap:anywhere;width:100%"
_NUMBER = "text-align:right;white-space:nowrap;vertical-align:top;padding:3px 8px"
_OTHER = f"color:{PENS['second'].colour};white-space:pre"


def _shade(value: float, darkest: float) -> str:
    opacity = min(max(value / darkest, 0), 1) * MOST_OPAQUE
    return f"background:{SHADE}{round(255 * opacity):02x}"


def _span(pieces: Pieces, i: int, darkest: float) -> str:
    name, value = pieces.measure, pieces.shade[i]
    if not pieces.included[i]:
        style, title = "opacity:.55", "excluded"
    elif math.isnan(value):
        style, title = (
            f"text-decoration:underline wavy {PENS['wrong'].colour}",
            "broken" if name in ("entropy", "KL") else "unknown",
        )
    else:
        amount = departures.kl_text(value) if name == "KL" else f"{value:.2f}"
        style, title = _shade(value, darkest), f"{name} {amount}"
    span = f'<span style="{style}" title="{title}">{escape(pieces.text[i]) or "∎"}</span>'
    if (other := pieces.instead(i)) is None:
        return span
    return f'{span}<sup dir="auto" style="{_OTHER}">{escape(other if other.strip() else "␣")}</sup>'


def _shaded_steps(pieces: Pieces, darkest: float) -> tuple[dict[int, str], int]:
    """Each shown step's text, and the number of tokens left out."""
    steps: dict[int, str] = defaultdict(str)
    for i, step in enumerate(pieces.step[:MOST_PIECES]):
        steps[step] += _span(pieces, i, darkest)
    return steps, sum(pieces.tokens[MOST_PIECES:])


def _number_cell(heading: str, values: np.ndarray, step: int) -> str:
    """The number over a bar, so that a column reads as a curve."""
    top = np.max(values, initial=0, where=np.isfinite(values))
    share = np.nan_to_num(values[step] / top).clip(0, 1) if top else 0
    ink = PENS["baseline"].colour + "40"
    bar = f"background:linear-gradient(to right,{ink} {share:.0%},transparent 0)"
    return f'<td style="{_NUMBER};{bar}">{display.number_under(heading, values[step])}</td>'


def _row(
    step: int, text: str, columns: Mapping[display.Heading, np.ndarray], why_marked: str | None
) -> str:
    mark = f'<b title="{why_marked}">▶</b> ' if why_marked else ""
    numbers = "".join(_number_cell(*column, step) for column in columns.items())
    return (
        f'<tr><td style="{_NUMBER}">{mark}{step}</td>{numbers}'
        f'<td dir="auto" style="{_TEXT}">{text}</td></tr>'
    )


def as_html(trace: "Trace") -> str:
    columns, (marked, name) = display.shown_columns(trace), display.marked_step(trace)
    compared = departures.is_compared(trace)
    darkest = departures.darkest_kl([trace]) if compared else DARKEST_AT
    why = "the step that differs most" if compared else "the most uncertain step"
    steps, left_out = _shaded_steps(pieces_of(trace), darkest)
    headings = "".join(
        f'<th style="{_NUMBER}">{escape(display.printable(name))}</th>'
        for name in ("step", *columns)
    )
    rows = "".join(
        _row(i, text, columns, why if i == marked else None) for i, text in steps.items()
    )
    levels = np.linspace(0, darkest, 5)
    key = " ".join(f'<span style="{_shade(x, darkest)}">&nbsp;{x:g}&nbsp;</span>' for x in levels)
    footer = f"Token {name} in nats: {key}. ▶ marks the step where its mean is highest."
    if compared:
        footer += f' <sup style="{_OTHER}">Raised</sup> is what the other model would have written.'
    if left_out:
        footer += f" {left_out} more tokens are not shown; print(trace) lists every step."
    legend = "".join(f" <b>{escape(display.printable(x))}</b>: {x.meaning}." for x in columns)
    table = (
        f"<table><tr>{headings}<th></th></tr>{rows}</table>"
        f"<div><b>Verdict</b>: {escape(display.verdict(trace))}</div>"
        f"<small>{footer}{legend}</small>"
    )
    # The classes keep MathJax from typesetting what stands between a model's dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<div><b>Trace</b>: {escape(display.facts(trace))}</div>{table if steps else ''}</div>"
    )
