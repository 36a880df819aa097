"""Accepts answers, with a bound on how many of them are wrong."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from stepdiv.core.trace import Trace, as_traces, in_batches
from stepdiv.toolkit.predict.confidence import (
    Assessor,
    assess,
    can_be_judged,
    is_plain,
    probabilities,
    signals_of,
)
from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.drift import Reservoir
from stepdiv.toolkit.predict.grouping import Grouping
from stepdiv.toolkit.predict.labels import whole_labels
from stepdiv.toolkit.predict.provenance import SeenSettings
from stepdiv.toolkit.predict.selection_bias import is_biased, is_selected, require_random_sample
from stepdiv.toolkit.predict.trace_classifier import TakesTraces


def error_bound(errors: int, size: int, doubt: float) -> float:
    """The Clopper–Pearson bound, which the true error rate passes with probability `doubt`."""
    return 1.0 if errors == size else float(beta.isf(doubt, errors + 1, size - errors))


def fewest_needed(risk: float, doubt: float) -> int:
    """How many accepted answers, all of them right, bring the bound down to `risk`."""
    return math.ceil(math.log(doubt) / math.log1p(-risk))


def choose_threshold(
    scores: NDArray[np.float64],
    right: NDArray[np.bool_],
    risk: float,
    confidence: float,
    lowest: float = 0.0,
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
        threshold = np.nextafter(ranked[size], math.inf) if size < len(ranked) else lowest
        accepted = scores >= threshold
        bound = error_bound((accepted & ~right).sum(), accepted.sum(), doubt / len(sizes))
        if bound <= risk:
            return float(threshold), bound
    return math.inf, math.nan


class _Survey:
    """What one pass over the traces shows."""

    def __init__(self, traces: Iterable[Trace]) -> None:
        self.labels: list[bool | None] = []
        self.whole: list[bool] = []
        self.settings, self.selected, grouping = SeenSettings(), 0, Grouping()
        for batch in in_batches(traces, "X"):
            self.labels += [trace.label for trace in batch]
            self.whole += (whole := [*map(can_be_judged, batch)])
            self.settings.add([*compress(batch, whole)])
            self.selected += sum(map(is_selected, batch))
            for trace in batch:
                grouping.add(trace)
        self.problems, self.why_fewer = grouping.problems(), grouping.why_fewer()


class Gate(TakesTraces, BaseEstimator):
    """
    Accepts an answer or abstains. With probability `confidence` over the data given to `fit`, at
    most `risk` of the answers that it accepts on new problems of the same kind are wrong.

    `fit` trains the classifier on some of the problems, and sets the threshold on the others, one
    trace each. A trace that cannot be judged, such as one that is cut off, is never accepted.

    The bound needs real labels, on a random sample of problems. With a classifier of agreement,
    the unlabelled problems train it and the labelled ones set the threshold.

    It also rests on how the answers were asked for. A system prompt, the earlier turns or an option
    of the request may be a part of each problem, as retrieved text is. `fit` takes it for that, and
    it is not checked, if over a fifth of the traces have none of its ten commonest values.

    Args:
        estimator: A classifier with `fit` and `predict_proba` on traces; by default a
            `CorrectnessClassifier`. Or a signal, higher where surer: a function of a trace, or the
            name of a built-in signal, a stored confidence or a meta column. Nothing is then
            trained, and every labelled problem sets the threshold. A function cannot be saved.
        risk: The largest share of accepted answers that may be wrong.
        confidence: How sure that bound is.
        held_out: The share of the problems that set the threshold. Use 1 with a
            `FrozenEstimator` that was fitted on other problems.
        random_state: Seeds the split.
        check_settings: Whether to refuse traces from another model, adapter, step rule or way of
            asking. Without that, the bound holds only for a mixture like that of the fit.

    Attributes:
        estimator_: The fitted classifier.
        threshold_: The least confidence that is accepted; inf if nothing is.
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
        check_settings: bool = True,
    ) -> None:
        self.estimator = estimator
        self.risk = risk
        self.confidence = confidence
        self.held_out = held_out
        self.random_state = random_state
        self.check_settings = check_settings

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
        traces = as_traces(X, "X") if isinstance(X, Iterator | Sequence | str) else X
        survey = _Survey(traces)
        problems, whole = survey.problems, np.array(survey.whole, bool)
        n_problems = problems.max(initial=-1) + 1
        known, right = self._labels(survey, y)
        require_random_sample(survey.selected, known.sum(), is_biased(traces, known))
        random = check_random_state(self.random_state)
        held = random.permutation(n_problems)[problems] < self.held_out * n_problems
        if self._is_plain or not known[whole].all():
            held = np.isin(problems, problems[known])
        shuffled = random.permutation(np.flatnonzero(held & known))
        judged = np.sort(shuffled[np.unique(problems[shuffled], return_index=True)[1]])

        by_labels = not (self._is_plain or self._by_agreement)
        starved = by_labels and self.held_out < 1 and len(set(right[~held & whole])) < 2
        train = ~held | starved | (self._by_agreement and bool(held.all()))
        train &= whole | ~whole.any()
        if self._is_plain:
            self.estimator_ = self.estimator
        else:
            estimator = CorrectnessClassifier() if self.estimator is None else clone(self.estimator)
            if not self.check_settings and "check_settings" in estimator.get_params():
                estimator.set_params(check_settings=False)
            some = compress(traces, train)
            self.estimator_ = estimator.fit(
                [*some] if isinstance(traces, list) else some, right[train]
            )
        signals = signals_of(self.estimator_)
        self.provenance_ = survey.settings.provenance(signals, self.check_settings, bound=True)

        assessor, parts, sample = Assessor(self.estimator_), [np.zeros(0)], Reservoir()
        for batch in in_batches(compress(traces, np.isin(np.arange(len(held)), judged))):
            parts.append(assessor(batch).values)
            sample.add([*filter(can_be_judged, batch)])
        scores = np.nan_to_num(np.concatenate(parts), nan=-math.inf)
        self.profile_ = sample.profile()
        if starved:  # the classifier has seen these problems, so they certify nothing
            scores[:] = -math.inf
        lowest = -sys.float_info.max if self._is_plain else 0.0
        self.threshold_, self.bound_ = choose_threshold(
            scores, right[judged], self.risk, self.confidence, lowest
        )
        self.coverage_ = float((scores >= self.threshold_).mean())
        if self.threshold_ == math.inf:
            why = self._why_nothing(len(scores), whole[judged].sum()) + survey.why_fewer
            warnings.warn(why, UserWarning, stacklevel=2)
        return self

    @property
    def _is_plain(self) -> bool:
        return is_plain(self.estimator)

    @property
    def _by_agreement(self) -> bool:
        return getattr(self.estimator, "labels", None) == "agreement"

    def _labels(self, survey: _Survey, y: Any) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which traces have a label, and the labels."""
        given = survey.labels if y is None else y
        known = np.array([label is not None for label in given], bool)
        if len(known) and not known.any():
            raise ValueError(
                "a gate's bound needs real labels, and no trace has one. Agreement cannot give it, "
                "since a model may agree with itself on a wrong answer; label a random sample, "
                "which `stepdiv review --random` lists"
            )
        by_labels = not (self._is_plain or self._by_agreement)
        needs_label = [is_whole and by_labels for is_whole in survey.whole]
        return known, whole_labels(survey.labels, y, needs_label, by_labels and self.held_out < 1)

    def _why_nothing(self, size: int, whole: int) -> str:
        needed = fewest_needed(self.risk, 1 - self.confidence)
        if whole < min(needed, size) and (size >= needed or not whole):
            return (
                f"The gate accepts nothing: {size - whole} of the {size} held-out answers are cut "
                "off, empty or broken, and it never accepts those. Let the model write more tokens."
            )
        return (
            f"The gate accepts nothing: {size} held-out problems are too few, or too hard to tell "
            f"apart, to certify risk={self.risk} with confidence={self.confidence}. At least "
            f"{needed} of them would have to be accepted and right. Add problems or raise the risk."
        )

    def predict(self, X: Iterable[Trace]) -> NDArray[np.bool_]:
        """True for each trace whose answer is accepted. It warns if they have drifted."""
        return np.asarray(assess(X, self).accepted)

    @available_if(lambda gate: not gate._is_plain)
    def predict_proba(self, X: Iterable[Trace]) -> NDArray[np.float64]:
        """The classifier's probabilities of wrong and right. A signal gives none."""
        return probabilities(X, self)
