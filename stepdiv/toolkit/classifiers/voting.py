"""Chooses one answer among the samples of a problem."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepdiv.core.trace import Trace, as_traces, final_answer, has_logits, usable, window_means
from stepdiv.toolkit.classifiers.labels import problem_numbers
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.data.equivalence import same_answer

METHODS = ("majority", "self_certainty", "borda", "deepconf", "classifier")
_OF_WINDOWS: dict[str, Callable[[Floats], float]] = {
    "lowest": np.min,
    "bottom": lambda means: np.sort(means)[: max(1, len(means) // 10)].mean(),
    "tail": lambda means: means[-1],
}


@dataclass(frozen=True)
class Vote:
    answer: str | None
    """None if no sample had an answer."""
    trace: Trace | None
    """The weightiest sample that gives it."""
    shares: dict[str, float]
    """Each answer's share of the weight, the winner first."""


def _chosen(trace: Trace, column: str) -> Floats:
    if column not in trace.tokens:
        advice = "make them with confidence_k=20"
        if not has_logits(trace):
            needs = "top_logprobs in the request" if column == "top_k_confidence" else "logits"
            advice = f"it needs {needs}, so choose another method"
        raise ValueError(f"the traces lack {column}; {advice}")
    values = trace.tokens[column][trace.tokens["included"]]
    return values[~np.isnan(values)]


def _answer(trace: Trace) -> str | None:
    """None for a sample that has no vote. Earlier releases' `record` extracted no `answer`."""
    if not usable(trace) or trace.finish_reason == "confidence":
        return None
    if trace.answer_start is None and trace.steps["thinking"][-1]:
        return None
    unread = trace.answer is None and trace.label is None and trace.answer_start is None
    return final_answer(trace.answer_text) if unread else trace.answer


def _ranks(scores: Floats) -> Floats:
    """1 for the highest. Equal scores keep their order."""
    return np.argsort(np.argsort(-scores, kind="stable")).astype(np.float64) + 1


def _tally(traces: Sequence[Trace], answers: Sequence[str], weights: Floats) -> Vote:
    samples: dict[str, list[int]] = {}
    for i in np.flatnonzero(weights > 0).tolist():
        same = (known for known in samples if same_answer(known, answers[i]))
        samples.setdefault(next(same, answers[i]), []).append(i)
    ranked = sorted(samples.values(), key=lambda own: -weights[own].sum())
    best = [own[weights[own].argmax()] for own in ranked]
    shares = (float(weights[own].sum() / weights.sum()) for own in ranked)
    return Vote(answers[best[0]], traces[best[0]], {answers[i]: next(shares) for i in best})


def vote(
    traces: Iterable[Trace],
    method: str = "majority",
    *,
    power: float = 1.0,
    keep: float = 1.0,
    window: int = 2048,
    score: str = "lowest",
    estimator: Any = None,
) -> Vote:
    """
    The answer that one problem's samples choose. "1,000" and "1000.0" are one answer, and a tie
    goes to the answer that came first. Broken samples, those cut by a `ConfidenceCut` and those
    with no answer have no vote.

    Args:
        traces: The samples.
        method: "majority"; "self_certainty" takes the sample of the highest mean; "borda" gives
            the one ranked r of N by that mean (N − r + 1)^`power` votes; "deepconf" weights each
            by its `top_k_confidence`; "classifier" by `estimator.predict_proba`.
        keep: The share of the samples that vote, the highest scored first. Not for the first two.
        window: For "deepconf", the tokens in each sliding mean.
        score: For "deepconf": the "lowest" window, the mean of the "bottom" tenth, or the "tail".
    """
    listed = as_traces(traces)
    for name, value, known in (("method", method, METHODS), ("score", score, _OF_WINDOWS)):
        if value not in known:
            raise ValueError(f"{name} must be one of {list(known)}, got {value!r}")
    if not (0 < keep <= 1 and 0 <= power < math.inf):
        raise ValueError(f"keep must be in (0, 1] and power at least 0, got {keep} and {power}")
    if (method == "classifier") != hasattr(estimator, "predict_proba"):
        raise ValueError('method="classifier" and a fitted estimator= go together')
    if problem_numbers(
        [t for t in listed if t.group is not None or len(t.prompt_ids) or t.prompt]
    ).any():
        raise ValueError("the traces answer different problems; vote on each trace.group apart")
    voters = [(trace, answer) for trace in listed if (answer := _answer(trace)) is not None]
    if not voters:
        return Vote(None, None, {})
    samples, answers = zip(*voters, strict=True)
    if method == "majority":
        return _tally(samples, answers, np.ones(len(samples)))
    if method == "classifier":
        weights = estimator.predict_proba(samples)[:, 1].clip(1e-300)
    elif method == "deepconf":
        windows = (window_means(_chosen(t, "top_k_confidence"), window) for t in samples)
        weights = np.array([_OF_WINDOWS[score](means) for means in windows]).clip(1e-300)
    else:
        weights = np.array([_chosen(t, "self_certainty").mean() for t in samples])
    ranks = _ranks(weights)
    if method == "borda":
        weights = ((len(ranks) - ranks + 1) / len(ranks)) ** power
    if method == "self_certainty":
        return _tally(samples, answers, 1.0 * (ranks == 1))
    return _tally(samples, answers, weights * (ranks <= math.ceil(round(keep * len(ranks), 9))))
