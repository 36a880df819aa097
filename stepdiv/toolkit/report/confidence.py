"""What "confidence" is in a report: its numbers, and an account of where they came from."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace import Trace, as_traces, usable
from stepdiv.toolkit.classifiers.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.classifiers.feature_groups import WHOLE_CONFIDENCE
from stepdiv.toolkit.classifiers.features import MissingSignal
from stepdiv.toolkit.classifiers.gate import Gate
from stepdiv.toolkit.classifiers.labels import problem_numbers
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.step_classifier import StepClassifier
from stepdiv.toolkit.evaluation.cross_validation import SINGLE_SIGNALS, CrossValidation

FEWEST_PROBLEMS = 10
"""With a right answer, and with a wrong one. Under that, cross-validation gives mostly noise."""
_FALLBACK = "mean log-probability"


@dataclass
class Confidence:
    """
    A number for each trace, higher where its answer is more likely right.

    Attributes:
        name: For legends.
        account: Where the numbers came from, in a sentence or two.
        values: NaN for a trace that has none, such as an empty or broken one.
        is_probability: Whether a reliability curve of them means anything.
        accepted: A gate's verdicts.
        steps: A step classifier's probability of each step, by the trace's position.
        first_error: The first step that it calls wrong, or −1, by the trace's position.
    """

    name: str
    account: str
    values: Floats
    is_probability: bool = False
    accepted: NDArray[np.bool_] | None = None
    steps: dict[int, Floats] = field(default_factory=dict)
    first_error: dict[int, int] = field(default_factory=dict)


def as_number(value: Any) -> float:
    """A value of meta as a finite number, or NaN. One that came from a CSV may be text."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str | numbers.Real) and math.isfinite(number := float(value)):
            return number
    return math.nan


def _of_stored(traces: Sequence[Trace], name: str) -> Confidence:
    column = WHOLE_CONFIDENCE + name
    stored = [t.steps[column][0] if usable(t) and column in t.steps else np.nan for t in traces]
    values = np.array(stored, np.float64)
    is_probability = not ((values < 0) | (values > 1)).any()  # self-certainty is in nats
    what = "probability" if is_probability else "score"
    account = (
        f"Confidence is the {what} that the estimator “{name}” gave each whole response. If "
        "it was trained on any of these problems, the figures flatter it."
    )
    return Confidence(name, account, values, is_probability)


def _of_signal(traces: Sequence[Trace], name: str) -> Confidence:
    columns = {column for trace in traces for column in trace.steps}
    stored = sorted(
        x.removeprefix(WHOLE_CONFIDENCE) for x in columns if x.startswith(WHOLE_CONFIDENCE)
    )
    if name in stored:
        return _of_stored(traces, name)
    if name in SINGLE_SIGNALS:
        values = [SINGLE_SIGNALS[name](t) if usable(t) else math.nan for t in traces]
        negated = ", negated so that higher is surer" * ("entropy" in name or name == "length")
        account = f"Confidence is a plain signal, not a probability: {name}{negated}."
        return Confidence(name, account, np.array(values, np.float64).clip(-1e30, 1e30))
    values = [as_number(trace.meta.get(name)) for trace in traces]
    if np.isnan(values).all():
        raise ValueError(
            f"the confidence must be one of {[*SINGLE_SIGNALS, *stored]} or a meta column of "
            f"numbers, got {name!r}"
        )
    account = f"Confidence is the meta column “{name}”, taken as a score: higher is surer."
    return Confidence(name, account, np.array(values))


def _of_numbers(traces: Sequence[Trace], given: Any) -> Confidence:
    values = np.array(given, np.float64)
    if values.shape != (len(traces),):
        raise ValueError(
            f"confidence must have a number for each of the {len(traces)} traces, "
            f"got shape {list(values.shape)}"
        )
    return Confidence("confidence", "Confidence is a score that was given for each trace.", values)


def _of_estimator(traces: Sequence[Trace], estimator: Any) -> Confidence:
    inner = estimator.estimator_ if isinstance(estimator, Gate) else estimator
    account = (
        f"Confidence is the probability of a right answer from a {type(inner).__name__} that was "
        "fitted beforehand. If it was fitted on any of these problems, the figures flatter it."
    )
    found = Confidence("fitted model", account, np.full(len(traces), np.nan), is_probability=True)
    which = [i for i, trace in enumerate(traces) if usable(trace)]
    if not (some := [traces[i] for i in which]):
        return found
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found.values[which] = estimator.predict_proba(some)[:, 1]
        if isinstance(estimator, Gate):
            found.accepted = np.zeros(len(traces), bool)
            found.accepted[which] = estimator.predict(some)
        if isinstance(inner, StepClassifier):
            found.steps = dict(zip(which, inner.predict_steps(some), strict=True))
            found.first_error = dict(zip(which, inner.first_error(some).tolist(), strict=True))
    # Whoever reads the page has not seen the terminal.
    for message in dict.fromkeys(str(each.message) for each in caught):
        found.account += f" Warning: {message}."
        warnings.warn(message, UserWarning, stacklevel=3)
    return found


def _cross_validated(traces: Sequence[Trace]) -> Confidence:
    whole = [i for i, trace in enumerate(traces) if usable(trace)]
    graded = [i for i in whole if traces[i].label is not None]
    seen = [traces[i] for i in graded]
    right, problems = np.array([t.label for t in seen], bool), problem_numbers(seen)
    if min(len(set(problems[right])), len(set(problems[~right]))) < FEWEST_PROBLEMS:
        found = _of_signal(traces, _FALLBACK)
        found.account += (
            f" A classifier needs right answers to {FEWEST_PROBLEMS} problems and wrong ones to "
            f"{FEWEST_PROBLEMS}, or to be fitted on another run."
        )
        return found
    values = np.full(len(traces), np.nan)
    values[graded] = CrossValidation(seen).of_estimator(CorrectnessClassifier()).probability[0]
    account = (
        "Confidence is the out-of-fold probability of a right answer: each trace is judged by a "
        "logistic classifier that never saw its problem (5 folds)."
    )
    if rest := [i for i in whole if traces[i].label is None]:
        with contextlib.suppress(MissingSignal):
            fitted = CorrectnessClassifier().fit(seen)
            values[rest] = fitted.predict_proba([traces[i] for i in rest])[:, 1]
            account += " Unlabelled traces are judged by one fitted on all the labelled ones."
    return Confidence("out-of-fold", account, values, is_probability=True)


def confidence_of(traces: Iterable[Trace], source: Any = None) -> Confidence:
    """
    Args:
        traces: The traces to judge.
        source: A fitted classifier or gate; the name of a signal, such as "mean entropy", of an
            estimator whose confidences the traces hold, or of a meta column; or a score for each
            trace. By default a classifier is cross-validated by problem, and where the labels are
            too few the mean log-probability is used.
    """
    listed = as_traces(traces)
    if source is None:
        return _cross_validated(listed)
    if isinstance(source, Confidence):
        _of_numbers(listed, source.values)  # for its check of the length
        return source
    if isinstance(source, str):
        return _of_signal(listed, source)
    if hasattr(source, "predict_proba"):
        return _of_estimator(listed, source)
    if hasattr(source, "fit"):
        raise ValueError(f"a {type(source).__name__} is not a classifier, so it has no confidence")
    return _of_numbers(listed, source)
