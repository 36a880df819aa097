"""Grades a run's traces, and counts how they came out."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from stepdiv import Trace
from stepdiv.core.answers.grading import Grader


def end_and_grade(trace: Trace, reason: str | None, grader: Grader, label: bool | None) -> None:
    """`label` is one that came with the response."""
    trace.end(reason, grade=functools.partial(grader.given, label=label))


def count_outcomes(traces: Iterable[Trace]) -> Counter[str]:
    counts = Counter[str]()
    for trace in traces:
        gradable = trace.meta.get("reference") is not None and trace.finish_reason != "interrupted"
        counts.update(
            traces=1,
            right=int(trace.label is True),
            wrong=int(trace.label is False),
            undecided=int(trace.label is None and gradable),
            cut_off=int(trace.cut_off),
            no_answer=int(trace.answer is None),
        )
    return counts


@dataclass
class Summary:
    """Of the whole run, with what earlier commands and other ranks made."""

    traces: int
    right: int
    wrong: int
    skipped: list[str]
    undecided: int
    """Those that have a reference, and of which the grader could not tell."""
    cut_off: int
    no_answer: int

    @classmethod
    def of(cls, counts: Counter[str], skipped: list[str]) -> Self:
        names = ("traces", "right", "wrong", "undecided", "cut_off", "no_answer")
        return cls(skipped=skipped, **{name: counts[name] for name in names})
