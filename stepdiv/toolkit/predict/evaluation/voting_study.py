"""Best-of-N: each way of voting beside the majority, in accuracy and in tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from stepdiv import ConfidenceCut
from stepdiv.core.trace import Trace, has_logits, window_means
from stepdiv.metrics.arguments import Indices
from stepdiv.metrics.bootstrap import mean_of
from stepdiv.toolkit.predict.agreement import NoAgreement
from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.evaluation.result_tables import Table
from stepdiv.toolkit.predict.labels import folds, labels_of, out_of_fold, problem_numbers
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
        left.append(replace(trace, finish_reason="confidence") if unwritten > 0 else trace)
        saved += max(unwritten, 0)
    right, tokens, count = _voted(left, "deepconf", window=window)
    return right, tokens - saved, count


def _classifiers(
    traces: Sequence[Trace], problems: Indices, labels: str | None
) -> dict[int, CorrectnessClassifier]:
    """For each problem, one that was fitted without it."""

    def fit(train: Indices, test: Indices) -> list[CorrectnessClassifier]:
        return [CorrectnessClassifier(labels=labels).fit([traces[i] for i in train])] * len(test)

    splits = folds(labels_of(traces, None, both_classes=False), problems, 5, 0)
    found = zip(problems, out_of_fold(fit, splits, len(traces), object), strict=True)
    return {problem: x for problem, x in found if isinstance(x, CorrectnessClassifier)}


def study(traces: Sequence[Trace], window: int, warm_up: int) -> list[Table]:
    problems = problem_numbers(traces)
    grouped: list[list[Trace]] = [[] for _ in range(problems.max() + 1)]
    for trace, problem in sorted(zip(traces, problems, strict=True), key=lambda x: x[0].sample):
        grouped[problem].append(trace)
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
            if warm_up < most:
                ways[f"online cut, {top}"] = [_online(x, warm_up, keep, window) for x in grouped]
    if len(fitted := _classifiers(traces, problems, None)) == len(grouped):
        for method in ("classifier", "log_odds"):
            ways[method] = [_voted(x, method, estimator=fitted[i]) for i, x in enumerate(grouped)]
    stopping = {"counts": [_until_settled(own, None) for own in grouped]}
    with suppress(KeyError, NoAgreement):  # too few problems, or too little to learn from
        fitted = _classifiers(traces, problems, "agreement")
        ways["log_odds, no labels"] = [
            _voted(x, "log_odds", estimator=fitted[i]) for i, x in enumerate(grouped)
        ]
        stopping["log_odds"] = [_until_settled(own, fitted[i]) for i, own in enumerate(grouped)]
    for rule, outcomes in stopping.items():
        for i, confidence in enumerate(_CONFIDENCES):
            ways[f"settled by {rule}, {confidence}"] = [own[i] for own in outcomes]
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
