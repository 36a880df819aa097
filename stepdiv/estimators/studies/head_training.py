"""Trains the estimators that learn, on examples, so that none is tested on its own problems."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stepdiv.estimators.estimator import Estimator, Floats
from stepdiv.estimators.heads import RewardHead
from stepdiv.estimators.models.step_states import step_states
from stepdiv.estimators.studies.example import Example
from stepdiv.hosts.client import Missing
from stepdiv.metrics.arguments import Indices, OneClass
from stepdiv.toolkit.predict.labels import folds, out_of_fold

_PAIRS_EACH = 8


def _pairs(examples: Sequence[Example]) -> list[tuple[Example, Example]]:
    """Each wrong response against right ones: to its own problem if there are any."""
    right, random = [each for each in examples if each.correct], np.random.default_rng(0)
    own: dict[str, list[Example]] = {}
    for each in right:
        own.setdefault(each.problem, []).append(each)
    pairs = []
    for wrong in (each for each in examples if not each.correct):
        better = own.get(wrong.problem, right)
        pairs += [(better[i], wrong) for i in random.permutation(len(better))[:_PAIRS_EACH]]
    return pairs


def train(head: Any, examples: Sequence[Example]) -> None:
    """Where the steps have no labels, each takes its response's."""
    readings = step_states(head.model, [each.case for each in examples])
    usable = [
        each for each, x in zip(examples, readings, strict=True) if not isinstance(x, Missing)
    ]
    if isinstance(head, RewardHead):
        pairs = _pairs(usable)
        head.fit([better.case for better, _ in pairs], [worse.case for _, worse in pairs])
        return
    labels: list[Any] = []
    for each in usable:
        if each.step_labels is None:
            labels.append([each.correct] * len(each.case.steps))
        else:  # labels that stop short end at the first error
            whole = len(each.step_labels) == len(each.case.steps)
            labels.append(each.step_labels if whole else len(each.step_labels) - 1)
    head.fit([each.case for each in usable], labels, [each.correct for each in usable])


def confidences(estimator: Estimator, examples: Sequence[Example]) -> tuple[list[Floats], Floats]:
    """By step and of the whole. One that learns is trained on the other four fifths each time."""
    cases = [each.case for each in examples]
    if not hasattr(estimator, "fit"):
        return estimator.by_step(cases), estimator.whole(cases)

    def predict(seen: Indices, unseen: Indices) -> Iterable[Any]:
        try:
            train(estimator, [examples[i] for i in seen])
        except OneClass:
            return [np.nan] * len(unseen)
        held_out = [cases[i] for i in unseen]
        return zip(estimator.by_step(held_out), estimator.whole(held_out), strict=True)

    problems = np.unique([each.problem for each in examples], return_inverse=True)[1]
    splits = folds(np.array([each.correct for each in examples]), problems, 5, 0)
    found = out_of_fold(predict, splits, len(cases), object)
    for i, case in enumerate(cases):
        if not isinstance(found[i], tuple):
            estimator.missing["there are too few right or wrong examples to train on"] += 1
            found[i] = np.full(len(case.steps), np.nan), np.nan
    return [steps for steps, _ in found], np.array([whole for _, whole in found])
