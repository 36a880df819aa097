"""Signals that rank traces with nothing fitted. Higher is surer, and none is a probability."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace import (
    STEP_CONFIDENCE,
    Floats,
    Trace,
    has_logits,
    holds_digit,
    step_confidences,
    usable,
)
from stepdiv.core.trace.signals import WHOLE_CONFIDENCE, step_column
from stepdiv.core.trace.trace_batch import TraceBatch

Signal = Callable[[Trace], float]


def _mean(trace: Trace, name: str) -> float:
    values = trace.tokens[name][trace.tokens["included"]]
    known: Floats = values if has_logits(trace) else values[~np.isnan(values)]
    return known.mean() if len(known) else np.nan


def _over_digits(trace: Trace, name: str) -> float:
    return np.nansum(trace.tokens[name][holds_digit(trace) & trace.tokens["included"]])


DEFAULT = "numbers and answer"
ACCOUNT = (
    "the summed log-probability of the tokens of numbers, of JSON's values and of an answer that "
    "is stated in words, plus a tenth of the mean log-probability of all tokens"
)


def default_ranking(traces: Sequence[Trace]) -> Floats:
    """What `ACCOUNT` says. It is NaN for an empty or broken trace."""
    values, which = np.full(len(traces), np.nan), [i for i, t in enumerate(traces) if usable(t)]
    if which:
        batch = TraceBatch(some := [traces[i] for i in which])
        fields = (t.fields().values() if "{" in t.text else () for t in some)
        in_json = batch.within([(i, x.start, x.end) for i, own in enumerate(fields) for x in own])
        # A token that a server left out of its top 20 is at least this unlikely.
        logprob = np.nan_to_num(batch.tokens("logprob"), nan=-np.log(21)) * batch.tokens("included")
        in_words = (batch.count(batch.answer & batch.digits) == 0)[batch.owner]
        key = batch.digits | (batch.answer & in_words) | in_json
        values[which] = np.bincount(batch.owner, logprob * (key + 0.1 / batch.count()[batch.owner]))
    return values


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
    "logprob": {
        "log-probability summed over digits": lambda t: _over_digits(t, "logprob"),
        DEFAULT: lambda t: default_ranking([t])[0],
    },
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


def as_number(value: Any) -> float:
    """A value of meta as a finite number, or NaN. One that came from a CSV may be text."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str | numbers.Real) and math.isfinite(number := float(value)):
            return number
    return math.nan


def plain_scores(source: str | Signal, traces: Sequence[Trace]) -> Floats:
    """From a function of a trace, or the name of a signal, a stored confidence or a meta column."""
    if source == DEFAULT:
        return default_ranking(traces)
    if isinstance(source, str):
        known = single_signals(traces) | stored_signals(traces)
        spellings = (f"{source}, whole", f"{source}, worst step", source)
        if name := next((x for x in spellings if x in known), None):
            source = known[name]
        elif any(source in trace.meta for trace in traces) or not traces:
            return np.array([as_number(trace.meta.get(source)) for trace in traces])
        else:
            raise ValueError(
                f"the score must be one of {[*known]} or a meta column, got {source!r}"
            )
    return np.array([source(t) if usable(t) else math.nan for t in traces], float).clip(-1e30, 1e30)
