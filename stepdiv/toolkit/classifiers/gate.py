"""Accepts answers, with a bound on how many of them are wrong."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import CUT_OFF, Trace, as_traces, usable
from stepdiv.toolkit.classifiers.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.classifiers.labels import labels_of, problem_numbers
from stepdiv.toolkit.classifiers.provenance import difference, provenance_of
from stepdiv.toolkit.classifiers.trace_classifier import TakesTraces


def error_bound(errors: int, size: int, doubt: float) -> float:
    """The Clopper–Pearson bound, which the true error rate passes with probability `doubt`."""
    return 1.0 if errors == size else float(beta.isf(doubt, errors + 1, size - errors))


def fewest_needed(risk: float, doubt: float) -> int:
    """How many accepted answers, all of them right, bring the bound down to `risk`."""
    return math.ceil(math.log(doubt) / math.log1p(-risk))


def choose_threshold(
    scores: NDArray[np.float64], right: NDArray[np.bool_], risk: float, confidence: float
) -> tuple[float, float]:
    """
    The lowest threshold that is certified, and its bound; inf and NaN if there is none.

    The candidates accept numbers of answers that grow by a quarter. They depend on the scores
    alone, and share the doubt equally, so the bound holds for whichever is picked.
    """
    ranked, doubt = np.sort(scores[np.isfinite(scores)])[::-1], 1 - confidence
    sizes = [len(ranked)]
    while (fewer := sizes[-1] * 4 // 5) >= fewest_needed(risk, doubt / (len(sizes) + 1)):
        sizes.append(fewer)
    for size in sizes if len(ranked) else ():
        # Given the next score down, the answers above it are a plain sample of those to come.
        threshold = np.nextafter(ranked[size], math.inf) if size < len(ranked) else 0.0
        accepted = scores >= threshold
        bound = error_bound((accepted & ~right).sum(), accepted.sum(), doubt / len(sizes))
        if bound <= risk:
            return float(threshold), bound
    return math.inf, math.nan


def _whole(trace: Trace) -> bool:
    return usable(trace) and trace.finish_reason not in CUT_OFF


class Gate(TakesTraces, BaseEstimator):
    """
    Accepts an answer or abstains. With probability `confidence` over the data given to `fit`, at
    most `risk` of the answers that it accepts on new problems of the same kind are wrong.

    `fit` trains the classifier on some of the problems, and sets the threshold on the others, one
    trace each. A broken, empty or cut-off trace is never accepted.

    Args:
        estimator: A classifier with `fit` and `predict_proba` on traces; by default a
            `CorrectnessClassifier`.
        risk: The largest share of accepted answers that may be wrong.
        confidence: How sure that bound is.
        held_out: The share of the problems that set the threshold. Use 1 with a
            `FrozenEstimator` that was fitted on other problems.
        random_state: Seeds the split.

    Attributes:
        estimator_: The fitted classifier.
        threshold_: The least probability that is accepted; inf if nothing is.
        bound_: The certified error rate, at most `risk`; NaN if nothing is accepted.
        coverage_: The share of the held-out problems that were accepted.
    """

    def __init__(
        self,
        estimator: Any = None,
        risk: float = 0.1,
        confidence: float = 0.95,
        *,
        held_out: float = 0.5,
        random_state: int | None = 0,
    ) -> None:
        self.estimator = estimator
        self.risk = risk
        self.confidence = confidence
        self.held_out = held_out
        self.random_state = random_state

    def fit(self, X: Iterable[Trace], y: Any = None, *, sample_weight: None = None) -> Self:
        """`y` is as for `CorrectnessClassifier`. Weights are refused."""
        if sample_weight is not None:
            raise ValueError(
                "a Gate takes no sample_weight, since its bound counts each problem once; fit the "
                "classifier with weights on other problems, and give it as a FrozenEstimator"
            )
        for name in ("risk", "confidence"):
            if not 0 < getattr(self, name) < 1:
                raise ValueError(f"{name} must be between 0 and 1, got {getattr(self, name)}")
        if not 0 < self.held_out <= 1:
            raise ValueError(f"held_out must be above 0 and at most 1, got {self.held_out}")
        traces = as_traces(X, "X")
        right, problems = labels_of(traces, y, self.held_out < 1), problem_numbers(traces)
        random = check_random_state(self.random_state)
        count = problems.max() + 1
        held = random.permutation(count)[problems] < self.held_out * count
        shuffled = random.permutation(np.flatnonzero(held))
        held_traces = shuffled[np.unique(problems[shuffled], return_index=True)[1]]

        estimator = CorrectnessClassifier() if self.estimator is None else clone(self.estimator)
        starved = self.held_out < 1 and len(set(right[~held])) < 2
        train = np.arange(len(traces)) if starved else np.flatnonzero(~held)
        self.estimator_ = estimator.fit([traces[i] for i in train], right[train])
        signals = getattr(self.estimator_, "signals_", ["answer", "hidden", "focused"])
        self.provenance_ = provenance_of(traces, signals)

        scores = self._scores([traces[i] for i in held_traces])
        if starved:  # the classifier has seen these problems, so they certify nothing
            scores[:] = -math.inf
        self.threshold_, self.bound_ = choose_threshold(
            scores, right[held_traces], self.risk, self.confidence
        )
        self.coverage_ = float((scores >= self.threshold_).mean())
        if self.threshold_ == math.inf:
            warnings.warn(
                f"The gate accepts nothing: {len(scores)} held-out problems are too few, or too "
                f"hard to tell apart, to certify risk={self.risk} with confidence="
                f"{self.confidence}. At least {fewest_needed(self.risk, 1 - self.confidence)} of "
                "them would have to be accepted and right. Add problems or raise the risk.",
                UserWarning,
                stacklevel=2,
            )
        return self

    def predict(self, X: Iterable[Trace]) -> NDArray[np.bool_]:
        """True for each trace whose answer is accepted."""
        check_is_fitted(self)
        traces = as_traces(X, "X")
        if found := difference(self.provenance_, traces):
            raise ValueError(f"{found}, so the gate's bound does not hold for it")
        return self._scores(traces) >= self.threshold_

    def predict_proba(self, X: Iterable[Trace]) -> NDArray[np.float64]:
        """The classifier's probabilities of wrong and right."""
        check_is_fitted(self)
        return self.estimator_.predict_proba(X)

    def _scores(self, traces: Sequence[Trace]) -> NDArray[np.float64]:
        whole = np.array([_whole(trace) for trace in traces], bool)
        scores = np.full(len(traces), -math.inf)
        if whole.any():
            usable = [trace for trace, keep in zip(traces, whole, strict=True) if keep]
            scores[whole] = self.estimator_.predict_proba(usable)[:, 1]
        return scores
