"""White-box estimators, which look at a model's logits and hidden states."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.estimators.estimator import Estimator, as_model
from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.language_model import map_results
from stepdiv.estimators.models.local import LocalModel
from stepdiv.estimators.models.step_states import StepStates, step_states
from stepdiv.hosts.client import Missing


class WhiteBoxEstimator(Estimator):
    """An estimator that is a function of `StepStates`. One pass serves all the steps."""

    def __init__(self, model: LocalModel) -> None:
        self.model = as_model(model, LocalModel)

    def _values(self, states: StepStates, whole: bool) -> NDArray[Any]:
        """One for each step, or for the whole one alone."""
        raise NotImplementedError

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        return map_results(lambda x: self._values(x, whole)[-1], step_states(self.model, cases))

    def _of_steps(self, cases: list[Case]) -> Sequence[float | Missing]:
        values: list[Any] = []
        for case, x in zip(cases, step_states(self.model, cases), strict=True):
            values += [x] * len(case.steps) if isinstance(x, Missing) else [*self._values(x, False)]
        return values


class SelfCertainty(WhiteBoxEstimator):
    """The mean self-certainty of the tokens, in nats. It ranks, and is not a probability."""

    name = "self_certainty"
    is_probability = False

    def _values(self, states: StepStates, whole: bool) -> NDArray[Any]:
        certainty = states.self_certainty
        return np.average(certainty, weights=states.tokens, keepdims=True) if whole else certainty
