"""Figures along the steps: of one trace, and the mean over many."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stepdiv.core.trace import (
    STEP_CONFIDENCE,
    Floats,
    Trace,
    departures,
    has_logits,
    palette,
    usable,
)
from stepdiv.core.trace.signals import is_probability, step_column
from stepdiv.report.chart import Chart, Series, Undefined
from stepdiv.report.intervals import UNIT, UNLIMITED, Limits, mean_interval
from stepdiv.toolkit.predict.confidence import can_be_judged
from stepdiv.toolkit.predict.grouping import problem_numbers

PARTS = 10
"""Traces differ in length, so each is cut into this many equal parts of its steps."""

MEASURE_NAMES = {
    "js": "Jensen–Shannon",
    "hellinger": "Hellinger",
    "kl": "KL",
    "reverse_kl": "reverse KL",
    "cosine": "cosine similarity",
    "entropy_diff": "entropy difference",
}
TABLE_NAMES = {"csd": "CSD: to the next step", "sfc": "SFC: to the last step"}
DIVERGENCES = tuple(f"{table}/{name}" for table in TABLE_NAMES for name in MEASURE_NAMES)
LABELS = {True: ("right", "right"), False: ("wrong", "wrong"), None: ("unlabelled", "plain")}
"""Each label's name and pen."""
_UNJUDGED = ("cannot be judged", "baseline")

_NOT_NEGATIVE = (0.0, np.inf)
_LIMITS = {
    "js": (0.0, np.log(2)),
    "entropy_diff": UNLIMITED,
    **dict.fromkeys(("hellinger", "cosine", "margin", "top_k_mass", "same_top"), UNIT),
    **dict.fromkeys(("kl", "reverse_kl", "self_certainty", "top_k_confidence"), _NOT_NEGATIVE),
    **dict.fromkeys(("entropy", "top_k_entropy", "varentropy"), _NOT_NEGATIVE),
    **dict.fromkeys(("logprob", "max_logprob"), (-np.inf, 0.0)),
}
"""By the last part of a column's name."""


def curve(trace: Trace, column: str) -> Floats:
    """A step column, which is empty if the trace has none such."""
    try:
        return step_column(trace, column)
    except KeyError:
        return np.zeros(0)


def _words_for(traces: Sequence[Trace], column: str) -> tuple[str, str]:
    """A title, and a label for the axis."""
    table, _, name = column.partition("/")
    if name and table in TABLE_NAMES:
        measure = name.removeprefix("top_k/")
        return TABLE_NAMES[table], MEASURE_NAMES.get(measure, measure) + ", top k" * (
            measure != name
        )
    if column.startswith(STEP_CONFIDENCE):
        axis = "probability" if is_probability(traces, name) else "confidence"
        return f"Step confidence: {name}", axis
    if column == departures.KL:
        return "Step KL", "nats"
    return ("Step entropy", "nats") if column == "entropy" else (f"Step {column}", column)


def _limits_of(traces: Sequence[Trace], column: str, values: Floats) -> Limits:
    """A user's own divergence is taken to start at 0, unless its values show otherwise."""
    if column.startswith(STEP_CONFIDENCE):
        return UNIT if is_probability(traces, column.removeprefix(STEP_CONFIDENCE)) else UNLIMITED
    starts_at_0 = column.partition("/")[0] in TABLE_NAMES and not (values < 0).any()
    return _LIMITS.get(column.rpartition("/")[2], _NOT_NEGATIVE if starts_at_0 else UNLIMITED)


def _in_parts(rows: Sequence[Floats]) -> Floats:
    """[rows, PARTS] means, each value weighted by how much of its step lies in the part."""
    by_length, found = defaultdict(list), np.full((len(rows), PARTS), np.nan)
    for i, row in enumerate(rows):
        by_length[len(row)].append(i)
    for length, which in by_length.items():
        step, part = np.arange(length)[:, None] * PARTS, np.arange(PARTS) * length
        overlap = (np.minimum(step + PARTS, part + length) - np.maximum(step, part)).clip(0)
        values = np.array([rows[i] for i in which])
        known = np.isfinite(values)
        with np.errstate(invalid="ignore"):
            found[which] = np.where(known, values, 0) @ overlap / (known @ overlap)
    return found


def trajectories(traces: Sequence[Trace], column: str) -> Chart:
    whole = [trace for trace in traces if usable(trace)]
    rows = [curve(trace, column) for trace in whole]
    parts, problems = _in_parts(rows), problem_numbers(whole)
    known, series = np.isfinite(parts).any(1), []
    limits = _limits_of(whole, column, parts)
    # A response that was cut off counts as wrong, but a share of its steps means something else.
    kinds = [LABELS[trace.label] if can_be_judged(trace) else _UNJUDGED for trace in whole]
    for name, pen in (*LABELS.values(), _UNJUDGED):
        among = known & np.array([kind == (name, pen) for kind in kinds], bool)
        if among.any():
            band = mean_interval(parts[among], problems[among], limits)
            x = (np.arange(PARTS) + 0.5) / PARTS
            series.append(Series(f"{name} ({among.sum():,})", pen, x, *band))
    if not series:
        raise Undefined(f"no trace has a value of {column!r}")
    title, unit = _words_for(whole, column)
    caption = "The mean over traces in each tenth of their steps, with its 95% interval."
    return Chart(title, "share of the steps", unit, series, caption, x_range=(0, 1))


def of_one_trace(trace: Trace, columns: Sequence[str]) -> Chart:
    series: list[Series] = []
    for column in columns:
        values = curve(trace, column)
        if np.isfinite(values).any():
            pen = palette.STEP_PENS[len(series) % len(palette.STEP_PENS)]
            series.append(Series(column, pen, np.arange(len(values)), values))
    if not series:
        raise Undefined(f"this trace has no value of {' or '.join(map(repr, columns))}")
    return Chart("", "step", "", series, x_range=(-0.5, trace.n_steps - 0.5))


def stored_matrix(trace: Trace, measure: str) -> Floats:
    """[S, S], with NaN wherever neither CSD nor SFC gives the pair."""
    if not has_logits(trace):
        raise ValueError(
            'this trace has no logits; plot.step_curves(trace, "csd/top_k/js") draws its own'
        )
    mirror = {"kl": "reverse_kl", "reverse_kl": "kl"}.get(measure, measure)
    sign = -1 if measure == "entropy_diff" else 1
    matrix, i = np.full((trace.n_steps,) * 2, np.nan), np.arange(trace.n_steps - 1)
    np.fill_diagonal(matrix, float(measure == "cosine"))
    for table, j in ((trace.sfc, -1), (trace.csd, i + 1)):
        if measure in table:
            matrix[i, j], matrix[j, i] = table[measure], sign * table[mirror]
    return matrix
