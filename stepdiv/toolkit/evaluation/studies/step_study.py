"""Step against whole: does a response's worst step tell more than one question about all of it?"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stepdiv.toolkit.confidence.estimator import Estimator, Floats
from stepdiv.toolkit.evaluation import answer_metrics
from stepdiv.toolkit.evaluation.studies import tables
from stepdiv.toolkit.evaluation.studies.example import Example
from stepdiv.toolkit.evaluation.studies.head_training import confidences
from stepdiv.toolkit.evaluation.studies.tables import Table


def labelled_steps(examples: Sequence[Example], steps: Sequence[Floats]) -> list[Any]:
    """The labels, the confidences and the problems of the steps that have a label."""
    rows = [
        (label, value, each.problem)
        for each, own in zip(examples, steps, strict=True)
        if each.step_labels is not None
        for label, value in zip(each.step_labels, own, strict=False)
    ]
    return [np.array([row[i] for row in rows]) for i in range(3)]


def _at_thresholds(right: Any, flawed: Any, confidence: Floats) -> list[float]:
    values, right, flawed = tables.known(confidence, right, flawed)
    half = np.median(values) if len(values) else np.nan
    return [
        tables.defined(answer_metrics.fpr_at_recall, right, values),
        tables.defined(answer_metrics.flawed_reasoning_recall, right, values, flawed, half),
    ]


def study(examples: Sequence[Example], estimators: Iterable[Estimator]) -> list[Table]:
    right, problems = np.array([x.correct for x in examples]), [x.problem for x in examples]
    flawed = np.array([x.step_labels is not None and not x.step_labels.all() for x in examples])
    ranking = Table(
        f"AUROC: {len(right)} responses to {len(set(problems))} problems, {right.sum()} right",
        note="whole and worst step rank the responses; single steps ranks the labelled steps.",
    )
    flags = Table(
        f"At a threshold ({(right & flawed).sum()} right answers have a wrong step)",
        note="FPR is the share of right answers flagged when 90% of wrong ones are. flawed is the "
        "share of right answers with a wrong step that score under the median.",
    )

    def add(name: str, steps: list[Floats], whole: Floats, probability: bool) -> None:
        worst = np.array([own.min() for own in steps])
        # The step that is missing may be the worst, and both ways must judge the same responses.
        lacking = np.isnan(whole + worst)
        whole, worst = np.where(lacking, np.nan, [whole, worst])
        ranking.rows.append(
            {
                "estimator": name,
                "n": int((~lacking).sum()),
                "whole": tables.auroc(right, whole, problems),
                "worst step": tables.auroc(right, worst, problems),
                "single steps": tables.auroc(*labelled_steps(examples, steps)),
            }
        )
        row: dict[str, Any] = {"estimator": name}
        for how, values in (("whole", whole), ("worst", worst)):
            row[f"FPR {how}"], row[f"flawed {how}"] = _at_thresholds(right, flawed, values)
        known = tables.known(whole, right)[::-1]
        row["ECE whole"] = tables.defined(answer_metrics.ece, *known) if probability else np.nan
        flags.rows.append(row)

    lengths = [-np.array([*map(len, each.case.steps)], float) for each in examples]
    add("length", lengths, np.array([own.sum() for own in lengths]), False)
    for estimator in estimators:
        add(estimator.name, *confidences(estimator, examples), estimator.is_probability)
    return [ranking, flags]
