"""Whether new traces look like those that a classifier was fitted on."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace import Trace
from stepdiv.core.trace.trace_batch import Features, TraceBatch
from stepdiv.toolkit.predict.grouping import question_key

Profile = dict[str, list[float]]
"""Each statistic's mean and standard deviation, and the number of problems behind them."""

_SAMPLE = 500
_FEWEST_PROBLEMS = 20
_LEAST_SHIFT, _STANDARD_ERRORS = 0.5, 3
_STATISTICS = (
    "the logarithm of the length",
    "the mean log-probability",
    "the share of tokens with a digit",
)


class Reservoir:
    """The statistics of an even sample of the traces that go by, which can all be judged."""

    def __init__(self, traces: Sequence[Trace] = ()) -> None:
        self._rows: dict[int, tuple[Any, ...]] = {}
        self._seen, self._chance = 0, random.Random(0)
        self.add(traces)

    def add(self, traces: Sequence[Trace]) -> None:
        drawn, problems = dict[int, Trace](), dict[int, Any]()
        for i, trace in enumerate(traces, self._seen):
            slot = i if i < _SAMPLE else self._chance.randrange(i + 1)
            if slot < _SAMPLE:
                unprompted = i if trace.group is None else str(trace.group)
                drawn[slot], problems[slot] = trace, question_key(trace) or unprompted
        self._seen += len(traces)
        if drawn:
            batch = TraceBatch(list(drawn.values()))
            logprob = batch.of_tokens(True, logprob=("mean",))["logprob_mean"]
            columns = np.log(batch.count()), logprob, batch.count(batch.digits) / batch.count()
            self._rows |= zip(drawn, zip(problems.values(), *columns, strict=True), strict=True)

    def statistics(self) -> tuple[Features, int]:
        """With the number of problems. Too few of those give none."""
        if (problems := len({row[0] for row in self._rows.values()})) < _FEWEST_PROBLEMS:
            return {}, problems
        columns = np.array([row[1:] for row in self._rows.values()]).T
        return dict(zip(_STATISTICS, columns, strict=True)), problems

    def profile(self) -> Profile:
        found, problems = self.statistics()
        return {
            name: [float(np.nanmean(x)), float(np.nanstd(x)), problems] for name, x in found.items()
        }


def drift_of(fitted: Profile, sample: Reservoir) -> str | None:
    """A mean has drifted if it has moved by half a standard deviation more than chance allows."""
    statistics, problems = sample.statistics() if fitted else ({}, 0)
    for name, values in statistics.items():
        (mean, spread, seen), now = fitted[name], np.nanmean(values)
        chance = _STANDARD_ERRORS * np.sqrt(spread**2 / seen + np.nanvar(values) / problems)
        if abs(now - mean) > _LEAST_SHIFT * spread + chance + 1e-9:
            return (
                f"{name} averaged {mean:.2f} (standard deviation {spread:.2f}) and is now {now:.2f}"
            )
    return None
