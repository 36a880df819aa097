"""The top of the page: headline numbers, and every figure that the traces define."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from stepdiv.core.trace.display import step_confidences
from stepdiv.core.trace.trace import Trace, usable
from stepdiv.toolkit.classifiers.labels import problem_numbers
from stepdiv.toolkit.report import splits, steps, verdicts
from stepdiv.toolkit.report.chart import Chart, Undefined
from stepdiv.toolkit.report.confidence import Confidence

SCALARS = ("entropy", "self_certainty", "logprob")
DIVERGENCES = tuple(f"{t}/{name}" for t in steps.TABLE_NAMES for name in steps.MEASURE_NAMES)


def _headlines(traces: Sequence[Trace], graded: verdicts.Graded) -> list[list[str]]:
    """Each a name, a number and a remark."""
    problems = len(set(problem_numbers(traces)))
    found = [["traces", f"{len(traces):,}", f"of {problems:,} problem{'s' * (problems != 1)}"]]
    if labels := [trace.label for trace in traces if trace.label is not None]:
        remark = f"{sum(labels):,} of {len(labels):,} labelled"
        found.append(["right", f"{sum(labels) / len(labels):.0%}", remark])
    if len(set(graded.right)) == 2:
        for ranking, (area, *interval) in zip(graded.rankings, graded.aurocs, strict=True):
            remark = verdicts.interval_text(*interval)
            found.append([f"AUROC, {ranking.name}", f"{area:.2f}", remark])
    return found


def _trajectories(traces: Sequence[Trace]) -> dict[str, Chart]:
    own = dict.fromkeys(name for trace in traces for name in step_confidences(trace))
    found = {}
    for column in (*SCALARS, *own, *DIVERGENCES):
        with contextlib.suppress(Undefined):
            found[column] = steps.trajectories(traces, column)
    return found


def overview(
    traces: Sequence[Trace], confidence: Confidence, by: Sequence[splits.Split]
) -> dict[str, Any]:
    graded, missing = verdicts.Graded(traces, confidence), {}

    def chart(name: str, make: Callable[..., Chart], *arguments: Any) -> list[Chart]:
        try:
            return [make(*arguments)]
        except Undefined as reason:
            missing[name] = str(reason)
            return []

    def of_split(split: splits.Split) -> list[Chart]:
        if not graded.which:
            return chart("split", splits.mean_confidence, traces, confidence, split)
        accuracy = chart("split", splits.accuracy, graded, split)
        return accuracy + chart("AUROC", splits.auroc, graded, split)

    curves = chart("ROC", verdicts.roc, graded) + chart("reliability", verdicts.reliability, graded)
    curves += chart("risk–coverage", verdicts.risk_coverage, graded)
    if len(curves) < 3:
        curves += chart("histogram", verdicts.histogram, traces, confidence)
    parts = [{"column": split.column, "charts": of_split(split)} for split in by]
    notes = [
        f"No {' or '.join(name for name in missing if missing[name] == reason)} figure: {reason}."
        for reason in dict.fromkeys(missing.values())
    ]
    if left_out := sum(not usable(trace) for trace in traces):
        notes.append(f"Empty or broken, and left out of the figures: {left_out:,} of the traces.")
    if unranked := sum(t.label is not None and usable(t) for t in traces) - len(graded.which):
        notes.append(f"Labelled, but with no confidence to be ranked by: {unranked:,} traces.")
    return {
        "headlines": _headlines(traces, graded),
        "trajectories": _trajectories(traces),
        "curves": curves,
        "splits": parts,
        "notes": notes,
    }
