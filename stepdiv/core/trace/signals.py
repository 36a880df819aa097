"""Finds the step columns that were added to traces: confidences, extra statistics, comparisons."""

from collections.abc import Sequence

import numpy as np

from stepdiv.core.trace import departures
from stepdiv.core.trace.display import STEP_CONFIDENCE, step_confidences
from stepdiv.core.trace.trace import Floats, Trace

WHOLE_CONFIDENCE = "whole_" + STEP_CONFIDENCE
"""How the column begins that holds a confidence in the whole response."""

IS_PROBABILITY = "is_probability/"
"""How the setting begins that says whether a confidence is a probability, or only a ranking."""

# Release 0.1.0 did not write that setting.
_PROBABILITIES = (
    *("p_true", "p_sufficient", "self_consistency", "verbalized", "verbalized_reasoning"),
    *("judge", "regression_head", "activations", "tag_logits", "written_tags"),
)


def step_column(trace: Trace, name: str) -> Floats:
    """One of `trace.steps`, or "csd/…" or "sfc/…". It raises KeyError if the trace lacks it."""
    between = name.startswith(("csd/", "sfc/"))
    table, key = name.split("/", 1) if between else ("steps", name)
    values = np.asarray(getattr(trace, table)[key])
    if values.dtype.kind not in "biuf" or values.shape != (max(trace.n_steps - between, 0),):
        raise ValueError(
            f"{name!r} must have one number for each of the trace's {trace.n_steps} steps, got "
            f"{values.dtype.name} of shape {list(values.shape)}"
        )
    return values.astype(np.float64)


def extra_stats(trace: Trace) -> list[str]:
    return [name for name in trace.settings.get("extra_stats", ()) if name in trace.steps]


def compared_columns(trace: Trace) -> list[str]:
    return [name for name in trace.steps if name.startswith(departures.PREFIX)]


def added_columns(traces: Sequence[Trace]) -> list[str]:
    """The step confidences, extra statistics and columns of `compare` that all the traces hold."""
    each = ({*step_confidences(t), *extra_stats(t), *compared_columns(t)} for t in traces)
    first = next(each, set())
    return sorted(first.intersection(*each)) if first else []


def is_probability(traces: Sequence[Trace], name: str) -> bool:
    """Values in [0, 1] do not show it, since a reward may lie there too: the traces must say so."""
    columns = {STEP_CONFIDENCE + name, WHOLE_CONFIDENCE + name}
    holders = [trace for trace in traces if not columns.isdisjoint(trace.steps)]
    return all(t.settings.get(IS_PROBABILITY + name, name in _PROBABILITIES) for t in holders)


def signals_in(columns: Sequence[str]) -> list[str]:
    """The opt-in signals that these step columns come from."""
    marks = {"answer": "answer/", "focused": "numbers/", "compare": departures.PREFIX}
    found = [signal for signal, mark in marks.items() if any(mark in name for name in columns)]
    return found + [name.removeprefix("whole_") for name in columns if STEP_CONFIDENCE in name]
