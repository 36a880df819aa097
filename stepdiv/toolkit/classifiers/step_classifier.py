"""A confidence for each step."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Trace, as_traces
from stepdiv.toolkit.classifiers import fitting
from stepdiv.toolkit.classifiers.labels import (
    as_labels,
    folds,
    known_steps,
    labels_of,
    problem_numbers,
)
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.provenance import provenance_of, warn_of_difference
from stepdiv.toolkit.classifiers.step_features import choose_columns, signals_in, step_matrices
from stepdiv.toolkit.classifiers.trace_classifier import TraceClassifier


def first_error_f1(first_error: ArrayLike, predicted: ArrayLike) -> float:
    """
    ProcessBench's F1: the harmonic mean of the accuracies on flawed solutions and on clean ones.

    Each entry is the first wrong step, counted from 0, or −1 if there is none.
    """
    truth, guess = np.asarray(first_error), np.asarray(predicted)
    if truth.shape != guess.shape:
        raise ValueError(f"there are {truth.size} true first errors and {guess.size} predicted")
    if (truth < 0).all() or (truth >= 0).all():
        raise ValueError("first_error must hold both flawed solutions and clean ones (-1)")
    flawed, clean = (truth == guess)[truth >= 0].mean(), (guess < 0)[truth < 0].mean()
    return float(2 * flawed * clean / (flawed + clean)) if flawed + clean else 0.0


def _first_below(steps: Sequence[Floats], threshold: float) -> NDArray[np.int64]:
    return np.array([next(iter(np.flatnonzero(own < threshold)), -1) for own in steps], np.int64)


def _worst(steps: Sequence[Floats]) -> Floats:
    return np.array([own.min() if len(own) else np.nan for own in steps])


class StepClassifier(TraceClassifier):
    """
    Gives each step the probability that it is right. A response is as good as its worst step.

    Args:
        model: "logistic", "svm", "forest" or "xgboost".
        features: The step columns to use, as for `SequenceClassifier`.
        random_state: Seeds the folds and the model.

    Attributes:
        threshold_: The probability under which `first_error` calls a step wrong.
    """

    def __init__(
        self,
        model: str = "logistic",
        features: Sequence[str] | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.model = model
        self.features = features
        self.random_state = random_state

    def fit(self, X: Iterable[Trace], y: Any = None, step_labels: Any = None) -> Self:
        """
        Args:
            X: Traces.
            y: Whether each answer is right. Without step labels, every step takes this label.
            step_labels: For each trace, its first wrong step (−1 for none), or a bool for each
                step. With neither these nor `y`, the traces' `meta["first_error"]` or labels.
        """
        traces = as_traces(X, "X")
        if step_labels is None and y is None and all("first_error" in t.meta for t in traces):
            step_labels = [trace.meta["first_error"] for trace in traces]
        if step_labels is None:
            right = labels_of(traces, y)
            known = [np.full(t.n_steps, label) for t, label in zip(traces, right, strict=True)]
        elif len(step_labels) != len(traces):
            raise ValueError(f"there are {len(step_labels)} step_labels for {len(traces)} traces")
        else:
            known = [known_steps(step_labels[i], t.n_steps, i) for i, t in enumerate(traces)]
            right = labels_of(traces, [own.all() for own in known] if y is None else y)

        self.features_ = choose_columns(traces, self.features)
        self.signals_ = signals_in(self.features_)
        self.provenance_ = provenance_of(traces, self.signals_)
        matrices = step_matrices(traces, self.features_)
        x = np.concatenate([rows[: len(own)] for rows, own in zip(matrices, known, strict=True)])
        labels, sizes = as_labels(np.concatenate(known), len(x), "step labels"), [*map(len, known)]
        splits = list(folds(labels, problem_numbers(traces).repeat(sizes), 5, self.random_state))
        self.model_ = fitting.fit_calibrated(self.model, x, labels, splits, self.random_state)

        steps = [fitting.log_odds(self.model_, rows) for rows in matrices]
        self.calibration_ = fitting.fit_calibration(_worst(steps), right)
        self.empty_ = float(np.nanmin(_worst(steps)))
        self.threshold_ = 0.5
        truth = _first_below([own.astype(float) for own in known], 0.5)
        if step_labels is not None and (truth < 0).any():
            tried = np.nanquantile(_worst(steps), np.linspace(0.05, 0.95, 19))
            best = max(tried, key=lambda cut: first_error_f1(truth, _first_below(steps, cut)))
            self.threshold_ = float(expit(best))
        return self

    def _log_odds(self, X: Iterable[Trace]) -> list[Floats]:
        check_is_fitted(self)
        traces = as_traces(X, "X")
        matrices = step_matrices(traces, self.features_)
        warn_of_difference(self.provenance_, traces)
        return [fitting.log_odds(self.model_, rows) for rows in matrices]

    def predict_steps(self, X: Iterable[Trace]) -> list[Floats]:
        """For each trace, the probability that each of its steps is right."""
        return [expit(own) for own in self._log_odds(X)]

    def first_error(self, X: Iterable[Trace]) -> NDArray[np.int64]:
        """For each trace, the first step that is likely wrong, or −1."""
        return _first_below(self.predict_steps(X), self.threshold_)

    def decision_function(self, X: Iterable[Trace]) -> Floats:
        worst = np.nan_to_num(_worst(self._log_odds(X)), nan=self.empty_)
        return fitting.calibrated(self.calibration_, worst)
