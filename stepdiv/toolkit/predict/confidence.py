"""A confidence in each trace's answer: from a single signal, or from a fitted classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace import Floats, Trace
from stepdiv.toolkit.predict.gate import Gate, check_bound, is_whole
from stepdiv.toolkit.predict.rankings import plain_scores
from stepdiv.toolkit.predict.step_classifier import StepClassifier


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
        gate: The gate that decided.
    """

    name: str
    account: str
    values: Floats
    is_probability: bool = False
    accepted: NDArray[np.bool_] | None = None
    steps: dict[int, Floats] = field(default_factory=dict)
    first_error: dict[int, int] = field(default_factory=dict)
    gate: Gate | None = None


def predictions(classifier: Any, traces: Sequence[Trace], which: Sequence[int]) -> Confidence:
    """All that a fitted classifier or gate says of the traces at the positions `which`."""
    gate = classifier if isinstance(classifier, Gate) else None
    inner, some = gate.estimator_ if gate else classifier, [traces[i] for i in which]
    found = Confidence("fitted model", "", np.full(len(traces), np.nan), gate=gate)
    if gate:
        check_bound(gate, some)
    if hasattr(classifier, "predict_proba"):
        agrees = getattr(inner, "predicts_agreement", False)
        what = "that another sample would agree" if agrees else "of a right answer"
        found.account = (
            f"Confidence is the probability {what}, from a classifier that was "
            "fitted beforehand. If it was fitted on any of these problems, the figures flatter it."
        )
        found.is_probability, found.name = not agrees, "agreement" if agrees else found.name
        found.values[which] = classifier.predict_proba(some)[:, 1] if some else []
    elif gate:
        found.name = inner if isinstance(inner, str) else "the gate's score"
        found.account = f"Confidence is a plain score, not a probability: {found.name}."
        found.values[which] = plain_scores(inner, some)
    else:
        raise ValueError(f"a {type(inner).__name__} is not a classifier, so it has no confidence")
    if gate:
        found.accepted = np.array([*map(is_whole, traces)], bool) & (
            found.values >= gate.threshold_
        )
    if isinstance(inner, StepClassifier):
        found.steps = dict(zip(which, inner.predict_steps(some), strict=True))
        found.first_error = dict(zip(which, inner.first_error(some).tolist(), strict=True))
    return found
