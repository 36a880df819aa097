"""Whether new traces look like those that a classifier was fitted on."""

import warnings
from collections.abc import Sequence

import numpy as np

from stepdiv.core.trace import Trace, usable
from stepdiv.toolkit.classifiers.labels import problem_numbers
from stepdiv.toolkit.classifiers.trace_batch import Features, TraceBatch

Profile = dict[str, list[float]]
"""Each statistic's mean and standard deviation, and the number of problems behind them."""

SAMPLE = 500
_FEWEST_PROBLEMS = 20
_LEAST_SHIFT, _STANDARD_ERRORS = 0.5, 3


def _statistics(traces: Sequence[Trace]) -> tuple[Features, int]:
    some = [trace for trace in traces[:: max(1, len(traces) // SAMPLE)] if usable(trace)]
    if (problems := len(set(problem_numbers(some)))) < _FEWEST_PROBLEMS:
        return {}, problems
    batch = TraceBatch(some)
    return {
        "the logarithm of the length": np.log(batch.count()),
        "the mean log-probability": batch.of_tokens(True, logprob=("mean",))["logprob_mean"],
        "the share of tokens with a digit": batch.count(batch.digits) / batch.count(),
    }, problems


def profile_of(traces: Sequence[Trace]) -> Profile:
    found, problems = _statistics(traces)
    return {
        name: [float(np.nanmean(x)), float(np.nanstd(x)), problems] for name, x in found.items()
    }


def warn_of_drift(fitted: Profile, traces: Sequence[Trace]) -> None:
    """A mean has drifted if it has moved by half a standard deviation, and by more than chance."""
    found, problems = _statistics(traces) if fitted else ({}, 0)
    for name, values in found.items():
        (mean, spread, seen), now = fitted[name], np.nanmean(values)
        chance = _STANDARD_ERRORS * np.sqrt(spread**2 / seen + np.nanvar(values) / problems)
        if abs(now - mean) > _LEAST_SHIFT * spread + chance + 1e-9:
            warnings.warn(
                f"These traces have drifted from those of the fit: {name} averaged {mean:.2f} "
                f"(standard deviation {spread:.2f}) and is now {now:.2f}. Probabilities and a "
                "gate's bound may not hold; fit again on traces like these.",
                UserWarning,
                stacklevel=3,
            )
            return
