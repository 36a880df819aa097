"""A response with its labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.estimators.case import Case


@dataclass(frozen=True)
class Example:
    case: Case
    correct: bool
    """Whether its answer is right."""
    step_labels: NDArray[np.bool_] | None = None
    """Of the steps up to the first wrong one, or of all; None if the steps have no labels."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """The other columns, by `column_key`."""

    @property
    def problem(self) -> str:
        return repr(self.case.context)
