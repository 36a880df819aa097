"""Draws a problem's samples one after another, until its answer is settled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from stepdiv import Trace
from stepdiv.toolkit.files.problems import Problem
from stepdiv.toolkit.predict.voting import Ballot, ballots, is_settled


class Settling:
    def __init__(self, confidence: float, estimator: Any) -> None:
        is_settled([], False, confidence)
        self._confidence, self._estimator = confidence, estimator
        self._cast: dict[Any, list[Ballot]] = defaultdict(list)

    def count(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            try:
                self._cast[trace.group] += ballots([trace], self._estimator)
            except ValueError as error:  # which would otherwise be taken for a fault of the row
                raise OSError(f"the classifier cannot judge these traces: {error}") from None

    def needs(self, problem: Problem) -> bool:
        return not is_settled(self._cast[problem.group], bool(self._estimator), self._confidence)

    def rounds(self, problems: Sequence[Problem], places: list[int]) -> Iterable[list[int]]:
        """Of these places, each unsettled problem's next sample, for as long as there are any."""
        while waiting := [place for place in places if self.needs(problems[place])]:
            firsts = {problems[place].group: place for place in reversed(waiting)}
            yield sorted(firsts.values())
            places = sorted({*waiting} - {*firsts.values()})
