"""A trace as plain text."""

import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepdiv.trace.trace import Trace

SHOWN = {
    "entropy": "entropy",
    "self_certainty": "certainty",
    "csd/js": "JS next",
    "sfc/js": "JS last",
}
"""The columns of `Trace.to_dict` that are printed, and their headings."""


def printable(text: str) -> str:
    """One line, with control characters spelled out so that a terminal does not act on them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda m: ascii(m[0])[1:-1], " ".join(text.split()))


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def _shortened(text: str, width: int) -> str:
    line = printable(text)
    return line if len(line) <= width else line[: width - 1] + "…"


def _counted(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"


def _facts(trace: "Trace") -> str:
    facts = [_counted(trace.n_tokens, "token"), _counted(trace.n_steps, "step")]
    for name in ("finish_reason", "group", "answer", "label"):
        if (value := getattr(trace, name)) is not None:
            facts.append(f"{name}={value!r}")
    facts += ["broken"] * trace.broken + ["SFC missing"] * trace.sfc_missing
    return ", ".join(facts)


def summary(trace: "Trace") -> str:
    return f'<Trace: {_facts(trace)}, "{_shortened(trace.text, 40)}">'


def step_table(trace: "Trace") -> str:
    columns = trace.to_dict()
    shown = [name for name in SHOWN if name in columns]
    rows = [["step", *(SHOWN[name] for name in shown), "text"]]
    for i in range(trace.n_steps):
        numbers = (number(columns[name][i]) for name in shown)
        rows.append([str(i), *numbers, _shortened(columns["text"][i], 54)])
    lines = [f"{row[0]:>4}{''.join(f'{x:>10}' for x in row[1:-1])}  {row[-1]}" for row in rows]
    return "\n".join([f"Trace: {_facts(trace)}", *lines])
