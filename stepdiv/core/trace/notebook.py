"""A trace as HTML for a notebook. It has no script, and inherits the notebook's text colour."""

import math
from collections import defaultdict
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from stepdiv.core.trace import display
from stepdiv.core.trace.palette import DARKEST_AT, MOST_OPAQUE, PENS, SHADE
from stepdiv.core.trace.pieces import pieces_of

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Columns, Trace

MOST_PIECES = 4000
"""A notebook stores its outputs, so only the start of a longer trace is shown."""

_TEXT = "text-align:start;white-space:pre-wrap;overflow-wrap:anywhere;width:100%"
_NUMBER = "text-align:right;white-space:nowrap;vertical-align:top;padding:3px 8px"


def _shade(entropy: float) -> str:
    opacity = min(max(entropy / DARKEST_AT, 0), 1) * MOST_OPAQUE
    return f"background:{SHADE}{round(255 * opacity):02x}"


def _span(text: str, entropy: float, included: bool, name: str) -> str:
    if not included:
        style, title = "opacity:.55", "excluded"
    elif math.isnan(entropy):
        style, title = (
            f"text-decoration:underline wavy {PENS['wrong'].colour}",
            "broken" if name == "entropy" else "unknown",
        )
    else:
        style, title = _shade(entropy), f"{name} {entropy:.2f}"
    return f'<span style="{style}" title="{title}">{escape(text) or "∎"}</span>'


def _shaded_steps(trace: "Trace") -> tuple[dict[int, str], int]:
    """Each shown step's text, and the number of tokens left out."""
    pieces, name = pieces_of(trace), display.uncertainty(trace.tokens)[0]
    steps: dict[int, str] = defaultdict(str)
    for i, step in enumerate(pieces.step[:MOST_PIECES]):
        steps[step] += _span(pieces.text[i], pieces.entropy[i], pieces.included[i], name)
    return steps, sum(pieces.tokens[MOST_PIECES:])


def _number_cell(values: np.ndarray, step: int) -> str:
    """The number over a bar, so that a column reads as a curve."""
    top = np.max(values, initial=0, where=np.isfinite(values))
    share = np.nan_to_num(values[step] / top).clip(0, 1) if top else 0
    ink = PENS["baseline"].colour + "40"
    bar = f"background:linear-gradient(to right,{ink} {share:.0%},transparent 0)"
    return f'<td style="{_NUMBER};{bar}">{display.number(values[step])}</td>'


def _row(step: int, text: str, columns: "Columns", shakiest: bool) -> str:
    mark = '<b title="the most uncertain step">▶</b> ' * shakiest
    numbers = "".join(_number_cell(values, step) for values in columns.values())
    return (
        f'<tr><td style="{_NUMBER}">{mark}{step}</td>{numbers}'
        f'<td dir="auto" style="{_TEXT}">{text}</td></tr>'
    )


def as_html(trace: "Trace") -> str:
    columns, shakiest = display.shown_columns(trace), display.shakiest_step(trace)
    steps, left_out = _shaded_steps(trace)
    headings = "".join(
        f'<th style="{_NUMBER}">{escape(display.printable(name))}</th>'
        for name in ("step", *columns)
    )
    rows = "".join(_row(i, text, columns, i == shakiest) for i, text in steps.items())
    key = " ".join(f'<span style="{_shade(x)}">&nbsp;{x}&nbsp;</span>' for x in range(5))
    name = display.uncertainty(trace.tokens)[0]
    footer = f"Token {name} in nats: {key}. ▶ marks the step where its mean is highest."
    if left_out:
        footer += f" {left_out} more tokens are not shown; print(trace) lists every step."
    table = f"<table><tr>{headings}<th></th></tr>{rows}</table><small>{footer}</small>"
    # The classes keep MathJax from typesetting what stands between a model's dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<div><b>Trace</b>: {escape(display.facts(trace))}</div>{table if steps else ''}</div>"
    )
