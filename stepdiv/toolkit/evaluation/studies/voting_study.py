"""Best-of-N: each way of voting beside the majority, in accuracy and in tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepdiv import ConfidenceCut
from stepdiv.core.trace import Trace, window_means
from stepdiv.toolkit.classifiers.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.classifiers.labels import folds, labels_of, problem_numbers
from stepdiv.toolkit.classifiers.voting import vote
from stepdiv.toolkit.evaluation.studies import tables
from stepdiv.toolkit.evaluation.studies.tables import Table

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


def _classifiers(traces: Sequence[Trace], problems: Any) -> dict[int, CorrectnessClassifier]:
    """For each problem, one that was fitted without it."""
    right = labels_of(traces, None, both_classes=False)
    found: dict[int, CorrectnessClassifier] = {}
    for seen, unseen in folds(right, problems, 5, 0):
        fitted = CorrectnessClassifier().fit([traces[i] for i in seen])
        found |= dict.fromkeys(problems[unseen].tolist(), fitted)
    return found


def study(traces: Sequence[Trace], window: int, warm_up: int) -> list[Table]:
    problems = problem_numbers(traces)
    grouped: list[list[Trace]] = [[] for _ in range(problems.max() + 1)]
    for trace, problem in sorted(zip(traces, problems, strict=True), key=lambda x: x[0].sample):
        grouped[problem].append(trace)
    most = max(map(len, grouped))
    if most < 2:
        raise ValueError("each problem has one sample; generate the run with --samples")
    ways: dict[str, Callable[[int], Outcome]] = {
        "one sample": lambda i: tuple(
            np.mean([(bool(t.label), t.n_tokens) for t in grouped[i]], 0)
        ),
    }

    def add(name: str, way: Callable[..., Outcome], *arguments: Any, **options: Any) -> None:
        ways[name] = lambda i: way(grouped[i], *arguments, **options)

    for method in ("majority", "self_certainty", "borda"):
        add(method, _voted, method)
    if all("top_k_confidence" in trace.tokens for trace in traces):
        add("deepconf", _voted, "deepconf", window=window)
        for keep in (0.9, 0.1):
            add(f"deepconf, top {keep:.0%}", _voted, "deepconf", window=window, keep=keep)
            if warm_up < most:
                add(f"online cut, top {keep:.0%}", _online, warm_up, keep, window)
    if len(fitted := _classifiers(traces, problems)) == len(grouped):
        ways["classifier"] = lambda i: _voted(grouped[i], "classifier", estimator=fitted[i])
    add("any is right", lambda own: (any(t.label for t in own), sum(t.n_tokens for t in own)))

    each = range(len(grouped))
    found = {name: np.array([way(i) for i in each], float).T for name, way in ways.items()}
    rows = [
        {
            "vote": name,
            "accuracy": tables.mean(right, each),
            "over majority": tables.mean(right - found["majority"][0], each),
            "tokens": round(tokens.mean()),
        }
        for name, (right, tokens) in found.items()
    ]
    note = "Tokens are for one problem. DeepConf needs a run that was made with --confidence-k 20."
    return [Table(f"{len(grouped)} problems, up to {most} samples each", rows, note)]
