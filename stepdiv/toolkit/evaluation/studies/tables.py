"""A study's results: figures with bootstrap intervals, in named tables."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepdiv.toolkit.evaluation import answer_metrics

_DRAWS = 1000


class Figure(NamedTuple):
    """A value with its 95% interval. What the data do not define is NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    note: str = ""


def defined(metric: Callable[..., Any], *arguments: Any) -> float:
    """A metric, or NaN where it refuses so small a sample, such as one of a single class."""
    try:
        return float(metric(*arguments))
    except ValueError:
        return math.nan


def bootstrap(metric: Callable[[NDArray[np.intp]], Any], groups: Sequence[Any]) -> Figure:
    """Of a metric of some rows' numbers. Rows of one group are drawn together."""
    if not len(groups) or math.isnan(value := defined(metric, np.arange(len(groups)))):
        return Figure(math.nan)
    group, random = np.unique(groups, return_inverse=True)[1], np.random.default_rng(0)
    size = group.max() + 1
    copies = random.multinomial(size, np.full(size, 1 / size), _DRAWS)
    drawn = [defined(metric, np.arange(len(group)).repeat(own[group])) for own in copies]
    return Figure(value, *np.nanquantile(drawn, [0.025, 0.975]).tolist())


def mean(values: ArrayLike, groups: Sequence[Any]) -> Figure:
    numbers, own = known(np.asarray(values, float), groups)
    return bootstrap(lambda rows: numbers[rows].mean(), own.tolist())


def known(confidence: ArrayLike, *others: ArrayLike) -> list[NDArray[Any]]:
    """The confidences that are not missing, and what goes with them."""
    present = ~np.isnan(np.asarray(confidence, float))
    return [np.asarray(values)[present] for values in (confidence, *others)]


def auroc(correct: ArrayLike, confidence: ArrayLike, groups: ArrayLike) -> Figure:
    values, right, own = known(confidence, correct, groups)
    if math.isnan(value := defined(answer_metrics.auroc, right, values)):
        return Figure(value)
    return Figure(value, *answer_metrics.auroc_interval(right, values, own.tolist()))


def ece(correct: ArrayLike, confidence: ArrayLike, groups: ArrayLike) -> Figure:
    values, right, own = known(confidence, correct, groups)
    return bootstrap(lambda rows: answer_metrics.ece(right[rows], values[rows]), own.tolist())
