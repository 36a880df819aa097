"""Traces as a matrix of named columns."""

import array
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Floats, Trace, has_logits, in_batches
from stepdiv.core.trace.signals import added_columns, signals_in
from stepdiv.core.trace.trace_batch import Features, LacksColumn, TraceBatch
from stepdiv.toolkit.predict.confidence import can_be_judged, signals_of, why_unjudged
from stepdiv.toolkit.predict.drift import Reservoir
from stepdiv.toolkit.predict.feature_groups import (
    BETWEEN_STEPS,
    GROUPS,
    USUAL,
    WITHOUT_LOGITS,
    group_named,
)
from stepdiv.toolkit.predict.fitting import medians
from stepdiv.toolkit.predict.provenance import SeenSettings, UnfitTrace, check_kind, check_settings
from stepdiv.toolkit.predict.trace_classifier import TakesTraces

_MADE_WITH = {
    "sfc": "sfc=True, and room for it in sfc_memory_mb",
    "top_k": "top_logprobs in the request, and from_completion",
    "focused": 'token_classes=["numbers"]',
    "answer": "answer_probe=True (--answer-probe)",
    "answer_drift": "answer_probe=True (--answer-probe)",
    "confidence": "a confidence estimator's add_to (stepdiv estimate)",
    "compare": "stepdiv.compare (stepdiv compare)",
    "hidden": "hidden_states=True (--hidden-states)",
}
_KNOWN = f"groups must be some of {list(GROUPS)}, or step columns, such as extra_stats= makes"


def missing_signal(place: int, group: str, column: object) -> UnfitTrace:
    option = _MADE_WITH.get(group.partition("/")[0])
    advice = f"make it with {option}" if option else _KNOWN
    if group.startswith(BETWEEN_STEPS) and group not in GROUPS:
        advice = "a measure of your own needs extra_divergences=, and a class token_classes="
    return UnfitTrace(place, f"lacks the signal {group!r} (no column {column}); {advice}")


def _of_group(batch: TraceBatch, group: str, before: int) -> Features:
    """`before` traces came before the batch."""
    try:
        return {f"{group}/{name}": x for name, x in group_named(group)(batch).items()}
    except LacksColumn as error:
        raise missing_signal(before + error.args[0], group, error.args[1]) from None


def _filled(x: Floats, fill: Floats) -> Floats:
    np.copyto(x, fill, where=np.isnan(x))
    return x


class TraceFeatures(TakesTraces, TransformerMixin, BaseEstimator):
    """
    Turns a list of traces into a matrix, with the same columns whatever their lengths.

    A value that a trace does not define, such as a divergence where there is one step, becomes
    that column's median in `fit`. No feature reads a trace's label or meta.

    `transform` refuses a trace that cannot be judged, such as one that is cut off, since the rest
    of a pipeline would take it for whole. `stepdiv.confidence(traces, pipeline)` gives it NaN, and
    also checks for drift.

    Args:
        groups: Of "length", "tokens", "steps", "numbers", "results", "answer_span", "options",
            "csd", "sfc", "focused", "answer" and "answer_drift"; one divergence alone, such as
            "csd/js"; or any step column, such as "confidence/p_true" or "varentropy". By default,
            those of the first twelve but "focused", the confidences, the extra statistics and the
            columns of `compare` that all the traces in `fit` hold. Traces without logits get
            "surprisal" and "top_k" in place of the groups that need them.
        check_settings: Whether to refuse traces from another model, adapter or step rule than the
            others of the fit.

    Attributes:
        groups_: The groups in use.
    """

    def __init__(self, groups: Sequence[str] | None = None, *, check_settings: bool = True) -> None:
        self.groups = groups
        self.check_settings = check_settings

    def fit(self, X: Iterable[Trace], y: Any = None) -> Self:
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Iterable[Trace], y: Any = None) -> Floats:
        named = [self.groups] if isinstance(self.groups, str) else self.groups
        if named is not None and not len(named):
            raise ValueError(f"{_KNOWN}; got {self.groups!r}")
        groups, size, settings, sample = list(named or ()), 0, SeenSettings(), Reservoir()
        names, table = list[str](), array.array("d")  # it grows in place, and becomes the result
        for traces in in_batches(X, "X"):
            settings.add(traces)
            sample.add([*filter(can_be_judged, traces)])
            if named is None:
                added = [f"steps/{x}" if x in GROUPS else x for x in added_columns(traces)]
                usual = [*(USUAL if has_logits(traces[0]) else WITHOUT_LOGITS), *added]
                groups = [group for group in usual if group in groups or not size]
            batch, found = TraceBatch(traces), Features()
            for group in list(groups):
                try:
                    found |= _of_group(batch, group, size)
                except UnfitTrace:
                    if named is not None or group not in _MADE_WITH:
                        raise
                    groups.remove(group)
            if not size:
                names = list(found)
            elif not all(kept := [name in found for name in names]):
                table = array.array("d", np.frombuffer(table).reshape(size, -1)[:, kept].tobytes())
                names = [name for name in names if name in found]
            table.frombytes(np.stack([found[x] for x in names], 1, dtype=np.float64).tobytes())
            size += len(traces)
        if not size:
            raise ValueError("X must hold at least one trace")
        self.groups_, self.names_ = groups, names
        self.signals_ = [group.removesuffix("_drift") for group in groups if group in GROUPS]
        self.signals_ += signals_in(groups)
        self.provenance_ = settings.provenance(self.signals_, self.check_settings)
        self.profile_ = sample.profile()
        x, self.fill_ = np.frombuffer(table).reshape(size, -1), np.empty(len(names))
        for i in range(len(names)):  # one at a time, so that the table is never in memory twice
            self.fill_[i : i + 1] = medians(x[:, i : i + 1])
            _filled(x[:, i], self.fill_[i])
        return x

    def transform(self, X: Iterable[Trace]) -> Floats:
        check_is_fitted(self)
        return self._rows(X, are_judged=False)

    def _refuse_unjudged(self, traces: list[Trace], before: int) -> None:
        signals = signals_of(self)
        for place, trace in enumerate(traces, before):
            if reason := why_unjudged(trace, signals):
                raise UnfitTrace(
                    place,
                    f"cannot be judged ({reason}), and a pipeline would take it for whole. Use "
                    "stepdiv.confidence(traces, pipeline), which gives it NaN, or leave it out",
                )

    def _rows(self, X: Iterable[Trace], are_judged: bool = True) -> Floats:
        parts, size = [np.zeros((0, len(self.names_)))], 0
        for traces in in_batches(X, "X"):
            check_kind(self.provenance_, traces, before=size)
            batch, found = TraceBatch(traces), Features()
            for group in self.groups_:
                found |= _of_group(batch, group, size)
            if lacking := [name for name in self.names_ if name not in found]:
                raise missing_signal(size, lacking[0].rpartition("/")[0], f"for {lacking[0]}")
            if self.check_settings:
                check_settings(self.provenance_, self.signals_, traces)
            if not are_judged:
                self._refuse_unjudged(traces, size)
            parts.append(_filled(np.column_stack([found[x] for x in self.names_]), self.fill_))
            size += len(traces)
        return np.concatenate(parts)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        check_is_fitted(self)
        return np.array(self.names_, object)
