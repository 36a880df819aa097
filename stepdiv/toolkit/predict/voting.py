"""Chooses one answer among the samples of a problem."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betainc, entr, expit, logit, softmax

from stepdiv.core.trace import Floats, Trace, as_traces, has_logits, window_means
from stepdiv.toolkit.predict.agreement import Same, answer_of, clusters
from stepdiv.toolkit.predict.confidence import confidence as confidence_in
from stepdiv.toolkit.predict.grouping import are_samples

METHODS = ("majority", "self_certainty", "borda", "deepconf", "classifier", "log_odds")
_WRONG_ANSWERS = 8
"""How many values a problem's wrong answers are taken to scatter over."""
Ballot = tuple[str, float]
"""A sample's answer and its weight."""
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

    @property
    def entropy(self) -> float:
        """Of the shares, in nats. With a `same` that compares meanings, it is semantic entropy."""
        return float(entr([*self.shares.values()]).sum()) if self.shares else math.nan


def _chosen(trace: Trace, column: str) -> Floats:
    if column not in trace.tokens:
        advice = "make them with confidence_k=20"
        if not has_logits(trace):
            needs = "top_logprobs in the request" if column == "top_k_confidence" else "logits"
            advice = f"it needs {needs}, so choose another method"
        raise ValueError(f"the traces lack {column}; {advice}")
    values = trace.tokens[column][trace.tokens["included"]]
    known = values[~np.isnan(values)]
    return known if len(known) else np.zeros(1)  # the least confidence that there is


def _ranks(scores: Floats) -> Floats:
    """1 for the highest. Equal scores keep their order."""
    return np.argsort(np.argsort(-scores, kind="stable")).astype(np.float64) + 1


def _tally(
    traces: Sequence[Trace],
    answers: Sequence[str],
    weights: Floats,
    same: Same | None,
    logs: bool = False,
) -> Vote:
    """With `logs`, an answer's total is the logarithm of its share, and may be negative."""
    voting, samples = np.flatnonzero(logs | (weights > 0)).tolist(), defaultdict(list)
    for i, cluster in zip(voting, clusters([answers[i] for i in voting], same), strict=True):
        samples[cluster].append(i)
    ranked = sorted(samples.values(), key=lambda own: -weights[own].sum())
    best = [own[weights[own].argmax()] for own in ranked]
    totals = np.array([weights[own].sum() for own in ranked])
    shares = (softmax(totals) if logs else totals / weights.sum()).tolist()
    return Vote(
        answers[best[0]],
        traces[best[0]],
        dict(zip([answers[i] for i in best], shares, strict=True)),
    )


def _log_odds(probabilities: Floats) -> Floats:
    return logit(probabilities.clip(1e-4, 1 - 1e-4)) + math.log(_WRONG_ANSWERS)


def _check_estimator(estimator: Any) -> None:
    if estimator is not None and not hasattr(estimator, "predict_proba"):
        given = repr(estimator) if isinstance(estimator, str) else f"a {type(estimator).__name__}"
        raise ValueError(
            f"estimator must be a fitted classifier, as votes are weighted by probabilities; got "
            f"{given}. A signal gives none, and nor does a gate that rests on one"
        )


def _voters(
    traces: Iterable[Trace], estimator: Any, same: Same | None
) -> tuple[list[Trace], list[str], Floats]:
    """The samples that have a vote, their answers, and the classifier's probabilities or ones."""
    listed = as_traces(traces)
    if not are_samples(listed):
        raise ValueError(
            "the traces answer different problems, by their prompts and their groups; take each "
            "apart, or give them one trace.group if they are one problem"
        )
    answers = [answer_of(trace, same) for trace in listed]
    values = np.ones(len(listed)) if estimator is None else confidence_in(listed, estimator)
    voting = [i for i, answer in enumerate(answers) if not (answer is None or np.isnan(values[i]))]
    return [listed[i] for i in voting], [str(answers[i]) for i in voting], values[voting]


def ballots(samples: Iterable[Trace], estimator: Any, same: Same | None = None) -> list[Ballot]:
    """All that `is_settled` needs of some samples."""
    _, answers, values = _voters(samples, estimator, same)
    weights = values if estimator is None else _log_odds(values)
    return list(zip(answers, weights.tolist(), strict=True))


