"""Whether the labelled traces of a run could be a random sample of it."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from stepdiv.core.trace import Trace, in_batches, usable
from stepdiv.toolkit.predict.labels import problem_key
from stepdiv.toolkit.predict.rankings import default_ranking

_LEAST_SHIFT, _STANDARD_ERRORS = 0.1, 3


def warn_of_selection_bias(traces: Iterable[Trace]) -> None:
    """It is Mann and Whitney's test on the default ranking, with each problem counted once."""
    scores, labelled = list[float](), list[bool]()
    problems: dict[bool, set[Any]] = {True: set(), False: set()}
    for batch in in_batches(filter(usable, traces)):
        scores += default_ranking(batch).tolist()
        for trace in batch:
            labelled.append(trace.label is not None)
            problems[labelled[-1]].add(hash(problem_key(trace, len(labelled))))
    if not all(problems.values()):
        return
    shift = roc_auc_score(labelled, np.nan_to_num(scores)) - 0.5
    chance = _STANDARD_ERRORS * np.sqrt(sum(1 / len(each) for each in problems.values()) / 12)
    if abs(shift) > max(_LEAST_SHIFT, chance):
        warnings.warn(
            f"The {sum(labelled)} labelled answers are no random sample of the run: they are "
            f"{'more' if shift < 0 else 'less'} doubtful than the others. What is fitted, bounded "
            "or measured on them does not hold for the run; label a list from `stepdiv review "
            "--random` for that",
            UserWarning,
            stacklevel=2,
        )
