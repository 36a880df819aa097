"""A confidence in each trace's answer: from a single signal, or from a fitted classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace import Trace
from stepdiv.toolkit.classifiers.gate import Gate
from stepdiv.toolkit.classifiers.learners import Floats
from stepdiv.toolkit.classifiers.step_classifier import StepClassifier


@dataclass
class Confidence:
    """
    A number for each trace, higher where its answer is more likely right.

    Attributes:
        name: For legends.
        account: Where the numbers came from, in a sentence or two.
        values: NaN for a trace that has none, such as an empty or broken one.
        is_probability: Whether a reliability curve of them means anything.
        accepted: A gate's decisions.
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


def predictions(classifier: Any, traces: Sequence[Trace], which: Sequence[int]) -> Confidence:
    """All that a fitted classifier or gate says of the traces at the positions `which`."""
    inner = classifier.estimator_ if isinstance(classifier, Gate) else classifier
    if not hasattr(classifier, "predict_proba"):
        raise ValueError(f"a {type(inner).__name__} is not a classifier, so it has no confidence")
    account = (
        f"Confidence is the probability of a right answer from a {type(inner).__name__} that was "
        "fitted beforehand. If it was fitted on any of these problems, the figures flatter it."
    )
    found = Confidence("fitted model", account, np.full(len(traces), np.nan), is_probability=True)
    some = [traces[i] for i in which]
    if isinstance(classifier, Gate):
        found.accepted = np.zeros(len(traces), bool)
        found.accepted[which] = classifier.predict(some)
    if some:
        found.values[which] = classifier.predict_proba(some)[:, 1]
    if isinstance(inner, StepClassifier):
        found.steps = dict(zip(which, inner.predict_steps(some), strict=True))
        found.first_error = dict(zip(which, inner.first_error(some).tolist(), strict=True))
    return found
