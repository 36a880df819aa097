"""What `stepdiv evaluate` reports."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepdiv.toolkit.classifiers.registry import make_classifier
from stepdiv.toolkit.evaluation.cross_validation import (
    BASELINES,
    SINGLE_SIGNALS,
    CrossValidation,
    Scores,
    estimators_signals,
)

Tick = Callable[[], None]


def _first_errors(validation: CrossValidation, scores: Mapping[str, Scores]) -> dict[str, Any]:
    truth = validation.first_errors
    if truth is None or len(set(truth < 0)) < 2:
        return {}
    guesses = {name: each.first_error for name, each in scores.items()}
    # The baselines flag half of the solutions, which needs no label.
    worst = np.array([np.nanmax(trace.steps["entropy"]) for trace in validation.traces])
    shakiest = [np.nanargmax(trace.steps["entropy"]) for trace in validation.traces]
    guesses["the step of highest entropy"] = np.where(worst > np.median(worst), shakiest, -1)[None]
    lengths = np.array([trace.n_tokens for trace in validation.traces])
    guesses["step 1 of the longer solutions"] = np.where(lengths > np.median(lengths), 1, -1)[None]
    found = {n: validation.first_error_summary(x) for n, x in guesses.items() if x is not None}
    return {"first_error": found}


def _parts(validation: CrossValidation, column: str) -> dict[str, Any]:
    traces = validation.traces
    if not any(column in trace.meta for trace in traces):
        known = sorted({key for trace in traces for key in trace.meta})
        raise ValueError(f"no trace has {column!r} in its meta; they have {known}")
    values = (trace.meta.get(column) for trace in traces)
    names = np.array([x if isinstance(x, str) else json.dumps(x) for x in values])
    return {name: names == name for name in sorted(set(names.tolist()))}


def compare(
    validation: CrossValidation,
    estimators: Mapping[str, Any],
    risk: float,
    by: Sequence[str],
    tick: Tick,
) -> dict[str, Any]:
    parts = {column: _parts(validation, column) for column in by}
    signals = SINGLE_SIGNALS | estimators_signals(validation.traces)
    scores = {name: validation.of_signal(signal) for name, signal in signals.items()}
    for name, estimator in estimators.items():
        scores[name] = validation.of_estimator(estimator)
        tick()

    def among(which: Any, names: Sequence[str]) -> dict[str, Any]:
        return {
            "traces": len(validation.right[which]),
            "problems": len(set(validation.problems[which])),
            "right": int(validation.right[which].sum()),
            "scores": {name: validation.summary(scores[name], risk, which) for name in names},
        }

    report = among(slice(None), list(scores)) | {"risk": risk} | _first_errors(validation, scores)
    report["by"] = {
        column: {value: among(which, [*BASELINES, *estimators]) for value, which in own.items()}
        for column, own in parts.items()
    }
    return report


def divergence_table(
    validation: CrossValidation, columns: Sequence[str], classifiers: Sequence[str], tick: Tick
) -> dict[str, dict[str, Any]]:
    """Each classifier on one divergence alone, such as "csd/js", as EvalQReason lays it out."""
    table: dict[str, dict[str, Any]] = {column: {} for column in columns}
    for column, row in table.items():
        for name in classifiers:
            scores = validation.of_estimator(make_classifier(name, [column]))
            row[name] = validation.summary(scores, risk=0.1)
            tick()
    return table
