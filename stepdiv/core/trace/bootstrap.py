"""95% intervals from a cluster bootstrap, which draws all the rows of a problem together."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepdiv.core.trace.trace import Floats

DRAWS = 2000
FEWEST_TO_RESAMPLE = 5
"""Problems, of each class if there are two. With fewer, an interval would be far too narrow."""
Metric = Callable[[NDArray[np.intp]], Any]
"""Takes the numbers of some rows, which may repeat."""


class Interval(NamedTuple):
    """A value with its 95% interval. What the data do not define is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def or_nan(metric: Callable[..., Any], *arguments: Any) -> float:
    """A metric, or NaN where it refuses so small a sample, such as one of a single class."""
    try:
        return float(metric(*arguments))
    except ValueError:
        return math.nan


def known(confidence: ArrayLike, *others: ArrayLike) -> list[NDArray[Any]]:
    """The confidences that are not missing, and what goes with them."""
    present = ~np.isnan(np.asarray(confidence, float))
    return [np.asarray(values)[present] for values in (confidence, *others)]


def resample(metric: Metric, groups: ArrayLike, seed: int = 0, draws: int | None = None) -> Floats:
    """The metric on each bootstrap sample. The same groups and seed give the same samples."""
    group, random = np.unique(groups, return_inverse=True)[1], np.random.default_rng(seed)
    size, rows = group.max() + 1, np.arange(len(group))
    drawn = (random.integers(size, size=size) for _ in range(draws or DRAWS))
    samples = (rows.repeat(np.bincount(each, minlength=size)[group]) for each in drawn)
    return np.array([or_nan(metric, sample) for sample in samples])


def fewest_problems(labels: NDArray[np.bool_], problems: NDArray[Any]) -> int:
    """How many problems the rarer class occurs in."""
    return min(len(set(problems[labels])), len(set(problems[~labels])))


def bootstrap(
    metric: Metric,
    groups: Any,
    seed: int = 0,
    draws: int | None = None,
    classes: NDArray[np.bool_] | None = None,
) -> Interval:
    """`classes` are the rows' labels, for a metric that sets one class against the other."""
    if not len(groups) or math.isnan(value := or_nan(metric, np.arange(len(groups)))):
        return Interval()
    size = len(set(groups)) if classes is None else fewest_problems(classes, np.asarray(groups))
    if size < FEWEST_TO_RESAMPLE:
        return Interval(value)
    drawn = resample(metric, groups, seed, draws)
    return Interval(value, *np.nanquantile(drawn, [0.025, 0.975]).tolist())


def mean_of(values: ArrayLike, groups: ArrayLike) -> Interval:
    numbers, groups = known(np.asarray(values, float), groups)
    return bootstrap(lambda rows: numbers[rows].mean(), groups)
