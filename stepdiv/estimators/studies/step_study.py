"""Step against whole: does a response's worst step tell more than one question about all of it?"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace.bootstrap import known, or_nan
from stepdiv.estimators.estimator import Estimator, Floats
from stepdiv.estimators.studies.example import Example, labelled_steps, length_baseline
from stepdiv.estimators.studies.head_training import confidences
from stepdiv.metrics.answer_metrics import (
    auroc_with_interval,
    ece,
    flawed_reasoning_recall,
    fpr_at_recall,
)
from stepdiv.toolkit.predict.evaluation.result_tables import Table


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
        "share of right answers with a wrong step that are under the median.",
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
                "whole": auroc_with_interval(right, whole, problems),
                "worst step": auroc_with_interval(right, worst, problems),
                "single steps": auroc_with_interval(*labelled_steps(examples, steps)),
            }
        )
        row: dict[str, Any] = {"estimator": name}
        for how, own in (("whole", whole), ("worst", worst)):
            values, labels, lucky = known(own, right, flawed)
            median = np.median(values) if len(values) else np.nan
            row[f"FPR {how}"] = or_nan(fpr_at_recall, labels, values)
            row[f"flawed {how}"] = or_nan(flawed_reasoning_recall, labels, values, lucky, median)
        row["ECE whole"] = or_nan(ece, *known(whole, right)[::-1]) if probability else np.nan
        flags.rows.append(row)

    found = [(each, *confidences(each, examples)) for each in estimators]
    name, steps = length_baseline(examples, [getattr(each, "model", None) for each, *_ in found])
    add(name, steps, np.array([own.sum() for own in steps]), False)
    for estimator, steps, whole in found:
        add(estimator.name, steps, whole, estimator.is_probability)
    return [ranking, flags]
