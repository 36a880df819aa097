"""Best-of-N: each way of voting beside the majority, in accuracy and in tokens."""

import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from stepdiv import ConfidenceCut
from stepdiv.core.trace import Trace, has_logits, usable, window_means
from stepdiv.core.trace.bootstrap import mean_of
from stepdiv.metrics.arguments import Indices, OneClass
from stepdiv.toolkit.predict.agreement import NoAgreement
from stepdiv.toolkit.predict.confidence import can_be_judged
from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.evaluation.result_tables import Table
from stepdiv.toolkit.predict.grouping import problem_numbers, samples_by_question
from stepdiv.toolkit.predict.labels import NO_LABELS, folds, out_of_fold
from stepdiv.toolkit.predict.selection_bias import for_measuring
from stepdiv.toolkit.predict.voting import ballots, is_settled, vote

Outcome = tuple[float, float, float]
"""Of one problem: whether the answer is right, and the tokens and the samples that it took."""

_CONFIDENCES = (0.7, 0.8, 0.9, 0.95)


def _voted(samples: Sequence[Trace], method: str, **options: Any) -> Outcome:
    chosen = vote(samples, method, **options).trace
    return float(bool(chosen and chosen.label)), sum(t.n_tokens for t in samples), len(samples)


def _until_settled(samples: Sequence[Trace], estimator: Any) -> list[Outcome]:
    """At each of the confidences."""
    cast, outcomes = [ballots([trace], estimator) for trace in samples], []
    for confidence in _CONFIDENCES:
        sizes = range(1, len(samples))
        enough = (n for n in sizes if is_settled([*chain(*cast[:n])], bool(estimator), confidence))
        drawn = samples[: next(enough, None)]
        outcomes.append(_voted(drawn, "log_odds" if estimator else "majority", estimator=estimator))
    return outcomes


def _online(samples: list[Trace], warm_up: int, keep: float, window: int) -> Outcome:
    """What a `ConfidenceCut` would have left of the samples after the first `warm_up`."""
    first = [t for t in samples[:warm_up] if t.n_tokens and not t.broken]
    if max((trace.n_tokens for trace in first), default=0) < window:
        return _voted(samples, "deepconf", window=window)
    threshold = ConfidenceCut.from_traces(first, keep=keep, window=window).threshold
    left, saved = samples[:warm_up], 0
    for trace in samples[warm_up:]:
        low = np.flatnonzero(window_means(trace.tokens["top_k_confidence"], window) < threshold)
        unwritten = trace.n_tokens - window - low[0] if len(low) else 0
        if unwritten <= 0:
            left.append(trace)
        saved += max(unwritten, 0)
    right = _voted(left, "deepconf", window=window)[0]
    return right, sum(trace.n_tokens for trace in samples) - saved, len(samples)


def _classifiers(grouped: list[list[Trace]], labels: str | None) -> list[CorrectnessClassifier]:
    """For each problem, one that was fitted without it; or none, if they are too few."""
    traces = [*chain(*grouped)]

    def fit(train: Indices, test: Indices) -> list[CorrectnessClassifier]:
        return [CorrectnessClassifier(labels=labels).fit([traces[i] for i in train])] * len(test)

    right = np.array([bool(trace.label) and can_be_judged(trace) for trace in traces])
    splits = folds(right, problem_numbers(traces), 5, 0)
    try:
        fitted = out_of_fold(fit, splits, len(traces), object)
    except (NoAgreement, OneClass):
        return []
    of_problems = fitted[np.cumsum([*map(len, grouped)]) - 1].tolist()
    return of_problems if all(isinstance(x, CorrectnessClassifier) for x in of_problems) else []


def study(traces: Sequence[Trace], window: int, warm_up: int) -> list[Table]:
    """A sample that was cut off takes part, since it cost its tokens."""
    graded = [trace for trace in traces if trace.label is not None and usable(trace)]
    if not graded:
        raise ValueError(NO_LABELS)
    if left_out := len(traces) - len(graded):
        warnings.warn(f"left out {left_out} traces: unlabelled, empty or broken", stacklevel=2)
    traces = for_measuring(graded)
    grouped = [
        sorted((traces[i] for i in places), key=lambda trace: trace.sample)
        for places in samples_by_question(traces)
    ]
    most = max(map(len, grouped))
    if most < 2:
        raise ValueError("each problem has one sample; generate the run with --samples")
    ways: dict[str, list[Any]] = {
        "one sample": [np.mean([(bool(t.label), t.n_tokens, 1) for t in own], 0) for own in grouped]
    }
    for size in sorted({min(2**n + 1, most) for n in range(1, most.bit_length())} - {most}):
        ways[f"majority of {size}"] = [_voted(own[:size], "majority") for own in grouped]
    for method in (
        ("majority", "self_certainty", "borda") if has_logits(traces[0]) else ["majority"]
    ):
        ways[method] = [_voted(own, method) for own in grouped]
    if all("top_k_confidence" in trace.tokens for trace in traces):
        ways["deepconf"] = [_voted(own, "deepconf", window=window) for own in grouped]
        for keep in (0.9, 0.1):
            top = f"top {keep:.0%}"
            ways[f"deepconf, {top}"] = [
                _voted(x, "deepconf", window=window, keep=keep) for x in grouped
            ]
            outcomes = [_online(x, warm_up, keep, window) for x in grouped]
            if sum(tokens for _, tokens, _ in outcomes) < sum(trace.n_tokens for trace in traces):
                ways[f"online cut, {top}"] = outcomes
    if fitted := _classifiers(grouped, None):
        for method in ("classifier", "log_odds"):
            ways[method] = [_voted(x, method, estimator=fitted[i]) for i, x in enumerate(grouped)]
    stopping = {"counts": [_until_settled(own, None) for own in grouped]}
    if fitted := _classifiers(grouped, "agreement"):
        ways["log_odds, no labels"] = [
            _voted(x, "log_odds", estimator=fitted[i]) for i, x in enumerate(grouped)
        ]
        stopping["log_odds"] = [_until_settled(own, fitted[i]) for i, own in enumerate(grouped)]
    for rule, settled in stopping.items():
        for i, confidence in enumerate(_CONFIDENCES):
            ways[f"settled by {rule}, {confidence}"] = [own[i] for own in settled]
    ways["any is right"] = [(any(t.label for t in x), *_voted(x, "majority")[1:]) for x in grouped]

    each, found = range(len(grouped)), {name: np.array(x, float).T for name, x in ways.items()}
    rows = [
        {
            "vote": name,
            "accuracy": mean_of(right, each),
            "over majority": mean_of(right - found["majority"][0], each),
            "tokens": round(tokens.mean()),
            "samples": samples.mean(),
        }
        for name, (right, tokens, samples) in found.items()
    ]
    note = "Tokens are for one problem. DeepConf needs a run that was made with --confidence-k 20."
    return [Table(f"{len(grouped)} problems, up to {most} samples each", rows, note)]
