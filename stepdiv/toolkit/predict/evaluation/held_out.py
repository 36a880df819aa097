"""What "confidence" is in a report: its numbers, and an account of where they came from."""

import contextlib
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepdiv.core.trace import Trace, as_traces
from stepdiv.core.trace.bootstrap import fewest_problems
from stepdiv.toolkit.predict.confidence import Confidence, assess, can_be_judged
from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation
from stepdiv.toolkit.predict.grouping import problem_numbers
from stepdiv.toolkit.predict.provenance import MixedSettings, UnfitTrace
from stepdiv.toolkit.predict.selection_bias import NO_RANDOM_SAMPLE, is_biased, rest_on_selected

FEWEST_PROBLEMS = 10
"""With a right answer, and with a wrong one. Under that, cross-validation gives mostly noise."""


def _of_numbers(traces: Sequence[Trace], given: Any) -> Confidence:
    values = np.array(given, np.float64)
    if values.shape != (len(traces),):
        raise ValueError(
            f"confidence must have a number for each of the {len(traces)} traces, "
            f"got shape {list(values.shape)}"
        )
    values[[not can_be_judged(trace) for trace in traces]] = np.nan
    return Confidence("confidence", "Confidence is a number that was given for each trace.", values)


def _with_warning(confidence: Confidence, message: str) -> Confidence:
    """It goes into the account too, since whoever reads the page has not seen the terminal."""
    warnings.warn(message, UserWarning, stacklevel=4)
    note = f" Warning: {message.removesuffix('.')}."
    return replace(confidence, account=confidence.account + note)


def _assessed(traces: list[Trace], source: Any) -> Confidence:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = assess(traces, source)
    for message in dict.fromkeys(str(each.message) for each in caught):
        result = _with_warning(result, message)
    return result


def _labels_are_biased(traces: Sequence[Trace]) -> bool:
    return is_biased(traces, [trace.label is not None for trace in traces])


def with_caveat_on_labels(traces: Sequence[Trace], confidence: Confidence) -> Confidence:
    """For a run that is labelled only in part."""
    return _with_warning(confidence, NO_RANDOM_SAMPLE) if _labels_are_biased(traces) else confidence


def _unfitted(traces: list[Trace], why: str) -> Confidence:
    result = assess(traces)
    return replace(result, account=f"{result.account} A classifier needs {why}.")


def _cross_validated(traces: list[Trace]) -> Confidence:
    whole = [i for i, trace in enumerate(traces) if can_be_judged(trace)]
    graded = [i for i in whole if traces[i].label is not None]
    seen = [traces[i] for i in graded]
    right = np.array([trace.label for trace in seen], bool)
    if fewest_problems(right, problem_numbers(seen)) < FEWEST_PROBLEMS:
        return _unfitted(
            traces,
            f"right answers to {FEWEST_PROBLEMS} problems and wrong ones to {FEWEST_PROBLEMS}, or "
            "to be fitted on another run",
        )
    if _labels_are_biased(traces) or rest_on_selected(seen):
        return _unfitted(traces, "labels on a random sample")
    try:
        (result,) = CrossValidation(seen).of_classifier(CorrectnessClassifier())
    except (MixedSettings, UnfitTrace):
        return _unfitted(traces, "traces that were all made with one model and the same settings")
    values = np.full(len(traces), np.nan)
    values[graded] = result.values
    if rest := [i for i in whole if traces[i].label is None]:
        with contextlib.suppress(UnfitTrace):
            fitted = CorrectnessClassifier().fit(seen)
            values[rest] = assess([traces[i] for i in rest], fitted).values
            result.account += (
                " Unlabelled traces are judged by one fitted on all the labelled ones."
            )
    return replace(result, values=values)


def confidence_of(traces: Iterable[Trace], source: Any = None) -> Confidence:
    """
    Args:
        traces: The traces to judge.
        source: A fitted classifier or gate; the name of a signal, such as "mean entropy", of a
            confidence that the traces hold, such as "p_true", or of a meta column; or a number for
            each trace. By default a classifier is cross-validated by problem, and where the labels
            are too few the default of `stepdiv.confidence` is used.
    """
    listed = as_traces(traces)
    if source is None:
        return _cross_validated(listed)
    if isinstance(source, Confidence):
        _of_numbers(listed, source.values)  # for its check of the length
        return source
    if isinstance(source, str) or hasattr(source, "predict_proba") or hasattr(source, "fit"):
        return _assessed(listed, source)
    return _of_numbers(listed, source)
