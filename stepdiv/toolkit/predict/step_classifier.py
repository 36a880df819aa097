"""A confidence for each step."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from stepdiv.core.trace import Floats, Trace, as_traces
from stepdiv.metrics.step_metrics import first_error_f1
from stepdiv.toolkit.predict import fitting, labels
from stepdiv.toolkit.predict.confidence import assess, can_be_judged
from stepdiv.toolkit.predict.grouping import problem_numbers
from stepdiv.toolkit.predict.step_features import StepwiseClassifier


def _first_below(steps: Sequence[Floats], threshold: float) -> NDArray[np.int64]:
    return np.array([next(iter(np.flatnonzero(own < threshold)), -1) for own in steps], np.int64)


def _worst(steps: Sequence[Floats]) -> Floats:
    return np.array([own.min() for own in steps])


class StepClassifier(StepwiseClassifier):
    """
    Gives each step the probability that it is right. A response is as good as its worst step.

    Args:
        model: "logistic", "svm", "forest" or "xgboost".
        features: The step columns to use, as for `SequenceClassifier`.
        random_state: Seeds the folds and the model.
        check_settings: Whether to refuse traces from another model, adapter or step rule than the
            others of the fit.

    Attributes:
        threshold_: The probability under which `first_error` calls a step wrong.
    """

    def __init__(
        self,
        model: str = "logistic",
        features: Sequence[str] | None = None,
        random_state: int | None = 0,
        *,
        check_settings: bool = True,
    ) -> None:
        self.model = model
        self.features = features
        self.random_state = random_state
        self.check_settings = check_settings

    def fit(
        self,
        X: Iterable[Trace],
        y: Any = None,
        step_labels: Any = None,
        *,
        sample_weight: Any = None,
    ) -> Self:
        """
        Args:
            X: Traces.
            y: Whether each answer is right. Without step labels, every step takes this label.
            step_labels: For each trace, its first wrong step (−1 for none), or a bool for each
                step. With neither these nor `y`, the traces' `meta["first_error"]` or labels.
            sample_weight: For each trace, the number of traces that it counts for.
        """
        traces = as_traces(X, "X")
        if step_labels is None and y is None and all("first_error" in t.meta for t in traces):
            step_labels = [trace.meta["first_error"] for trace in traces]
        if step_labels is None:
            right = labels.labels_of(traces, y)
            known = [np.full(t.n_steps, label) for t, label in zip(traces, right, strict=True)]
        elif len(step_labels) != len(traces):
            raise ValueError(f"there are {len(step_labels)} step_labels for {len(traces)} traces")
        else:
            known = [labels.known_steps(step_labels[i], t.n_steps, i) for i, t in enumerate(traces)]
            right = labels.labels_of(traces, [own.all() for own in known] if y is None else y)

        whole = [*map(can_be_judged, traces)]
        weights, right, traces, known = labels.weighted(sample_weight, right, whole, traces, known)
        matrices, sizes = self._fit_matrices(traces), [*map(len, known)]
        x = np.concatenate([rows[:size] for rows, size in zip(matrices, sizes, strict=True)])
        y, seed = labels.as_labels(np.concatenate(known), len(x), "step labels"), self.random_state
        splits = labels.folds(y, problem_numbers(traces).repeat(sizes), 5, seed)
        self.model_ = fitting.fit_calibrated(self.model, x, y, weights.repeat(sizes), splits, seed)

        steps = [fitting.log_odds(self.model_, rows) for rows in matrices]
        self.calibration_ = fitting.fit_calibration(_worst(steps), right, weights)
        self.threshold_ = 0.5
        truth = _first_below([own.astype(float) for own in known], 0.5)
        if step_labels is not None and (truth < 0).any():
            tried = np.nanquantile(_worst(steps), np.linspace(0.05, 0.95, 19))
            guesses = (_first_below(steps, cut) for cut in tried)
            f1 = [first_error_f1(truth, each, sample_weight=weights) for each in guesses]
            self.threshold_ = float(expit(tried[np.argmax(f1)]))
        return self

    def _step_log_odds(self, traces: Sequence[Trace]) -> list[Floats]:
        return [fitting.log_odds(self.model_, rows) for rows in self._matrices(traces)]

    def _log_odds(self, traces: list[Trace]) -> Floats:
        return fitting.calibrated(self.calibration_, _worst(self._step_log_odds(traces)))

    def _of_steps(self, traces: Sequence[Trace]) -> tuple[list[Floats], list[int]]:
        """Each trace's probabilities, and its first error."""
        steps = [expit(log_odds) for log_odds in self._step_log_odds(traces)]
        return steps, _first_below(steps, self.threshold_).tolist()

    def predict_steps(self, X: Iterable[Trace]) -> list[Floats]:
        """For each trace, the probability that each step is right; NaN if it cannot be judged."""
        traces = as_traces(X, "X")
        steps = assess(traces, self).steps
        return [steps.get(i, np.full(trace.n_steps, np.nan)) for i, trace in enumerate(traces)]

    def first_error(self, X: Iterable[Trace]) -> NDArray[np.int64]:
        """For each trace, the first step that is likely wrong, or −1; 0 if it cannot be judged."""
        result = assess(X, self)
        return np.array([result.first_error.get(i, 0) for i in range(len(result.values))], np.int64)
