"""The interface of every estimator."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace import STEP_CONFIDENCE, Floats, Trace, as_traces
from stepdiv.core.trace.signals import IS_PROBABILITY, WHOLE_CONFIDENCE
from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.language_model import LanguageModel, why_missing
from stepdiv.hosts.client import Missing

_EMPTY = Missing("the response is empty")


class MissingValuesWarning(UserWarning):
    pass


def as_cases(cases: Iterable[Case | Trace]) -> list[Case]:
    if not isinstance(cases, Iterable) or isinstance(cases, str):
        raise TypeError(f"cases must be a list, got {type(cases).__name__}")
    listed = [Case.from_trace(each) if isinstance(each, Trace) else each for each in cases]
    for i, case in enumerate(listed):
        if not isinstance(case, Case):
            raise TypeError(f"cases[{i}] must be a Case or a Trace, got {type(case).__name__}")
    return listed


def prefixes(cases: Sequence[Case]) -> list[Case]:
    """Each case as it stood after each of its steps."""
    return [case.through(i) for case in cases for i in range(len(case.steps))]


def by_case(values: Floats, cases: Sequence[Case]) -> list[Floats]:
    """From a value for each of the `prefixes`, those of each case."""
    return np.split(values, np.cumsum([len(case.steps) for case in cases], dtype=int))[:-1]


def as_model(model: Any, kind: type = LanguageModel) -> Any:
    if not isinstance(model, kind):
        either = " or an Endpoint" if kind is LanguageModel else ", since it reads the logits"
        raise TypeError(
            f"this needs a LocalModel(model, tokenizer){either}; got {type(model).__name__}"
        )
    return model


class Estimator:
    """
    Says how far to trust each step of a response, or the whole. Higher means more likely right.

    Where the model gives no usable result the value is NaN, with a warning. To write your own,
    set `name` and define `estimate`.

    Attributes:
        name: Names the columns that `add_to` writes.
        is_probability: Whether the values are probabilities, and not only a ranking.
        missing: How many values have been NaN so far, by reason.
    """

    name = "estimator"
    is_probability = True

    @property
    def missing(self) -> Counter[str]:
        return vars(self).setdefault("_missing", Counter())

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        """For each case, the confidence in its last step or, if `whole`, in all of it."""
        raise NotImplementedError

    def by_step(self, cases: Iterable[Case | Trace]) -> list[Floats]:
        """For each case, the confidence in each step, given all that came before it."""
        listed = as_cases(cases)
        return by_case(self._counted(self._of_steps(listed)), listed)

    def whole(self, cases: Iterable[Case | Trace]) -> Floats:
        """For each case, the confidence in the response, asked once."""
        listed = as_cases(cases)
        said = [bool("".join(case.steps).strip()) for case in listed]
        found = iter(self.estimate([c for c, own in zip(listed, said, strict=True) if own], True))
        return self._counted([next(found) if own else _EMPTY for own in said])

    def add_to(self, traces: Iterable[Trace]) -> None:
        """
        Store the confidences in the traces, for `TraceFeatures` and `stepdiv evaluate`: as
        `steps["confidence/NAME"]`, and in every row of `steps["whole_confidence/NAME"]`.
        """
        listed = as_traces(traces)
        for trace, steps, whole in zip(
            listed, self.by_step(listed), self.whole(listed), strict=True
        ):
            trace.steps[STEP_CONFIDENCE + self.name] = steps.astype(np.float32)
            trace.steps[WHOLE_CONFIDENCE + self.name] = np.full(len(steps), whole, np.float32)
            trace.settings[IS_PROBABILITY + self.name] = self.is_probability
            trace.settings[STEP_CONFIDENCE + self.name] = getattr(
                getattr(self, "model", None), "name", None
            )

    def _of_steps(self, cases: list[Case]) -> Sequence[float | Missing]:
        return self.estimate(prefixes(cases), False)

    def _counted(self, values: Sequence[float | Missing]) -> Floats:
        reasons, why = why_missing(values)
        if reasons:
            self.missing.update(reasons)
            message = f"{self.name} lacks some of {len(values)} values: {why}"
            warnings.warn(message, MissingValuesWarning, stacklevel=3)
        return np.array([math.nan if isinstance(x, Missing) else x for x in values], np.float64)
