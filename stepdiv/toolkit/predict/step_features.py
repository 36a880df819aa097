"""A row of numbers for each step of a trace."""

from collections.abc import Sequence

import numpy as np

from stepdiv.core.trace import (
    Columns,
    Floats,
    Trace,
    has_logits,
    holds_digit,
    uncertainty,
)
from stepdiv.core.trace.signals import added_columns, compared_columns, signals_in, step_column
from stepdiv.toolkit.files.table_rows import column_key
from stepdiv.toolkit.predict.drift import Reservoir
from stepdiv.toolkit.predict.provenance import SeenSettings, UnfitTrace
from stepdiv.toolkit.predict.selection_bias import is_selected, require_random_sample
from stepdiv.toolkit.predict.trace_classifier import TraceClassifier

USUAL = (
    *("entropy", "self_certainty", "logprob", "log_length", "log_position"),
    *("log_entropy_sum", "min_logprob", "csd_before/js", "csd/js", "sfc/js"),
    *("digits/log_count", "digits/log_entropy_sum", "digits/min_logprob"),
    "digits/min_self_certainty",
    *("answer/logprob", "answer/logprob_before", "answer/entropy", "csd_before/answer/js"),
    *("log_surprisal_sum", "digits/log_surprisal_sum", "top_k_entropy", "csd/top_k/js"),
    *("log_top_k_entropy_sum", "digits/log_top_k_entropy_sum"),
)
"""The columns that are used, of those that the traces have, unless others are named."""


def _derived(trace: Trace) -> Columns:
    tokens, size = trace.tokens, trace.n_steps
    columns = {"log_position": np.log1p(np.arange(size))}
    for prefix, among in (("", True), ("digits/", holds_digit(trace))):
        chosen = tokens["included"] & among
        step = tokens["step"][chosen]
        columns[f"{prefix}log_count" if prefix else "log_length"] = np.log1p(
            np.bincount(step, None, size)
        )
        measure, values = uncertainty(tokens)
        total = np.bincount(
            step, values[chosen] if has_logits(trace) else np.nan_to_num(values[chosen]), size
        )
        columns[f"{prefix}log_{column_key(measure)}_sum"] = np.log(0.1 + total)
        for name in ("logprob", "self_certainty")[: 1 + has_logits(trace)]:
            lowest = columns[f"{prefix}min_{name}"] = np.full(size, np.nan)
            np.fmin.at(lowest, step, tokens[name][chosen])
    for name, values in trace.csd.items():
        columns[f"csd_before/{name}"] = np.append(np.nan, values)[:size]
    return columns


def _columns(trace: Trace) -> Columns:
    unknown = ("text", *(f"sfc/{name}" for name in trace.sfc if trace.sfc_missing))
    return {name: x for name, x in trace.to_dict().items() if name not in unknown} | _derived(trace)


def _matrix(i: int, trace: Trace, names: Sequence[str]) -> Floats:
    """[S, len(names)], with NaN where a value is undefined."""
    columns = _columns(trace)
    if missing := [name for name in names if name not in columns]:
        advice = f"it has {list(columns)}"
        if "answer" in signals_in(missing[:1]):
            advice = "make it with answer_probe=True (--answer-probe)"
        elif "compare" in signals_in(missing[:1]) and not compared_columns(trace):
            advice = "make it with stepdiv.compare (stepdiv compare)"
        raise UnfitTrace(i, f"lacks the step signal {missing[0]!r}; {advice}")
    chosen = [step_column(trace, x) if x in trace.steps else columns[x] for x in names]
    matrix = np.column_stack(chosen).astype(np.float64)
    return np.where(np.isfinite(matrix), matrix, np.nan)


class StepwiseClassifier(TraceClassifier):
    """A classifier that takes each trace as a matrix, with a row for each step."""

    features: Sequence[str] | None
    check_settings: bool

    def _fit_matrices(self, traces: Sequence[Trace]) -> list[Floats]:
        require_random_sample(sum(map(is_selected, traces)), len(traces))
        settings = SeenSettings(traces)
        if self.features is None:
            shared = set(USUAL).intersection(*map(_columns, traces))
            self.features_ = [name for name in USUAL if name in shared] + added_columns(traces)
        elif not len(self.features):
            raise ValueError("features must name at least one column")
        else:
            self.features_ = [self.features] if isinstance(self.features, str) else [*self.features]
        self.signals_ = signals_in(self.features_)
        self.provenance_ = settings.provenance(self.signals_, self.check_settings)
        self.profile_ = Reservoir(traces).profile()
        return self._matrices(traces)

    def _matrices(self, traces: Sequence[Trace]) -> list[Floats]:
        return [_matrix(i, trace, self.features_) for i, trace in enumerate(traces)]
