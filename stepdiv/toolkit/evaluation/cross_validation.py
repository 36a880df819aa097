"""Cross-validation by problem, with the trivial baselines beside whatever is being judged."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import average_precision_score, f1_score

from stepdiv.core.trace import STEP_CONFIDENCE, Trace, holds_digit
from stepdiv.toolkit.classifiers import fitting
from stepdiv.toolkit.classifiers.feature_groups import WHOLE_CONFIDENCE, confidences_in
from stepdiv.toolkit.classifiers.labels import folds, labels_of, problem_numbers
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.step_classifier import StepClassifier, first_error_f1
from stepdiv.toolkit.evaluation import answer_metrics


def _counted(trace: Trace, name: str) -> Floats:
    return trace.tokens[name][trace.tokens["included"]]


BASELINES: dict[str, Callable[[Trace], float]] = {
    "length": lambda t: -t.tokens["included"].sum(),
    "mean log-probability": lambda t: _counted(t, "logprob").mean(),
    "mean entropy": lambda t: -_counted(t, "entropy").mean(),
}
SINGLE_SIGNALS = BASELINES | {
    "worst step's entropy": lambda t: -np.nanmax(t.steps["entropy"]),
    "mean self-certainty": lambda t: _counted(t, "self_certainty").mean(),
    "worst step's self-certainty": lambda t: np.nanmin(t.steps["self_certainty"]),
    "entropy summed over digits": lambda t: (
        -(t.tokens["entropy"] @ (holds_digit(t) & t.tokens["included"]))
    ),
}


def _lowest(column: str, trace: Trace) -> float:
    return trace.steps[column].min() if trace.n_steps else np.nan


def estimators_signals(traces: Sequence[Trace]) -> dict[str, Callable[[Trace], float]]:
    """Two for each confidence estimator that the traces hold. They may be NaN."""
    names = [column.removeprefix(STEP_CONFIDENCE) for column in confidences_in(traces)]
    return {
        f"{name}, {how}": functools.partial(_lowest, prefix + name)
        for name in names
        for how, prefix in (("worst step", STEP_CONFIDENCE), ("whole", WHOLE_CONFIDENCE))
    }


@dataclass
class Scores:
    """[repeats, traces], each from a model that had not seen the trace's problem."""

    ranking: Floats
    probability: Floats
    first_error: NDArray[np.int64] | None = None


class CrossValidation:
    def __init__(self, traces: Sequence[Trace], n_folds: int = 5, repeats: int = 1, seed: int = 0):
        self.traces, self.right = traces, labels_of(traces, None)
        self.problems = problem_numbers(traces)
        self.splits = [
            list(folds(self.right, self.problems, n_folds, seed + i)) for i in range(repeats)
        ]
        if any(sum(len(test) for _, test in each) < len(traces) for each in self.splits):
            raise ValueError(
                f"{self.right.sum()} right and {(~self.right).sum()} wrong answers are too few to "
                "cross-validate: every fold needs both among its other problems"
            )

    def _blank(self) -> Floats:
        return np.zeros((len(self.splits), len(self.traces)))

    def of_signal(self, signal: Callable[[Trace], float]) -> Scores:
        """A signal is ranked as it is. A curve fitted on the other folds gives its probability."""
        values = np.array([signal(trace) for trace in self.traces], np.float64).clip(-1e4, 1e4)
        probability = self._blank()
        for repeat, splits in enumerate(self.splits):
            for train, test in splits:
                curve = fitting.fit_calibration(values[train], self.right[train])
                probability[repeat, test] = expit(fitting.calibrated(curve, values[test]))
        return Scores(self._blank() + values, probability)

    def of_estimator(self, estimator: Any) -> Scores:
        probability, first_error = self._blank(), self._blank().astype(np.int64)
        by_step = isinstance(estimator, StepClassifier) and self.first_errors is not None
        for repeat, splits in enumerate(self.splits):
            for train, test in splits:
                seen, unseen = ([self.traces[i] for i in part] for part in (train, test))
                more = {"step_labels": [t.meta["first_error"] for t in seen]} if by_step else {}
                fitted = clone(estimator).fit(seen, self.right[train], **more)
                probability[repeat, test] = fitted.predict_proba(unseen)[:, 1]
                if by_step:
                    first_error[repeat, test] = fitted.first_error(unseen)
        return Scores(probability, probability, first_error if by_step else None)

    @property
    def first_errors(self) -> NDArray[np.int64] | None:
        known = all("first_error" in trace.meta for trace in self.traces)
        return np.array([trace.meta["first_error"] for trace in self.traces]) if known else None

    def resampled_aurocs(self, scores: Scores, among: Any = slice(None)) -> Floats:
        right, problems = self.right[among], self.problems[among].tolist()
        repeats = np.unique(scores.ranking[:, among], axis=0)
        return np.mean([answer_metrics.resampled_aurocs(right, x, problems, 0) for x in repeats], 0)

    def summary(self, scores: Scores, risk: float, among: Any = slice(None)) -> dict[str, Any]:
        """Means over the repeats. What one class alone does not define is NaN."""
        known = ~np.isnan(scores.ranking[0, among])
        among = np.arange(len(self.right))[among][known]
        right = self.right[among]
        ranking, probability = scores.ranking[:, among], scores.probability[:, among]

        def mean(metric: Callable[..., float], values: Floats, two_classes: bool = True) -> float:
            if not len(right) or (two_classes and right.all() == right.any()):
                return np.nan
            return float(np.mean([metric(right, each) for each in values]))

        auroc = mean(answer_metrics.auroc, ranking)
        drawn = [np.nan] if np.isnan(auroc) else self.resampled_aurocs(scores, among)
        return {
            "missing": int((~known).sum()),
            "auroc": auroc,
            "auroc_interval": np.quantile(drawn, [0.025, 0.975]).tolist(),
            "pr_auc": mean(average_precision_score, ranking),
            "f1": mean(lambda y, p: f1_score(y, p > 0.5), probability),
            "ece": mean(answer_metrics.ece, probability, False),
            "fpr_at_90_recall": mean(answer_metrics.fpr_at_recall, ranking),
            "coverage_at_risk": mean(
                lambda y, x: answer_metrics.coverage_at_risk(y, x, risk), ranking, False
            ),
        }

    def first_error_summary(self, guesses: NDArray[np.int64]) -> dict[str, Any]:
        """Of [repeats, traces] guesses at the first wrong step."""
        truth, random = self.first_errors, np.random.default_rng(0)
        assert truth is not None
        size = self.problems.max() + 1
        drawn = []
        for _ in range(500):
            copies = np.bincount(random.integers(size, size=size), minlength=size)[self.problems]
            rows = np.arange(len(truth)).repeat(copies)
            if len(set(truth[rows] < 0)) == 2:
                drawn.append(np.mean([first_error_f1(truth[rows], x[rows]) for x in guesses]))
        return {
            "f1": float(np.mean([first_error_f1(truth, each) for each in guesses])),
            "f1_interval": np.quantile(drawn, [0.025, 0.975]).tolist(),
            "accuracy_on_flawed": float((guesses == truth)[:, truth >= 0].mean()),
            "accuracy_on_clean": float((guesses < 0)[:, truth < 0].mean()),
        }
