"""What "confidence" is in a report: its numbers, and an account of where they came from."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepdiv.core.trace import Trace, as_traces, usable
from stepdiv.core.trace.signals import is_probability
from stepdiv.toolkit.predict.confidence import Confidence, predictions
from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.drift import Reservoir, warn_of_drift
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation
from stepdiv.toolkit.predict.features import MissingSignal
from stepdiv.toolkit.predict.labels import fewest_problems, problem_numbers
from stepdiv.toolkit.predict.rankings import (
    ACCOUNT,
    DEFAULT,
    as_number,
    plain_scores,
    single_signals,
    stored_signals,
)
from stepdiv.toolkit.predict.selection_bias import warn_of_selection_bias

FEWEST_PROBLEMS = 10
"""With a right answer, and with a wrong one. Under that, cross-validation gives mostly noise."""


def _of_name(traces: Sequence[Trace], name: str) -> Confidence:
    stored, plain = stored_signals(traces), single_signals(traces)
    spellings = (f"{name}, whole", f"{name}, worst step", name)
    if signal := next((x for x in spellings if x in stored), None):
        values = np.array([stored[signal](t) if usable(t) else math.nan for t in traces])
        source, _, part = signal.rpartition(", ")
        in_range = not ((values < 0) | (values > 1)).any()
        # The lowest probability of a step is not the probability of the answer.
        probability = part == "whole" and is_probability(traces, source) and in_range
        account = (
            f"Confidence is the {'probability' if probability else 'score'} that the estimator "
            f"“{source}” gave each {'whole response' if part == 'whole' else part}. If it was "
            "trained on any of these problems, the figures flatter it."
        )
        return Confidence(name, account, values, probability)
    if name in plain:
        what = ACCOUNT if name == DEFAULT else name
        account = f"Confidence is a plain signal, not a probability: {what}, with higher as surer."
        return Confidence(name, account, plain_scores(name, traces))
    values = np.array([as_number(trace.meta.get(name)) for trace in traces])
    if np.isnan(values).all():
        raise ValueError(
            f"the confidence must be one of {[*plain, *stored]} or a meta column of "
            f"numbers, got {name!r}"
        )
    account = f"Confidence is the meta column “{name}”, taken as a score: higher is surer."
    return Confidence(name, account, values)


def _of_numbers(traces: Sequence[Trace], given: Any) -> Confidence:
    values = np.array(given, np.float64)
    if values.shape != (len(traces),):
        raise ValueError(
            f"confidence must have a number for each of the {len(traces)} traces, "
            f"got shape {list(values.shape)}"
        )
    return Confidence("confidence", "Confidence is a score that was given for each trace.", values)


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Gives a list that then holds them, since whoever reads the page has not seen the terminal."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield notes
    for message in dict.fromkeys(str(each.message) for each in caught):
        notes.append(f" Warning: {message.removesuffix('.')}.")
        warnings.warn(message, UserWarning, stacklevel=5)


def _of_classifier(traces: Sequence[Trace], classifier: Any) -> Confidence:
    with _noting_warnings() as notes:
        found = predictions(classifier, traces, [i for i, t in enumerate(traces) if usable(t)])
        warn_of_drift(classifier, Reservoir(traces))
    return replace(found, account=found.account + "".join(notes))


def with_caveat_on_labels(traces: Sequence[Trace], confidence: Confidence) -> Confidence:
    """For a run that is labelled only in part."""
    with _noting_warnings() as notes:
        if len({trace.label is None for trace in traces}) > 1:
            warn_of_selection_bias(traces)
    return replace(confidence, account=confidence.account + "".join(notes))


def _cross_validated(traces: Sequence[Trace]) -> Confidence:
    whole = [i for i, trace in enumerate(traces) if usable(trace)]
    graded = [i for i in whole if traces[i].label is not None]
    seen = [traces[i] for i in graded]
    right = np.array([trace.label for trace in seen], bool)
    if fewest_problems(right, problem_numbers(seen)) < FEWEST_PROBLEMS:
        found = _of_name(traces, DEFAULT)
        found.account += (
            f" A classifier needs right answers to {FEWEST_PROBLEMS} problems and wrong ones to "
            f"{FEWEST_PROBLEMS}, or to be fitted on another run."
        )
        return found
    values = np.full(len(traces), np.nan)
    (found,) = CrossValidation(seen).of_classifier(CorrectnessClassifier())
    values[graded] = found.values
    if rest := [i for i in whole if traces[i].label is None]:
        with contextlib.suppress(MissingSignal):
            fitted = CorrectnessClassifier().fit(seen)
            values[rest] = fitted.predict_proba([traces[i] for i in rest])[:, 1]
            found.account += " Unlabelled traces are judged by one fitted on all the labelled ones."
    return replace(found, values=values)


def confidence_of(traces: Iterable[Trace], source: Any = None) -> Confidence:
    """
    Args:
        traces: The traces to judge.
        source: A fitted classifier or gate; the name of a signal, such as "mean entropy", of a
            confidence that the traces hold, such as "p_true", or of a meta column; or a score for
            each trace. By default a classifier is cross-validated by problem, and where the labels
            are too few a plain signal is used: the log-probability of its numbers and answer.
    """
    listed = as_traces(traces)
    if source is None:
        return _cross_validated(listed)
    if isinstance(source, Confidence):
        _of_numbers(listed, source.values)  # for its check of the length
        return source
    if isinstance(source, str):
        return _of_name(listed, source)
    if hasattr(source, "predict_proba") or hasattr(source, "fit"):
        return _of_classifier(listed, source)
    return _of_numbers(listed, source)
