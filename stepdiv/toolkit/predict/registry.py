"""The classifiers by the names that the commands know them by."""

from collections.abc import Sequence
from typing import Any

from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
from stepdiv.toolkit.predict.learners import KINDS
from stepdiv.toolkit.predict.sequence_classifier import CELLS, SequenceClassifier
from stepdiv.toolkit.predict.step_classifier import StepClassifier

RESPONSE_CLASSIFIERS = (*KINDS, *CELLS)


def make_classifier(
    name: str,
    features: Sequence[str] | None = None,
    labels: str | None = None,
    check_settings: bool = True,
) -> Any:
    """`features` are groups for the first four, and step columns for the others."""
    if name in KINDS:
        return CorrectnessClassifier(
            name, groups=features, labels=labels, check_settings=check_settings
        )
    if labels:
        raise ValueError(f"--labels {labels} takes one of the classifiers {list(KINDS)}")
    if name in CELLS:
        return SequenceClassifier(name, features=features, check_settings=check_settings)
    if name == "steps":
        return StepClassifier(features=features, check_settings=check_settings)
    raise ValueError(
        f"the classifier must be one of {[*RESPONSE_CLASSIFIERS, 'steps']}, got {name!r}"
    )
