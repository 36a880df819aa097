"""Figures of how well a confidence tells right answers from wrong ones."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from stepdiv.core.trace import Trace
from stepdiv.core.trace.bootstrap import Interval
from stepdiv.metrics import answer_metrics as metrics
from stepdiv.report.chart import Chart, Series, Undefined
from stepdiv.report.intervals import share_interval
from stepdiv.report.step_charts import LABELS
from stepdiv.toolkit.predict.confidence import Confidence, assess
from stepdiv.toolkit.predict.grouping import problem_numbers

_UNIT = (0.0, 1.0)
_BINS = 10
RANKING_PENS = ("plain", "baseline")


class Graded:
    """The traces that have a label and a confidence, which is ranked beside their length."""

    def __init__(self, traces: Sequence[Trace], confidence: Confidence) -> None:
        self.which = [
            i
            for i, trace in enumerate(traces)
            if trace.label is not None and np.isfinite(confidence.values[i])
        ]
        some = [traces[i] for i in self.which]
        self.right = np.array([trace.label for trace in some], bool)
        self.problems = problem_numbers(some)
        self.confidence = replace(confidence, values=confidence.values[self.which])
        self.rankings = [self.confidence, assess(some, "length")]

    def require(self, both_classes: bool = False) -> None:
        if not self.which:
            raise Undefined("no trace has both a label and a confidence")
        if both_classes and self.right.all() == self.right.any():
            label = LABELS[bool(self.right[0])][0]
            raise Undefined(f"every labelled answer is {label}, of those with a confidence")

    def auroc(self, ranking: Confidence, among: NDArray[np.bool_]) -> Interval:
        return metrics.mean_auroc(self.right[among], ranking.values[among], self.problems[among])

    @functools.cached_property
    def aurocs(self) -> list[Interval]:
        return [self.auroc(ranking, np.ones_like(self.right)) for ranking in self.rankings]


def interval_text(area: Interval) -> str:
    return "too few for an interval" if np.isnan(area.low) else f"{area.low:.2f}–{area.high:.2f}"


def roc(graded: Graded) -> Chart:
    graded.require(both_classes=True)
    series = [Series("", "guide", _UNIT, _UNIT)]
    for ranking, area, pen in zip(graded.rankings, graded.aurocs, RANKING_PENS, strict=True):
        x, y, _ = roc_curve(graded.right, ranking.values)
        series.append(Series(f"{ranking.name} {area.value:.2f} ({interval_text(area)})", pen, x, y))
    caption = "AUROC, with its 95% bootstrap interval over problems. Length trusts the shorter."
    axes = "wrong answers accepted", "right answers accepted"
    return Chart("ROC", *axes, series, caption, _UNIT, _UNIT)


def reliability(graded: Graded) -> Chart:
    graded.require()
    if not graded.confidence.is_probability:
        raise Undefined(f"{graded.confidence.name} is not a probability")
    right, values = graded.right, graded.confidence.values
    name = f"{graded.confidence.name}, ECE {metrics.ece(right, values, _BINS):.2f}"
    which = metrics.bin_of(values, _BINS)
    bins = [which == i for i in np.unique(which)]
    y, low, high = np.transpose([share_interval(right[b], graded.problems[b]) for b in bins])
    x, notes = [values[b].mean() for b in bins], [f"{b.sum():,} traces" for b in bins]
    series = [
        Series("", "guide", _UNIT, _UNIT),
        Series(name, "plain", x, y, low, high, "points", notes),
    ]
    caption = "Ten equal bins, with 95% intervals. A calibrated probability lies on the diagonal."
    axes = "predicted probability", "share right"
    return Chart("Reliability", *axes, series, caption, _UNIT, _UNIT)


def risk_coverage(graded: Graded) -> Chart:
    graded.require(both_classes=True)
    series = [Series("", "guide", _UNIT, [(~graded.right).mean()] * 2)]
    for ranking, pen in zip(graded.rankings, RANKING_PENS, strict=True):
        accepted, wrong = metrics.accepted_and_wrong(graded.right, ranking.values)
        series.append(Series(ranking.name, pen, accepted / accepted[-1], wrong / accepted))
    caption = "Accepting the most confident first. This is hindsight: a gate gives a bound."
    return Chart("Risk–coverage", "share accepted", "wrong among accepted", series, caption, _UNIT)


def histogram(traces: Sequence[Trace], confidence: Confidence) -> Chart:
    known = np.isfinite(confidence.values)
    if not known.any():
        raise Undefined("no trace has a confidence")
    values, caption, span = confidence.values, "Twenty equal bins.", _UNIT
    if not confidence.is_probability:  # one wild value must not crowd the rest into one bin
        span = tuple(np.quantile(values[known], [0.01, 0.99], method="nearest"))
        values, caption = values.clip(*span), f"{caption} The outer ones take the outermost 1%."
    edges, series = np.histogram_bin_edges(values[known], 20, span), []
    for label, (name, pen) in LABELS.items():
        among = known & np.array([trace.label == label for trace in traces], bool)
        if among.any():
            y = np.histogram(values[among], edges)[0].repeat(2)
            series.append(Series(name, pen, edges.repeat(2)[1:-1], y, 0 * y, y))
    return Chart("Confidence", confidence.name, "traces", series, caption)
