"""Signals that rank traces with nothing fitted. Higher is surer, and none is a probability."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stepdiv.core.trace import STEP_CONFIDENCE, Trace, has_logits, holds_digit, step_confidences
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.signals import WHOLE_CONFIDENCE, step_column

Signal = Callable[[Trace], float]


def _mean(trace: Trace, name: str) -> float:
    values = trace.tokens[name][trace.tokens["included"]]
    known: Floats = values if has_logits(trace) else values[~np.isnan(values)]
    return known.mean() if len(known) else np.nan


def _over_digits(trace: Trace, name: str) -> float:
    return np.nansum(trace.tokens[name][holds_digit(trace) & trace.tokens["included"]])


BASELINES: dict[str, Signal] = {
    "length": lambda t: -t.tokens["included"].sum(),
    "mean log-probability": lambda t: _mean(t, "logprob"),
    "mean entropy": lambda t: -_mean(t, "entropy"),
}
_NEEDS: dict[str, dict[str, Signal]] = {
    "entropy": {
        "mean entropy": BASELINES["mean entropy"],
        "worst step's entropy": lambda t: -np.nanmax(t.steps["entropy"]),
        "mean self-certainty": lambda t: _mean(t, "self_certainty"),
        "worst step's self-certainty": lambda t: np.nanmin(t.steps["self_certainty"]),
        "entropy summed over digits": lambda t: -_over_digits(t, "entropy"),
    },
    "top_k_entropy": {
        "mean top-k entropy": lambda t: -_mean(t, "top_k_entropy"),
        "top-k entropy summed over digits": lambda t: -_over_digits(t, "top_k_entropy"),
    },
    "logprob": {"log-probability summed over digits": lambda t: _over_digits(t, "logprob")},
}
"""The other signals, by the column that they need."""


def single_signals(traces: Sequence[Trace]) -> dict[str, Signal]:
    """Those that all the traces with tokens support."""
    found = {name: BASELINES[name] for name in ("length", "mean log-probability")}
    for column, signals in _NEEDS.items():
        found |= signals if all(column in t.tokens for t in traces if t.tokens) else {}
    return found


def _lowest(column: str, trace: Trace) -> float:
    return step_column(trace, column).min() if trace.n_steps and column in trace.steps else np.nan


def stored_signals(traces: Sequence[Trace]) -> dict[str, Signal]:
    """The worst step and the whole, of each confidence that some trace holds. They may be NaN."""
    wholes = {name for t in traces for name in t.steps if name.startswith(WHOLE_CONFIDENCE)}
    columns = {
        f"{column.removeprefix(STEP_CONFIDENCE)}, worst step": column
        for trace in traces
        for column in step_confidences(trace)
    } | {f"{column.removeprefix(WHOLE_CONFIDENCE)}, whole": column for column in wholes}
    return {name: functools.partial(_lowest, columns[name]) for name in sorted(columns)}
