"""Linear heads that are trained on a frozen model's hidden states."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from stepdiv.core.trace import Floats, Trace, container
from stepdiv.estimators.estimator import as_cases
from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.local import LocalModel, fingerprint
from stepdiv.estimators.models.step_states import StepStates, step_states
from stepdiv.estimators.white_box import WhiteBoxEstimator
from stepdiv.hosts.client import Missing
from stepdiv.metrics.arguments import Indices, as_labels
from stepdiv.toolkit.predict import fitting
from stepdiv.toolkit.predict.labels import folds, known_steps, out_of_fold

FORMAT_VERSION = 1


def _logistic(x: Floats, y: NDArray[np.bool_], intercept: bool = True) -> Floats:
    """Weights and then a bias. There are far more columns than rows, hence the strong penalty."""
    model = LogisticRegression(C=3 / x.shape[1], fit_intercept=intercept, max_iter=1000).fit(x, y)
    return np.append(model.coef_[0], model.intercept_)


def _unscaled(weights: Floats, scaling: Any) -> Floats:
    """The same function of the states as they are."""
    slopes = weights[:-1] / scaling["scale"]
    return np.append(slopes, weights[-1] - slopes @ scaling["mean"])


def _calibrated_line(x: Floats, y: NDArray[np.bool_], problems: Any) -> Floats:
    scaling = fitting.fit_scaling(x)
    x = (x - scaling["mean"]) / scaling["scale"]

    def predict(train: Indices, test: Indices) -> Floats:
        weights = _logistic(x[train], y[train])
        return x[test] @ weights[:-1] + weights[-1]

    held_out = out_of_fold(predict, folds(y, problems, 5, 0), len(y))
    slope, intercept = fitting.fit_calibration(held_out, y)
    weights = _logistic(x, y) * slope
    weights[-1] += intercept
    return _unscaled(weights, scaling)


class _Head(WhiteBoxEstimator):
    _lines: dict[str, Floats] | None = None
    """For "steps" and "whole", the weights and then the bias of the log-odds."""

    def _features(self, steps: StepStates, whole: bool) -> NDArray[np.float32]:
        return steps.final[-1:] if whole else steps.final

    def _training_states(self, cases: list[Case]) -> list[Any]:
        states = step_states(self.model, cases)
        for case, steps in zip(cases, states, strict=True):
            if isinstance(steps, Missing):
                raise ValueError(f"cannot train on {case.context!r:.60}: {steps.reason}")
        return states

    def _fitted(self) -> dict[str, Floats]:
        if self._lines is None:
            raise ValueError(f"this {type(self).__name__} is not trained yet; call fit first")
        return self._lines

    def _values(self, steps: StepStates, whole: bool) -> NDArray[Any]:
        line = self._fitted()["whole" if whole else "steps"]
        states = self._features(steps, whole)
        if states.shape[1] != len(line) - 1:
            raise ValueError(
                f"the head was trained on states of size {len(line) - 1}, and this model's have "
                f"{states.shape[1]}"
            )
        return expit(states @ line[:-1] + line[-1])

    def _label(self) -> list[str]:
        return [type(self).__name__, fingerprint(self.model.model)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trained head, without the model under it, to a safetensors file."""
        label = np.frombuffer(json.dumps(self._label()).encode(), np.uint8)
        container.write(Path(path), "head", FORMAT_VERSION, self._fitted() | {"label": label})

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: LocalModel, *, check_settings: bool = True
    ) -> Self:
        """Read what `save` wrote. With `check_settings`, the model must be the one it was for."""
        head, arrays = cls(model), container.read(Path(path), "head", FORMAT_VERSION)
        with container.interpreting(Path(path)):
            kind, weights = json.loads(arrays.pop("label").tobytes())
        if kind != cls.__name__:
            raise ValueError(f"{path} holds a {kind}, not a {cls.__name__}")
        if check_settings and weights != head._label()[1]:
            raise ValueError(
                f"{path} was trained on another model, or in another dtype, so its values may be "
                "far off; train it on this one, or pass check_settings=False"
            )
        head._lines = arrays
        return head


class _OnLabels(_Head):
    def fit(
        self, cases: Iterable[Case | Trace], step_labels: Sequence[Any], correct: Any = None
    ) -> Self:
        """
        Args:
            cases: The responses to learn from.
            step_labels: For each, its first wrong step (−1 for none), or a bool for each step.
            correct: Whether each is right as a whole. By default, whether all its steps are.
        """
        listed = as_cases(cases)
        if len(step_labels) != len(listed):
            raise ValueError(f"there are {len(step_labels)} step_labels for {len(listed)} cases")
        known = [known_steps(step_labels[i], len(c.steps), i) for i, c in enumerate(listed)]
        sizes = [len(own) for own in known]
        steps = as_labels(np.concatenate([[], *known]), sum(sizes), "step_labels")
        right = [own.all() for own in known] if correct is None else correct
        right = as_labels(right, len(listed), "correct")
        problems = np.unique([repr(case.context) for case in listed], return_inverse=True)[1]
        states = self._training_states(listed)
        rows = [self._features(x, False)[:size] for x, size in zip(states, sizes, strict=True)]
        wholes = [self._features(x, True) for x in states]
        self._lines = {
            "steps": _calibrated_line(np.vstack(rows, dtype=float), steps, problems.repeat(sizes)),
            "whole": _calibrated_line(np.vstack(wholes, dtype=float), right, problems),
        }
        return self


class RegressionHead(_OnLabels):
    """A head in the place of the output layer, read at each step's last token."""

    name = "regression_head"


class ActivationRegressor(_OnLabels):
    """A regressor on the tokens' mean activations, a little past the middle of the model."""

    name = "activations"

    def _features(self, steps: StepStates, whole: bool) -> NDArray[np.float32]:
        if whole:
            return np.average(steps.middle, 0, steps.tokens, keepdims=True)
        return steps.middle


class RewardHead(_Head):
    """
    A reward for the response so far, learnt from preferences by Bradley and Terry's model.

    The value is the chance of being preferred to an average response: a ranking, and not the
    probability of being right.
    """

    name = "reward"
    is_probability = False

    def fit(self, chosen: Iterable[Case | Trace], rejected: Iterable[Case | Trace]) -> Self:
        """Each chosen response is preferred to the rejected one in its place."""
        better, worse = as_cases(chosen), as_cases(rejected)
        if len(better) != len(worse) or not better:
            raise ValueError(
                f"pairs are needed; got {len(better)} chosen and {len(worse)} rejected"
            )
        finals = [x.final[-1] for x in self._training_states(better + worse)]
        states = np.array(finals, float).reshape(2, len(better), -1)
        scaling = fitting.fit_scaling(np.concatenate(states))
        gaps = (states[0] - states[1]) / scaling["scale"]
        won = np.arange(2 * len(gaps)) < len(gaps)
        line = _unscaled(_logistic(np.vstack([gaps, -gaps]), won, intercept=False), scaling)
        self._lines = {"steps": line, "whole": line}
        return self
