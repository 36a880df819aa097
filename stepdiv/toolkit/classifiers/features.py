"""Traces as a matrix of named columns."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Trace, as_traces, has_logits
from stepdiv.toolkit.classifiers.feature_groups import (
    GROUPS,
    USUAL,
    WITHOUT_LOGITS,
    Features,
    group_named,
)
from stepdiv.toolkit.classifiers.fitting import medians
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.provenance import (
    check_kind,
    kind_of,
    provenance_of,
    warn_of_difference,
)
from stepdiv.toolkit.classifiers.signals import added_columns, signals_in
from stepdiv.toolkit.classifiers.trace_classifier import TakesTraces

_MADE_WITH = {
    "sfc": "sfc=True",
    "top_k": "top_logprobs in the request, and from_completion",
    "focused": 'token_classes=["numbers"]',
    "answer": "answer_probe=True (--answer-probe)",
    "answer_drift": "answer_probe=True (--answer-probe)",
    "confidence": "a confidence estimator's add_to (stepdiv estimate)",
    "hidden": "hidden_states=True (--hidden-states)",
}
_KNOWN = f"groups must be some of {list(GROUPS)}, or step columns, such as extra_stats= makes"


class MissingSignal(ValueError):
    def __init__(self, i: int, group: str, column: object) -> None:
        option = _MADE_WITH.get(group.partition("/")[0])
        advice = f"make it with {option}" if option else _KNOWN
        super().__init__(f"trace {i} lacks the signal {group!r} (no column {column}); {advice}")

    def __reduce__(self) -> Any:
        return ValueError, self.args


def _of_group(traces: Sequence[Trace], group: str) -> list[Features]:
    rows, features = [], group_named(group)
    for i, trace in enumerate(traces):
        try:
            rows.append({sys.intern(f"{group}/{k}"): x for k, x in features(trace).items()})
        except KeyError as column:
            raise MissingSignal(i, group, column) from None
    return rows


class TraceFeatures(TakesTraces, TransformerMixin, BaseEstimator):
    """
    Turns a list of traces into a matrix, with the same columns whatever their lengths.

    A value that a trace does not define, such as a divergence where there is one step, becomes
    that column's median in `fit`. No feature reads a trace's label or meta.

    Args:
        groups: Of "length", "tokens", "steps", "numbers", "results", "csd", "sfc", "focused",
            "answer" and "answer_drift"; one divergence alone, such as "csd/js"; or any step column,
            such as "confidence/p_true" or "varentropy". By default, those of the first ten, the
            confidences and the extra statistics that all the traces in `fit` hold. Traces without
            logits get "surprisal" and "top_k" in place of those that need logits.

    Attributes:
        groups_: The groups in use.
    """

    def __init__(self, groups: Sequence[str] | None = None) -> None:
        self.groups = groups

    def fit(self, X: Iterable[Trace], y: Any = None) -> Self:
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Iterable[Trace], y: Any = None) -> Floats:
        traces = as_traces(X, "X")
        if not traces:
            raise ValueError("X must hold at least one trace")
        named = [self.groups] if isinstance(self.groups, str) else self.groups
        if named is not None and not len(named):
            raise ValueError(f"{_KNOWN}; got {self.groups!r}")
        added = [f"steps/{name}" if name in GROUPS else name for name in added_columns(traces)]
        check_kind(kind_of(traces[0]), traces, "trace 0")
        found, usual = {}, USUAL if has_logits(traces[0]) else WITHOUT_LOGITS
        for group in (*usual, *added) if named is None else named:
            try:
                found[group] = _of_group(traces, group)
            except MissingSignal:
                if named is not None or group not in _MADE_WITH:
                    raise
        self.groups_ = list(found)
        self.names_ = [
            name for rows in found.values() for name in rows[0] if all(name in row for row in rows)
        ]
        self.signals_ = [group.removesuffix("_drift") for group in found if group in GROUPS]
        self.signals_ += signals_in(self.groups_)
        self.provenance_ = provenance_of(traces, self.signals_)
        x = self._matrix(found.values())
        self.fill_ = medians(x)
        return np.where(np.isnan(x), self.fill_, x)

    def transform(self, X: Iterable[Trace]) -> Floats:
        check_is_fitted(self)
        traces = as_traces(X, "X")
        check_kind(self.provenance_, traces)
        x = self._matrix([_of_group(traces, group) for group in self.groups_])
        warn_of_difference(self.provenance_, traces)
        return np.where(np.isnan(x), self.fill_, x)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        check_is_fitted(self)
        return np.array(self.names_, object)

    def _matrix(self, groups: Iterable[list[Features]]) -> Floats:
        rows: list[list[float]] = []
        for parts in zip(*groups, strict=True):
            features = {name: x for part in parts for name, x in part.items()}
            if lacking := [name for name in self.names_ if name not in features]:
                raise MissingSignal(len(rows), lacking[0].rpartition("/")[0], f"for {lacking[0]}")
            rows.append([features[name] for name in self.names_])
        return np.array(rows, np.float64).reshape(-1, len(self.names_))
