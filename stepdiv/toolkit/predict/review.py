"""Chooses the answers that are most worth a person's time, and the part of each to look at."""

import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepdiv.core.trace import Floats, Span, Trace, as_traces, doubtful_span
from stepdiv.metrics.arguments import Indices
from stepdiv.toolkit.files.questions import question_and_chat
from stepdiv.toolkit.files.verdicts import trace_id
from stepdiv.toolkit.predict.confidence import assess_batches

_AROUND = 60  # characters


@dataclass(frozen=True)
class Doubt:
    """
    Attributes:
        trace: An answer to look at.
        index: Its place among the traces that were given.
        confidence: A classifier's probability, or a signal; NaN if it cannot be judged.
        span: Its most doubtful part, if it has any text.
        field: That part's path, if it is a value of JSON.
    """

    trace: Trace
    index: int
    confidence: float
    span: Span | None
    field: str | None


def how_many(budget: float, size: int) -> int:
    if isinstance(budget, bool) or not 0 < budget <= (
        math.inf if isinstance(budget, numbers.Integral) else 1
    ):
        raise ValueError(
            f"budget must be a share above 0 and up to 1.0, or a count; got {budget!r}"
        )
    return (
        int(budget) if isinstance(budget, numbers.Integral) else math.ceil(round(budget * size, 9))
    )


def least_confident(scores: Floats, cut_off: Sequence[bool], budget: float) -> Indices:
    """
    Those with no confidence come first, unless they were cut off.

    Nobody need read those to know what is amiss, and they are often enough to use up a budget.
    """
    keys = np.where(np.isnan(scores), np.where(cut_off, np.inf, -np.inf), scores)
    return np.argsort(keys, kind="stable")[: how_many(budget, len(scores))]


def doubts(
    traces: Iterable[Trace], estimator: Any, budget: float, seed: int | None = None
) -> Iterator[tuple[int, Doubt]]:
    """The chosen traces with their ranks, in the order given. A seed chooses at random."""
    how_many(budget, 0)
    parts, cut_off = [np.zeros(0)], list[bool]()
    for batch, result in assess_batches(traces, estimator):
        parts.append(result.values)
        cut_off += [trace.cut_off for trace in batch]
    scores = np.concatenate(parts)
    by = scores if seed is None else np.random.default_rng(seed).random(len(scores))
    chosen = least_confident(by, cut_off, budget).tolist()
    if seed is None and (left_out := sum(cut_off) - sum(cut_off[i] for i in chosen)):
        warnings.warn(
            f"the list leaves out the responses that were cut off: {left_out}", stacklevel=3
        )
    ranks = {index: rank for rank, index in enumerate(chosen)}
    for index, trace in enumerate(traces):
        if index in ranks:
            yield ranks[index], Doubt(trace, index, float(scores[index]), *doubtful_span(trace))


def review(traces: Iterable[Trace], estimator: Any = None, budget: float = 0.05) -> list[Doubt]:
    """
    The answers that are most worth a person's time, the most doubtful first.

    Args:
        traces: With or without labels.
        estimator: As `confidence` takes it. Traces that it cannot judge come first, but for those
            that were cut off, which come last.
        budget: A share of the traces, as a float, or a count, as an int.
    """
    traces = as_traces(traces) if isinstance(traces, Iterator) else traces
    return [doubt for _, doubt in sorted(doubts(traces, estimator, budget), key=lambda x: x[0])]


def review_row(doubt: Doubt, score_name: str) -> dict[str, Any]:
    """A row of the list that a person fills in."""
    trace, span, context = doubt.trace, doubt.span, None
    if span:
        before, after = trace.text[: span.start][-_AROUND:], trace.text[span.end :][:_AROUND]
        context = f"{before}[[{span.text}]]{after}"
    row: dict[str, Any] = {
        "trace_id": trace_id(trace),
        "verdict": None,
        "group": trace.group,
        "sample": trace.sample,
    }
    question, chat = question_and_chat(trace)
    row |= {"question": question, "answer": trace.answer}
    row |= {score_name: doubt.confidence, "doubtful": span and span.text, "field": doubt.field}
    return row | {"context": context, "response": trace.answer_text or trace.text, "chat": chat}
