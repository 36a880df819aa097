"""Figures of a run's parts, such as its levels of difficulty."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace import Floats, Trace
from stepdiv.report.chart import Chart, Series, Undefined
from stepdiv.report.confidence_charts import RANKING_PENS, Graded
from stepdiv.report.intervals import UNIT, UNLIMITED, mean_interval, share_interval
from stepdiv.toolkit.predict.confidence import Confidence
from stepdiv.toolkit.predict.evaluation.evaluate import meta_column
from stepdiv.toolkit.predict.grouping import problem_numbers
from stepdiv.toolkit.predict.rankings import as_number

MOST_PARTS = 8
_DIFFICULTY = ("difficulty", "level")
_IN_ORDER = ("very easy", "easy", "medium", "moderate", "hard", "very hard")

Parts = dict[str, NDArray[np.bool_]]


@dataclass
class Split:
    column: str
    parts: Parts
    """Which traces each part holds. Each trace is in one."""


def _quarters(values: Floats) -> Parts:
    known = np.isfinite(values)
    if not known.any():
        return {}
    which = np.searchsorted(np.quantile(values[known], [0.25, 0.5, 0.75]), values)
    parts: Parts = {}
    for i in np.unique(which[known]):
        among = known & (which == i)
        ends = dict.fromkeys(f"{x:.8g}" for x in (values[among].min(), values[among].max()))
        name = "–".join(ends)
        parts[name] = parts.get(name, False) | among
    return parts


def _order(name: str) -> tuple[float, str]:
    rank = _IN_ORDER.index(name.lower()) if name.lower() in _IN_ORDER else as_number(name)
    return np.inf if np.isnan(rank) else rank, name


def _parts(values: Sequence[Any]) -> Parts:
    names = [x if isinstance(x, str) else json.dumps(x, default=str) for x in values]
    given = np.array([x is not None and x != "" and x == x for x in values], bool)
    counts = Counter(name for name, keep in zip(names, given, strict=True) if keep)
    numbers = np.array([as_number(x) for x in values])
    if len(counts) > MOST_PARTS and np.isfinite(numbers[given]).all():
        parts = _quarters(numbers)
    else:
        commonest = counts.most_common(MOST_PARTS - (len(counts) > MOST_PARTS))
        kept = sorted(dict(commonest), key=_order)
        parts = {name: given & np.array([x == name for x in names]) for name in kept}
        parts["(other)"] = given & ~np.any([*parts.values()], 0) | parts.get("(other)", False)
    parts["(none)"] = ~given | parts.get("(none)", False)
    return {name: among for name, among in parts.items() if among.any()}


def difficulty_column(traces: Sequence[Trace]) -> str | None:
    known = {key.lower() for trace in traces for key in trace.meta}
    return next((name for name in _DIFFICULTY if name in known), None)


def split_by(traces: Sequence[Trace], column: str | None = None) -> Split:
    """By default by the column "difficulty" or "level", or for want of one by length."""
    if column is None and (column := difficulty_column(traces)) is None:
        lengths = np.array([trace.n_tokens for trace in traces], float)
        return Split("length in tokens", _quarters(lengths))
    column = meta_column(traces, column)
    return Split(column, _parts([trace.meta.get(column) for trace in traces]))


def _points(name: str, pen: str, rows: Any, parts: Sequence[Any], shift: float = 0) -> Series:
    """`rows` hold each part's value and interval."""
    y, low, high = np.transpose(rows)
    notes = [f"{among.sum():,} traces" for among in parts]
    return Series(name, pen, np.arange(len(parts)) + shift, y, low, high, "points", notes)


def _chart(split: Split, what: str, series: list[Series], caption: str) -> Chart:
    x_range = (-0.5, len(split.parts) - 0.5)
    title = f"{what[0].upper()}{what[1:]} by {split.column}"
    return Chart(title, split.column, what, series, caption, x_range, (0, 1), list(split.parts))


def accuracy(graded: Graded, split: Split) -> Chart:
    graded.require()
    parts = [among[graded.which] for among in split.parts.values()]
    rows = [share_interval(graded.right[among], graded.problems[among]) for among in parts]
    series = [_points("share right", "right", rows, parts)]
    return _chart(split, "share right", series, "Of those with a confidence, with 95% intervals.")


def auroc(graded: Graded, split: Split) -> Chart:
    graded.require(both_classes=True)
    parts = [among[graded.which] for among in split.parts.values()]
    series = [Series("", "guide", (-0.5, len(parts) - 0.5), (0.5, 0.5))]
    for ranking, pen, shift in zip(graded.rankings, RANKING_PENS, (-0.1, 0.1), strict=True):
        rows = [graded.auroc(ranking, among) for among in parts]
        series.append(_points(ranking.name, pen, rows, parts, shift))
    caption = "Within each part that has both classes, with a 95% interval if there are enough."
    return _chart(split, "AUROC", series, caption)


def mean_confidence(traces: Sequence[Trace], confidence: Confidence, split: Split) -> Chart:
    known, problems = np.isfinite(confidence.values), problem_numbers(traces)
    if not known.any():
        raise Undefined("no trace has a confidence")
    parts = [among & known for among in split.parts.values()]
    values, limits = confidence.values[:, None], UNIT if confidence.is_probability else UNLIMITED
    rows = [np.ravel(mean_interval(values[x], problems[x], limits)) for x in parts]
    series = [_points(confidence.name, "plain", rows, parts)]
    chart = _chart(split, "confidence", series, "The mean, with its 95% interval.")
    chart.y_range = (0, 1) if confidence.is_probability else None
    return chart
