"""A response with its labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepdiv.toolkit.models.case import Case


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
