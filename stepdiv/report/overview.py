"""The top of the page: headline numbers, and every figure that the traces define."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from stepdiv.core.trace import Trace
from stepdiv.report import confidence_charts, split_charts, step_charts
from stepdiv.report.chart import Chart, Undefined
from stepdiv.report.confidence_text import threshold_text
from stepdiv.report.listing import shown_steps
from stepdiv.toolkit.predict.confidence import Confidence, can_be_judged
from stepdiv.toolkit.predict.grouping import problem_numbers


def _headlines(
    traces: Sequence[Trace], graded: confidence_charts.Graded, confidence: Confidence
) -> list[list[str]]:
    """Each a name, a number and a remark."""
    problems = len(set(problem_numbers(traces)))
    found = [
        ["traces", f"{len(traces):,}", f"answering {problems:,} problem{'s' * (problems != 1)}"]
    ]
    if labels := [trace.label for trace in traces if trace.label is not None]:
        remark = f"{sum(labels):,} of {len(labels):,} labelled"
        if cut_off := sum(trace.cut_off and trace.label is not None for trace in traces):
            remark += f", with {cut_off:,} cut off"
        found.append(["right", f"{sum(labels) / len(labels):.0%}", remark])
    if len(set(graded.right)) == 2:
        for ranking, area in zip(graded.rankings, graded.aurocs, strict=True):
            remark = confidence_charts.interval_text(area)
            found.append([f"AUROC, {ranking.name}", f"{area.value:.2f}", remark])
    if confidence.gate is not None and confidence.accepted is not None:
        gate, accepted = confidence.gate, int(confidence.accepted.sum())
        for name, count in (("accepted", accepted), ("rejected", len(traces) - accepted)):
            found.append([name, f"{count:,}", f"{count / max(len(traces), 1):.0%} of the traces"])
        remark = "it accepts nothing" if gate.threshold_ == math.inf else ""
        found.append(["threshold", threshold_text(confidence), remark])
        found.append(
            [
                "risk",
                f"{gate.risk * 100:g}%",
                f"at most, with {gate.confidence * 100:g}% confidence",
            ]
        )
    return found


def _trajectories(traces: Sequence[Trace]) -> dict[str, Chart]:
    found = {}
    for column in dict.fromkeys(name for trace in traces for name in shown_steps(trace)):
        with contextlib.suppress(Undefined):
            found[column] = step_charts.trajectories(traces, column)
    return found


def overview(
    traces: Sequence[Trace], confidence: Confidence, by: Sequence[split_charts.Split]
) -> dict[str, Any]:
    graded, missing = confidence_charts.Graded(traces, confidence), {}

    def chart(name: str, make: Callable[..., Chart], *arguments: Any) -> list[Chart]:
        try:
            return [make(*arguments)]
        except Undefined as reason:
            missing[name] = str(reason)
            return []

    def of_split(split: split_charts.Split) -> list[Chart]:
        if not graded.which:
            return chart("split", split_charts.mean_confidence, traces, confidence, split)
        accuracy = chart("split", split_charts.accuracy, graded, split)
        return accuracy + chart("AUROC", split_charts.auroc, graded, split)

    curves = chart("ROC", confidence_charts.roc, graded)
    curves += chart("reliability", confidence_charts.reliability, graded)
    curves += chart("risk–coverage", confidence_charts.risk_coverage, graded)
    if len(curves) < 3:
        curves += chart("histogram", confidence_charts.histogram, traces, confidence)
    parts = [{"column": split.column, "charts": of_split(split)} for split in by]
    notes = [
        f"No {' or '.join(name for name in missing if missing[name] == reason)} figure: {reason}."
        for reason in dict.fromkeys(missing.values())
    ]
    if left_out := sum(not can_be_judged(trace) for trace in traces):
        notes.append(
            f"Cut off, empty, broken or unscored, and so with no confidence: {left_out:,} of the "
            "traces. The figures of confidence and the split leave them out."
        )
    if unranked := sum(t.label is not None and can_be_judged(t) for t in traces) - len(
        graded.which
    ):
        notes.append(f"Labelled, but with no confidence to be ranked by: {unranked:,} traces.")
    return {
        "headlines": _headlines(traces, graded, confidence),
        "trajectories": _trajectories(traces),
        "curves": curves,
        "splits": parts,
        "notes": notes,
    }
