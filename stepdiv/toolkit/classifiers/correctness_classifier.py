"""The default classifier of right and wrong answers."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Trace, as_traces
from stepdiv.toolkit.classifiers import fitting
from stepdiv.toolkit.classifiers.features import TraceFeatures
from stepdiv.toolkit.classifiers.hidden_probe import apply_probe, fit_probe
from stepdiv.toolkit.classifiers.labels import folds, labels_of, problem_numbers, weighted
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.provenance import kind_of, provenance_of, warn_of_difference
from stepdiv.toolkit.classifiers.trace_classifier import TraceClassifier

# Many weak features would dilute the few strong ones. Scaling a standardised feature up lowers
# its penalty, so these groups need less evidence, and the divergences of wording need more.
_EMPHASIS = {"numbers": 1.5, "results": 1.5, "csd": 0.5, "sfc": 0.5, "hidden": 3.0}


class CorrectnessClassifier(TraceClassifier):
    """
    The calibrated probability that a trace's answer is right, from whatever signals it holds.

    Regularisation and calibration come from folds inside `fit` that keep each problem together.

    Args:
        model: "logistic", "svm", "forest" or "xgboost".
        groups: Those of `TraceFeatures`, and "hidden" for a linear probe on hidden states. By
            default, all that the traces in `fit` hold.
        C: The inverse regularisation of "logistic" and "svm". By default it is cross-validated.
        random_state: Seeds the folds and the model.

    Attributes:
        groups_: The groups in use. A trace that lacks one is an error.
    """

    def __init__(
        self,
        model: str = "logistic",
        groups: Sequence[str] | None = None,
        C: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.model = model
        self.groups = groups
        self.C = C
        self.random_state = random_state

    def fit(self, X: Iterable[Trace], y: Any = None, *, sample_weight: Any = None) -> Self:
        """
        `y` is True where the answer is right. Without it, the traces' labels are used. A trace's
        `sample_weight` is the number of traces that it counts for.
        """
        traces = as_traces(X, "X")
        weights, right, traces = weighted(sample_weight, labels_of(traces, y), traces)
        problems = problem_numbers(traces)
        named = [self.groups] if isinstance(self.groups, str) else self.groups
        held = all("hidden/last" in trace.steps for trace in traces)
        probed = held if named is None else "hidden" in named
        plain = None if named is None else [group for group in named if group != "hidden"]

        columns, names = [], []
        self.features_ = self.probe_ = None
        self.groups_, self.signals_ = ["hidden"] * probed, ["hidden"] * probed
        if plain != [] or not probed:
            self.features_ = TraceFeatures(plain)
            columns.append(self.features_.fit_transform(traces))
            names += self.features_.names_
            self.groups_ = self.features_.groups_ + self.groups_
            self.signals_ += self.features_.signals_
        if probed:
            splits = folds(right, problems, 10, self.random_state)
            self.probe_, held_out = fit_probe(traces, right, weights, splits)
            columns.append(held_out)
            names.append("hidden/probe")
        self.provenance_ = provenance_of(traces, self.signals_)
        if self.features_ is not None:
            self.features_.provenance_ = kind_of(
                traces[0]
            )  # or a difference would be warned of twice

        self.model_ = fitting.fit_calibrated(
            self.model,
            np.column_stack(columns),
            right,
            weights,
            folds(right, problems, 5, self.random_state),
            self.random_state,
            None if self.C is None else [self.C],
            np.array([_EMPHASIS.get(name.rpartition("/")[0], 1.0) for name in names]),
        )
        return self

    def decision_function(self, X: Iterable[Trace]) -> Floats:
        """The log-odds that each answer is right."""
        check_is_fitted(self)
        traces, columns = as_traces(X, "X"), []
        if self.features_ is not None:
            columns.append(self.features_.transform(traces))
        if self.probe_ is not None:
            columns.append(apply_probe(self.probe_, traces))
        warn_of_difference(self.provenance_, traces)
        return fitting.log_odds(self.model_, np.column_stack(columns))
