"""Signals that rank traces with nothing fitted. Higher is surer, and none is a probability."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace import (
    STEP_CONFIDENCE,
    Floats,
    Span,
    Trace,
    departures,
    has_logits,
    holds_digit,
    last_fields,
    step_confidences,
)
from stepdiv.core.trace.signals import WHOLE_CONFIDENCE, is_probability, step_column
from stepdiv.core.trace.trace_batch import Mask, TraceBatch

Signal = Callable[[Trace], float]

_LARGEST = 1e30  # in place of an infinite score


def _mean(trace: Trace, name: str) -> float:
    values = trace.tokens[name][trace.tokens["included"]]
    known: Floats = values if has_logits(trace) else values[~np.isnan(values)]
    return known.mean() if len(known) else np.nan


def _over_digits(trace: Trace, name: str) -> float:
    return np.nansum(trace.tokens[name][holds_digit(trace) & trace.tokens["included"]])


def _logprobs(batch: TraceBatch) -> Floats:
    """A token that a server left out of its top 20 is at least this unlikely."""
    return np.nan_to_num(batch.tokens("logprob"), nan=-np.log(21)) * batch.tokens("included")


def _in_json(batch: TraceBatch, fields: Callable[[Trace], Mapping[str, Span]]) -> Mask:
    spans = (fields(trace).values() if "{" in trace.text else () for trace in batch.traces)
    return batch.within([(i, x.start, x.end) for i, values in enumerate(spans) for x in values])


def _numbers_and_answer(batch: TraceBatch) -> Floats:
    """Stored gates rest on this as it is."""
    in_words = (batch.count(batch.answer & batch.digits) == 0)[batch.owner]
    key = batch.digits | (batch.answer & in_words) | _in_json(batch, last_fields)
    weights = key + 0.1 / batch.count()[batch.owner]
    return np.bincount(batch.owner, _logprobs(batch) * weights).astype(np.float64)


def _numbers_and_worst_token(batch: TraceBatch) -> Floats:
    """The worst token finds a doubtful name among any number of sure words, as a mean does not."""
    logprobs, key = _logprobs(batch), batch.digits | _in_json(batch, Trace.fields)
    starts = batch.owner.searchsorted(np.arange(len(batch.traces)))
    worst = np.minimum.reduceat(logprobs, starts)
    return np.bincount(batch.owner, logprobs * key) + worst / 2


DEFAULT = "numbers and worst token"
_OF_A_BATCH: dict[str, tuple[Callable[[TraceBatch], Floats], str]] = {
    DEFAULT: (
        _numbers_and_worst_token,
        "the summed log-probability of the tokens of numbers and of JSON's values, plus half that "
        "of the least likely token",
    ),
    "numbers and answer": (
        _numbers_and_answer,
        "the summed log-probability of the tokens of numbers, of JSON's values and of an answer "
        "that is stated in words, plus a tenth of the mean log-probability of all tokens",
    ),
}
"""Each with its definition in words."""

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
    },
    departures.KL: {
        "mean KL": lambda t: -_mean(t, departures.KL),
        "worst step's KL": lambda t: -np.max(t.steps[departures.KL]),
        "same top token": lambda t: _mean(t, departures.SAME_TOP),
    },
}
"""The other signals, by the column that they need."""
_COMES_FROM = {
    "entropy": "the logits, and a server's log-probabilities give no entropy",
    "top_k_entropy": "a server's top_logprobs",
    "logprob": "any host",
    departures.KL: "stepdiv.compare",
}


def _single_signals(traces: Sequence[Trace]) -> dict[str, Signal]:
    found = {name: BASELINES[name] for name in ("length", "mean log-probability")}
    for column, signals in _NEEDS.items():
        found |= signals if all(column in t.tokens for t in traces if t.tokens) else {}
    return found


def _lowest(column: str, trace: Trace) -> float:
    return step_column(trace, column).min() if trace.n_steps and column in trace.steps else np.nan


def _stored_signals(traces: Sequence[Trace]) -> dict[str, Signal]:
    """The worst step and the whole, of each confidence that some trace holds. They may be NaN."""
    wholes = {name for t in traces for name in t.steps if name.startswith(WHOLE_CONFIDENCE)}
    columns = {
        f"{column.removeprefix(STEP_CONFIDENCE)}, worst step": column
        for trace in traces
        for column in step_confidences(trace)
    } | {f"{column.removeprefix(WHOLE_CONFIDENCE)}, whole": column for column in wholes}
    return {name: functools.partial(_lowest, columns[name]) for name in sorted(columns)}


def signal_names(traces: Sequence[Trace]) -> list[str]:
    """Those that all the traces with tokens support, and the confidences that some trace holds."""
    return [*_single_signals(traces), *_OF_A_BATCH, *_stored_signals(traces)]


def as_number(value: Any) -> float:
    """A value of meta as a finite number, or NaN. One that came from a CSV may be text."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str | numbers.Real) and math.isfinite(number := float(value)):
            return number
    return math.nan


def _of_each(signal: Signal, traces: Sequence[Trace]) -> Floats:
    return np.array([signal(trace) for trace in traces], np.float64).clip(-_LARGEST, _LARGEST)


def plain_scores(source: str | Signal, traces: Sequence[Trace]) -> tuple[str, Floats, bool]:
    """
    An account of some whole traces' confidences, their values, and whether they are probabilities.

    `source` is a function of a trace, or names a signal, a stored confidence or a meta column.
    """
    if not isinstance(source, str):
        return "Confidence is a function of the trace.", _of_each(source, traces), False
    plain = "Confidence is a plain signal, not a probability: {}, with higher as surer."
    if source in _OF_A_BATCH:
        compute, definition = _OF_A_BATCH[source]
        values = compute(TraceBatch(traces)) if traces else np.zeros(0)
        return plain.format(definition), values.clip(-_LARGEST), False
    stored = _stored_signals(traces)
    spellings = (f"{source}, whole", f"{source}, worst step", source)
    if name := next((spelling for spelling in spellings if spelling in stored), None):
        values, (estimator, _, part) = _of_each(stored[name], traces), name.rpartition(", ")
        in_range = not ((values < 0) | (values > 1)).any()
        # The lowest probability of a step is not the probability of the answer.
        probability = part == "whole" and is_probability(traces, estimator) and in_range
        account = (
            f"Confidence is the {'probability' if probability else 'score'} that the estimator "
            f"“{estimator}” gave each {'whole response' if part == 'whole' else part}. If it was "
            "trained on any of these problems, the figures flatter it."
        )
        return account, values, probability
    if signal := _single_signals(traces).get(source):
        return plain.format(source), _of_each(signal, traces), False
    if traces and not any(source in trace.meta for trace in traces):
        if column := next((name for name in _NEEDS if source in _NEEDS[name]), None):
            raise ValueError(
                f"{source!r} needs the column {column}, which these traces lack: it comes from "
                f"{_COMES_FROM[column]}. They have {signal_names(traces)}"
            )
        raise ValueError(
            f"the confidence must be one of {signal_names(traces)} or a meta column of numbers, "
            f"got {source!r}"
        )
    account = f"Confidence is the meta column “{source}”, with higher as surer."
    return account, np.array([as_number(trace.meta.get(source)) for trace in traces]), False
