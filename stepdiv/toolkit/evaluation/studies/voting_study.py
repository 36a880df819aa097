"""Best-of-N: each way of voting beside the majority, in accuracy and in tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepdiv import ConfidenceCut
from stepdiv.core.trace import Trace, has_logits, window_means
from stepdiv.toolkit.classifiers.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.classifiers.labels import (
    Indices,
    folds,
    labels_of,
    out_of_fold,
    problem_numbers,
)
from stepdiv.toolkit.classifiers.voting import vote
from stepdiv.toolkit.evaluation.bootstrap import mean_of
from stepdiv.toolkit.evaluation.result_tables import Table

Outcome = tuple[float, float]
"""Of one problem: whether the answer is right, and the tokens that it took."""


def _voted(samples: Sequence[Trace], method: str, **options: Any) -> Outcome:
    chosen = vote(samples, method, **options).trace
    return float(bool(chosen and chosen.label)), sum(trace.n_tokens for trace in samples)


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
    right, tokens = _voted(left, "deepconf", window=window)
    return right, tokens - saved


def _classifiers(traces: Sequence[Trace], problems: Indices) -> dict[int, CorrectnessClassifier]:
    """For each problem, one that was fitted without it."""

    def fit(train: Indices, test: Indices) -> list[CorrectnessClassifier]:
        return [CorrectnessClassifier().fit([traces[i] for i in train])] * len(test)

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
        "one sample": [np.mean([(bool(t.label), t.n_tokens) for t in own], 0) for own in grouped]
    }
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
    if len(fitted := _classifiers(traces, problems)) == len(grouped):
        ways["classifier"] = [
            _voted(x, "classifier", estimator=fitted[i]) for i, x in enumerate(grouped)
        ]
    ways["any is right"] = [(any(t.label for t in x), sum(t.n_tokens for t in x)) for x in grouped]

    each, found = range(len(grouped)), {name: np.array(x, float).T for name, x in ways.items()}
    rows = [
        {
            "vote": name,
            "accuracy": mean_of(right, each),
            "over majority": mean_of(right - found["majority"][0], each),
            "tokens": round(tokens.mean()),
        }
        for name, (right, tokens) in found.items()
    ]
    note = "Tokens are for one problem. DeepConf needs a run that was made with --confidence-k 20."
    return [Table(f"{len(grouped)} problems, up to {most} samples each", rows, note)]
