"""A row of numbers for each step of a trace."""

from collections.abc import Sequence

import numpy as np

from stepdiv.core.trace import STEP_CONFIDENCE, Columns, Trace, holds_digit
from stepdiv.toolkit.classifiers.feature_groups import confidences_in
from stepdiv.toolkit.classifiers.learners import Floats

USUAL = (
    *("entropy", "self_certainty", "logprob", "log_length", "log_position"),
    *("log_entropy_sum", "min_logprob", "csd_before/js", "csd/js", "sfc/js"),
    *(
        "digits/log_count",
        "digits/log_entropy_sum",
        "digits/min_logprob",
        "digits/min_self_certainty",
    ),
    *("answer/logprob", "answer/logprob_before", "answer/entropy", "csd_before/answer/js"),
)
"""The columns that are used, of those that the traces have, unless others are named."""


def _derived(trace: Trace) -> Columns:
    tokens, size = trace.tokens, trace.n_steps
    columns = {"log_position": np.log1p(np.arange(size))}
    for prefix, among in (("", True), ("digits/", holds_digit(trace))):
        chosen = tokens["included"] & among
        step = tokens["step"][chosen]
        columns[f"{prefix}log_count" if prefix else "log_length"] = np.log1p(
            np.bincount(step, None, size)
        )
        total = np.bincount(step, tokens["entropy"][chosen], size)
        columns[f"{prefix}log_entropy_sum"] = np.log(0.1 + total)
        for name in ("logprob", "self_certainty"):
            lowest = columns[f"{prefix}min_{name}"] = np.full(size, np.nan)
            np.fmin.at(lowest, step, tokens[name][chosen])
    for name, values in trace.csd.items():
        columns[f"csd_before/{name}"] = np.append(np.nan, values)[:size]
    return columns


def step_columns(trace: Trace) -> Columns:
    return {name: x for name, x in trace.to_dict().items() if name != "text"} | _derived(trace)


def choose_columns(traces: Sequence[Trace], named: Sequence[str] | None) -> list[str]:
    if named is not None:
        if not len(named):
            raise ValueError("features must name at least one column")
        return [named] if isinstance(named, str) else list(named)
    shared = set(USUAL).intersection(*map(step_columns, traces))
    return [name for name in USUAL if name in shared] + confidences_in(traces)


def step_matrices(traces: Sequence[Trace], names: Sequence[str]) -> list[Floats]:
    """For each trace, [S, len(names)], with NaN where a value is undefined."""
    matrices = []
    for i, trace in enumerate(traces):
        columns = step_columns(trace)
        if missing := [name for name in names if name not in columns]:
            advice = f"it has {list(columns)}"
            if "answer/" in missing[0]:
                advice = "make it with answer_probe=True (--answer-probe)"
            raise ValueError(f"trace {i} lacks the step signal {missing[0]!r}; {advice}")
        matrix = np.column_stack([columns[name] for name in names]).astype(np.float64)
        matrices.append(np.where(np.isfinite(matrix), matrix, np.nan))
    return matrices


def signals_in(names: Sequence[str]) -> list[str]:
    """The opt-in signals that these columns come from."""
    marks = {"answer": "answer/", "focused": "numbers/"}
    found = [signal for signal, mark in marks.items() if any(mark in name for name in names)]
    return found + [name.removeprefix("whole_") for name in names if STEP_CONFIDENCE in name]
