"""Grades a run's traces, and counts how they came out."""

import functools
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from stepdiv import Trace
from stepdiv.core.answers.grading import Grade, Grader
from stepdiv.toolkit.files.credentials import Credentials


def end_and_grade(trace: Trace, reason: str | None, grader: Grader, label: bool | None) -> None:
    """`label` is one that came with the response. Where the user's grader raises, there is none."""
    try:
        trace.end(reason, grade=functools.partial(grader.given, label=label))
    except Exception as error:  # of any kind, since the code is the user's
        if grader.own is None:
            raise
        trace.end(reason, grade=lambda text, **how: Grade(grader.extract(text, **how), None))
        kind = type(error).__name__
        trace.meta["grader_error"] = Credentials().in_message(f"{kind}: {error!s:.500}")
        warnings.warn(
            f"the grader raised {kind}. Such traces are left unlabelled, with the error in "
            'meta["grader_error"].',
            stacklevel=1,
        )


def count_outcomes(traces: Iterable[Trace]) -> Counter[str]:
    counts = Counter[str]()
    for trace in traces:
        gradable = trace.meta.get("reference") is not None and trace.finish_reason != "interrupted"
        gradable |= "grader_error" in trace.meta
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
    """Those on which the grader raised, or could not tell though they have a reference."""
    cut_off: int
    no_answer: int

    @classmethod
    def of(cls, counts: Counter[str], skipped: list[str]) -> Self:
        names = ("traces", "right", "wrong", "undecided", "cut_off", "no_answer")
        return cls(skipped=skipped, **{name: counts[name] for name in names})
