"""A response with its labels, and the baseline that studies rank responses beside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.local import LocalModel


@dataclass(frozen=True)
class Example:
    case: Case
    correct: bool
    """Whether its answer is right."""
    step_labels: NDArray[np.bool_] | None = None
    """Of the steps up to the first wrong one, or of all; None if the steps have no labels."""
    error_types: Sequence[str] = ()
    """For each step, the kind of its error if it has one."""
    perturbed: Case | None = None
    """The same in other words, or with other images."""

    @property
    def problem(self) -> str:
        return repr(self.case.context)


def labelled_steps(examples: Sequence[Example], steps: Sequence[Any]) -> list[Any]:
    """The labels, the values and the problems of the steps that have a label."""
    rows = [
        (label, value, each.problem)
        for each, own in zip(examples, steps, strict=True)
        if each.step_labels is not None
        for label, value in zip(each.step_labels, own, strict=False)
    ]
    return [np.array([row[i] for row in rows]) for i in range(3)]


def length_baseline(examples: Sequence[Example], models: Sequence[Any]) -> tuple[str, list[Any]]:
    """Its name, and minus each step's tokens. Only a local model has a tokenizer to count them."""
    local = [model for model in models if isinstance(model, LocalModel)]

    def length(step: str) -> int:
        return len(local[0].tokenizer.encode(step, add_special_tokens=False) if local else step)

    steps = [-np.array([*map(length, each.case.steps)], float) for each in examples]
    return "length" if local else "length in characters", steps
