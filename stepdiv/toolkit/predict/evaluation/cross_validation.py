"""Cross-validation by problem, and the metrics of what it gives."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import average_precision_score, f1_score

from stepdiv.core.ops import whole_number
from stepdiv.core.trace import Floats, Trace
from stepdiv.core.trace.bootstrap import bootstrap
from stepdiv.metrics import answer_metrics as metrics
from stepdiv.metrics.step_metrics import first_error_f1
from stepdiv.toolkit.predict import fitting, labels
from stepdiv.toolkit.predict.confidence import Confidence, assess
from stepdiv.toolkit.predict.grouping import Grouping, problem_numbers
from stepdiv.toolkit.predict.step_classifier import StepClassifier


@dataclass(frozen=True)
class Metrics:
    """Of one confidence, as means over the repeats. What one class does not define is NaN."""

    missing: int
    """How many traces had no confidence, and were left out."""
    auroc: float
    auroc_interval: tuple[float, float]
    pr_auc: float
    f1: float
    ece: float
    fpr_at_90_recall: float
    coverage_at_risk: float


@dataclass(frozen=True)
class FirstErrorMetrics:
    """ProcessBench's, of guesses at the first wrong step."""

    f1: float
    f1_interval: tuple[float, float]
    accuracy_on_flawed: float
    accuracy_on_clean: float


class CrossValidation:
    """A signal or a classifier gives one `Confidence` for each repeat of the folds."""

    def __init__(self, traces: Sequence[Trace], folds: int = 5, repeats: int = 1, seed: int = 0):
        self.traces, self.right = traces, labels.labels_of(traces, None)
        self.problems, folds = problem_numbers(traces), whole_number(folds, "folds", 2)
        seeds = range(seed, seed + whole_number(repeats, "repeats", 1))
        self.splits = [labels.folds(self.right, self.problems, folds, each) for each in seeds]
        if any(sum(len(test) for _, test in each) < len(traces) for each in self.splits):
            raise ValueError(
                f"{self.right.sum()} right and {(~self.right).sum()} wrong answers are too few to "
                "cross-validate: every fold needs both among its other problems."
                + Grouping(traces).why_fewer()
            )
        known = all("first_error" in trace.meta for trace in traces)
        self.first_errors = np.array([t.meta["first_error"] for t in traces]) if known else None

    def of_signal(self, name: str | None) -> list[Confidence]:
        return [assess(list(self.traces), name)] * len(self.splits)

    def of_classifier(self, classifier: Any) -> list[Confidence]:
        by_step = isinstance(classifier, StepClassifier) and self.first_errors is not None

        def judged(splits: labels.Splits) -> Confidence:
            first_error: dict[int, int] = {}

            def predict(train: labels.Indices, test: labels.Indices) -> Floats:
                seen, unseen = ([self.traces[i] for i in part] for part in (train, test))
                more = {"step_labels": [t.meta["first_error"] for t in seen]} if by_step else {}
                if by_step and set(more["step_labels"]) in ({-1}, {0}):
                    more = {}  # its steps are all of one class, so the answers' labels stand in
                fitted = clone(classifier).fit(seen, self.right[train], **more)
                with warnings.catch_warnings():  # a fold is a random part of the same traces
                    warnings.filterwarnings("ignore", "These traces have drifted")
                    result = assess(unseen, fitted)
                if by_step:
                    first_error.update(
                        {i: result.first_error.get(j, 0) for j, i in enumerate(test)}
                    )
                return result.values

            account = (
                "Confidence is the out-of-fold probability of a right answer: each trace is judged "
                f"by a classifier that never saw its problem ({len(splits)} folds)."
            )
            values = labels.out_of_fold(predict, splits, len(self.traces))
            return Confidence("out-of-fold", account, values, True, first_error=first_error)

        return [judged(splits) for splits in self.splits]

    def _probability(self, confidence: Confidence, splits: labels.Splits) -> Floats:
        """A ranking gets its probabilities from a curve that is fitted on the other folds."""
        values = confidence.values
        if not (confidence.is_probability or np.isnan(values).all()):
            # One wild score must not flatten the curve.
            values = values.clip(*np.nanquantile(values, [0.01, 0.99], method="nearest"))

        def predict(train: labels.Indices, test: labels.Indices) -> Floats:
            curve = fitting.fit_calibration(values[train], self.right[train])
            return expit(fitting.calibrated(curve, values[test]))

        if confidence.is_probability:
            return values
        return labels.out_of_fold(predict, splits, len(values))

    def metrics(self, repeats: list[Confidence], risk: float, among: Any = True) -> Metrics:
        """`among` marks the traces to measure on."""
        missing = np.isnan([each.values for each in repeats]).any(0)
        rows, right = among & ~missing, self.right[among & ~missing]
        rankings = np.array([each.values[rows] for each in repeats])
        probabilities = [each[rows] for each in map(self._probability, repeats, self.splits)]

        def mean(metric: Callable[..., float], values: Any, classes: int = 2) -> float:
            enough = len(set(right)) >= classes
            return float(np.mean([metric(right, each) for each in values])) if enough else np.nan

        coverage = functools.partial(metrics.coverage_at_risk, risk=risk)
        return Metrics(
            missing=int((among & missing).sum()),
            auroc=mean(metrics.auroc, rankings),
            auroc_interval=metrics.mean_auroc(right, rankings, self.problems[rows])[1:],
            pr_auc=mean(average_precision_score, rankings),
            f1=mean(lambda y, p: f1_score(y, p > 0.5), probabilities),
            ece=mean(metrics.ece, probabilities, classes=1),
            fpr_at_90_recall=mean(metrics.fpr_at_recall, rankings),
            coverage_at_risk=mean(coverage, rankings, classes=1),
        )

    def first_error_metrics(self, guesses: NDArray[np.int64]) -> FirstErrorMetrics:
        """Of [repeats, traces] guesses."""
        truth = np.asarray(self.first_errors)

        def f1(rows: labels.Indices) -> Any:
            return np.mean([first_error_f1(truth[rows], each[rows]) for each in guesses])

        value, low, high = bootstrap(f1, self.problems, draws=500, classes=truth < 0)
        on_flawed, on_clean = (guesses == truth)[:, truth >= 0], (guesses < 0)[:, truth < 0]
        return FirstErrorMetrics(
            value, (low, high), float(on_flawed.mean()), float(on_clean.mean())
        )
