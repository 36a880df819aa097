"""Whether the labelled traces of a run could be a random sample of it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from stepdiv.core.trace import Floats, Trace
from stepdiv.metrics.arguments import Indices
from stepdiv.toolkit.files.verdicts import WithVerdicts, trace_id
from stepdiv.toolkit.predict.confidence import assess_batches
from stepdiv.toolkit.predict.grouping import Grouping

SELECTED = "not_a_random_sample"
"""Marks, in its meta, a trace that has its only label from a list that is no random sample."""

_LEAST_SHIFT, _STANDARD_ERRORS = 0.1, 3
_NEARLY_ALL = 0.9
"""A sample of more than this share of a run stands for it, however it was chosen."""
_MOST_SELECTED = 0.05
"""Of a fit's labels. So few, as when a reviewer settles what a grader could not, do no harm."""

_ADVICE = "label a list from `stepdiv review --random` for that"
NO_RANDOM_SAMPLE = (
    "The labelled answers are no random sample of the run: they are more, or less, doubtful than "
    f"the others. What is measured on them does not hold for the run; {_ADVICE}"
)
_REFUSAL = (
    "the labelled answers are no random sample of the run: they are more, or less, doubtful than "
    f"the others, so a probability or a bound that rests on them would be wrong; {_ADVICE}"
)


def _differ(scores: Floats, chosen: NDArray[np.bool_], problems: Indices) -> bool:
    """Mann and Whitney's test, with each problem counted once."""
    known = ~np.isnan(scores)
    sizes = [len(set(problems[known & side])) for side in (chosen, ~chosen)]
    if not all(sizes):
        return False
    shift = roc_auc_score(chosen[known], scores[known]) - 0.5
    chance = _STANDARD_ERRORS * np.sqrt(sum(1 / size for size in sizes) / 12)
    return bool(abs(shift) > max(_LEAST_SHIFT, chance))


def is_biased(traces: Iterable[Trace], chosen: Sequence[bool] | NDArray[np.bool_]) -> bool:
    """Whether the chosen traces differ from the others in the default confidence."""
    if not any(chosen) or np.mean(chosen) > _NEARLY_ALL:
        return False
    scores, grouping = [], Grouping()
    for batch, confidence in assess_batches(traces):
        scores.append(confidence.values)
        for trace in batch:
            grouping.add(trace)
    return _differ(np.concatenate(scores), np.array(chosen, bool), grouping.problems())


def is_selected(trace: Trace) -> bool:
    return SELECTED in (trace.meta or ())


def require_random_sample(selected: int, labelled: int, biased: bool = False) -> None:
    """`selected` of a fit's `labelled` traces have the mark."""
    if biased or selected > _MOST_SELECTED * labelled:
        raise ValueError(_REFUSAL)


def rest_on_selected(traces: Sequence[Trace]) -> bool:
    return sum(map(is_selected, traces)) > _MOST_SELECTED * len(traces)


def for_measuring(traces: list[Trace]) -> list[Trace]:
    """Without their marks. What is measured on them is true of them, and is said to be no more."""
    if rest_on_selected(traces):
        warnings.warn(NO_RANDOM_SAMPLE, UserWarning, stacklevel=3)
    return [
        replace(trace, meta={name: x for name, x in trace.meta.items() if name != SELECTED})
        for trace in traces
    ]


class Reviewed:
    """The traces with the verdicts of review lists, and marked where those are no random sample."""

    def __init__(self, traces: Iterable[Trace], *paths: str | os.PathLike[str]) -> None:
        self._traces = WithVerdicts(traces, *paths)
        self._was_unlabelled = [trace.label is None for trace in traces]
        self.listed = np.array([trace_id(t) in self._traces.verdicts for t in self._traces], bool)
        self._biased = is_biased(traces, self.listed)

    def __iter__(self) -> Iterator[Trace]:
        for position, trace in enumerate(self._traces):
            if self.listed[position] and not self._biased:
                trace.meta.pop(SELECTED, None)
            elif self.listed[position] and self._was_unlabelled[position]:
                trace.meta = trace.meta | {SELECTED: True}
            yield trace

    def labelled(self) -> list[Trace]:
        return [trace for trace, is_listed in zip(self, self.listed, strict=True) if is_listed]


def read_labels(traces: Iterable[Trace], path: str | os.PathLike[str]) -> list[Trace]:
    """
    Label traces by the verdicts in a review list, and return those that it labels.

    If they are no random sample of `traces`, a fit, a calibration or a gate on them is refused.
    """
    return Reviewed(list(traces), path).labelled()