def is_settled(
    cast: Sequence[Ballot], weighted: bool, confidence: float, same: Same | None = None
) -> bool:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, got {confidence}")
    if not cast:
        return False
    found = np.unique(clusters([answer for answer, _ in cast], same), return_inverse=True)[1]
    totals = np.bincount(found, [weight for _, weight in cast])
    leader, runner_up = np.sort([*totals, 0, 0])[::-1][:2]  # 0 for an answer that none has given
    chance = expit(leader - runner_up) if weighted else betainc(runner_up + 1, leader + 1, 0.5)
    return bool(chance >= confidence)


def settled(
    samples: Iterable[Trace],
    estimator: Any = None,
    confidence: float = 0.9,
    *,
    same: Same | None = None,
) -> bool:
    """
    Whether another sample of this problem is not worth drawing.

    Args:
        samples: Those drawn so far.
        estimator: A fitted classifier. With it, the leader of the "log_odds" vote must be this
            likely to be right if either it or the runner-up is. Without it, the leader must be this
            likely to be the commoner of the two, which at 0.9 takes three samples that agree.
        confidence: Between 0 and 1.
        same: As for `vote`.
    """
    _check_estimator(estimator)
    return is_settled(ballots(samples, estimator, same), estimator is not None, confidence, same)


def vote(
    traces: Iterable[Trace],
    method: str = "majority",
    *,
    power: float = 1.0,
    keep: float = 1.0,
    window: int = 2048,
    score: str = "lowest",
    estimator: Any = None,
    same: Same | None = None,
) -> Vote:
    """
    The answer that one problem's samples choose. "1,000" and "1000.0" are one answer, and a tie
    goes to the answer that came first. A sample has no vote if it is broken or has no answer, or
    if the classifier cannot judge it. One that reached the token limit has only an answer that it
    states, and one that was interrupted or cut for low confidence has none.

    Args:
        traces: The samples.
        method: "majority"; "self_certainty" takes the sample of the highest mean; "borda" gives
            the one ranked r of N by that mean (N − r + 1)^`power` votes; "deepconf" weights each
            by its `top_k_confidence`, which needs `confidence_k=20`; "classifier" by p, its
            probability of being right; "log_odds" by ln(8p / (1 − p)), so that one sure sample can
            outvote several unsure ones.
        keep: The share of the samples that vote, the weightiest first. Not for the first two.
        window: For "deepconf", the tokens in each sliding mean.
        score: For "deepconf": the "lowest" window, the mean of the "bottom" tenth, or the "tail".
        estimator: The fitted classifier of "classifier" and "log_odds".
        same: Whether two samples give the same answer, from their whole `answer_text`. Without it,
            `same_answer` compares their `answer`.
    """
    for name, value, known in (("method", method, METHODS), ("score", score, _OF_WINDOWS)):
        if value not in known:
            raise ValueError(f"{name} must be one of {list(known)}, got {value!r}")
    if not (0 < keep <= 1 and 0 <= power < math.inf):
        raise ValueError(f"keep must be in (0, 1] and power at least 0, got {keep} and {power}")
    _check_estimator(estimator)
    if (method in ("classifier", "log_odds")) != (estimator is not None):
        raise ValueError(
            'the methods "classifier" and "log_odds" and a fitted estimator= go together'
        )
    samples, answers, probabilities = _voters(traces, estimator, same)
    if not samples:
        return Vote(None, None, {})
    if method == "majority":
        return _tally(samples, answers, np.ones(len(samples)), same)
    if method == "log_odds":
        weights = _log_odds(probabilities)
    elif method == "classifier":
        weights = probabilities.clip(1e-300)
    elif method == "deepconf":
        windows = (window_means(_chosen(t, "top_k_confidence"), window) for t in samples)
        weights = np.array([_OF_WINDOWS[score](means) for means in windows]).clip(1e-300)
    else:
        weights = np.array([_chosen(t, "self_certainty").mean() for t in samples])
    ranks = _ranks(weights)
    if method == "borda":
        weights = ((len(ranks) - ranks + 1) / len(ranks)) ** power
    if method == "self_certainty":
        return _tally(samples, answers, 1.0 * (ranks == 1), same)
    kept = np.flatnonzero(ranks <= math.ceil(round(keep * len(ranks), 9)))
    samples, answers = [samples[i] for i in kept], [answers[i] for i in kept]
    return _tally(samples, answers, weights[kept], same, logs=method == "log_odds")
