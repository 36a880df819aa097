"""The default classifier of right and wrong answers."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Floats, Trace, as_traces
from stepdiv.toolkit.predict import fitting
from stepdiv.toolkit.predict.agreement import Same
from stepdiv.toolkit.predict.confidence import assess
from stepdiv.toolkit.predict.features import TraceFeatures
from stepdiv.toolkit.predict.hidden_probe import apply_probe, fit_probe
from stepdiv.toolkit.predict.labels import folds, labels_of, weighted
from stepdiv.toolkit.predict.selection_bias import is_selected, require_random_sample
from stepdiv.toolkit.predict.trace_classifier import TraceClassifier
from stepdiv.toolkit.predict.training_set import TrainingSet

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
            default, those of `TraceFeatures`, and "hidden" if all the traces in `fit` hold it.
        C: The inverse regularisation of "logistic" and "svm". By default it is cross-validated.
        random_state: Seeds the folds and the model.
        labels: "agreement" learns with no labels, from several samples of each problem. It then
            judges a single trace, and gives the chance that another sample would agree with it. So
            it misses a mistake that the model makes every time. `calibrate` sets the scale.
        check_settings: Whether to refuse traces from another model, adapter or step rule than the
            others of the fit.

    Attributes:
        groups_: The groups in use. A trace that lacks one is an error.
        n_traces_: How many traces it has learnt from.
    """

    calibration_: list[float]

    def __init__(
        self,
        model: str = "logistic",
        groups: Sequence[str] | None = None,
        C: float | None = None,
        random_state: int | None = 0,
        *,
        labels: str | None = None,
        check_settings: bool = True,
    ) -> None:
        self.model = model
        self.groups = groups
        self.C = C
        self.random_state = random_state
        self.labels = labels
        self.check_settings = check_settings

    def fit(
        self,
        X: Iterable[Trace],
        y: Any = None,
        *,
        sample_weight: Any = None,
        same: Same | None = None,
    ) -> Self:
        """
        Args:
            X: Traces. They are read once, a batch at a time, unless hidden states are probed. Those
                that cannot be judged are left out.
            y: True where the answer is right; by default the traces' labels. Agreement ignores it.
            sample_weight: The number of traces that each counts for. 0 leaves one out, and weights
                far under 1 act as stronger regularisation.
            same: For agreement: whether two responses' texts give one answer, not `same_answer`.
        """
        if self.labels not in (None, "agreement"):
            raise ValueError(f'labels must be None or "agreement", got {self.labels!r}')
        named = [self.groups] if isinstance(self.groups, str) else self.groups
        plain = None if named is None else [group for group in named if group != "hidden"]
        seen = TrainingSet(X, sample_weight, self.labels == "agreement", same, named)
        only_hidden = not plain and "hidden" in (named or ())
        features = None if only_hidden else TraceFeatures(plain, check_settings=False)
        columns = [features.fit_transform(seen)] if features else []
        rows, right, weights, problems = seen.targets(y)

        probed = seen.hidden is not None
        names = [*(features.names_ if features else ()), *["hidden/probe"] * probed]
        self.features_, self.probe_ = features, None
        self.groups_ = [*(features.groups_ if features else ()), *["hidden"] * probed]
        self.signals_ = [*["hidden"] * probed, *(features.signals_ if features else ())]
        columns = [x[rows] for x in columns]
        if seen.hidden is not None:
            splits, traces = folds(right, problems, 10, self.random_state), np.array(seen.hidden)
            self.probe_, held_out = fit_probe(traces[rows].tolist(), right, weights, splits)
            columns.append(held_out)
        self.provenance_ = seen.settings.provenance(self.signals_, self.check_settings)
        self.profile_ = seen.sample.profile()
        self.n_traces_ = len(right) if isinstance(rows, slice) else len(set(rows))

        self.__dict__.pop("calibration_", None)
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

    def calibrate(self, X: Iterable[Trace], y: Any = None) -> Self:
        """
        Make its confidences probabilities of being right, from some 50 labelled traces or more.

        They must be a random sample of the traces to come, and not the most doubtful. The order of
        the confidences is kept.
        """
        check_is_fitted(self)
        traces = as_traces(X, "X")
        require_random_sample(sum(map(is_selected, traces)), len(traces))
        uncalibrated = copy.copy(self)
        uncalibrated.calibration_ = [1.0, 0.0]
        log_odds = np.asarray(assess(traces, uncalibrated).log_odds)
        _, right, known = weighted(None, labels_of(traces, y), [*~np.isnan(log_odds)], [*log_odds])
        self.calibration_ = fitting.fit_correction(np.array(known), right)
        return self

    @property
    def predicts_agreement(self) -> bool:
        """Whether its probability is of agreement, and not yet of being right."""
        return self.labels == "agreement" and not hasattr(self, "calibration_")

    def _log_odds(self, traces: list[Trace]) -> Floats:
        columns = []
        if self.features_ is not None:
            columns.append(self.features_._rows(traces))
        if self.probe_ is not None:
            columns.append(apply_probe(self.probe_, traces))
        log_odds = fitting.log_odds(self.model_, np.column_stack(columns))
        return fitting.calibrated(getattr(self, "calibration_", [1.0, 0.0]), log_odds)
