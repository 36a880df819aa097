"""Which rows of a file the traces of a run were made from, also after rows have moved."""

import json
import warnings
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stepdiv.core.trace.trace import Trace
from stepdiv.toolkit.data.problems import Problem, spelling

_CHECKSUM = "row_checksum"

Key = tuple[Any, int]


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def stamp(problems: Sequence[Problem]) -> int:
    """Put each row's checksum in its meta, which its trace keeps. Gives one of them all."""
    whole = 0
    for problem in problems:
        problem.meta.pop(_CHECKSUM, None)
        own = zlib.crc32(_as_text([problem.meta, problem.response, problem.correct]).encode())
        problem.meta[_CHECKSUM] = own
        whole = zlib.crc32(f"{problem.group} {problem.sample} {own}".encode(), whole)
    return whole


def _earliest_checksum(problem: Problem) -> int:
    """That of the first runs, which left out the row's other columns."""
    inputs = [problem.question, problem.response, problem.grader.reference, problem.correct]
    return zlib.crc32(json.dumps(inputs, default=str).encode())


def _key(each: Problem | Trace) -> Key:
    return each.group, each.sample


class Matching:
    """
    A file's keys depend on which of its rows can be used, and on their order. So a row that has a
    trace takes that trace's key, and any other a key that is free.
    """

    def __init__(self, path: Path, problems: Sequence[Problem]) -> None:
        self._path, self._problems = path, problems
        self._free = {_key(problem): problem for problem in problems}
        self._taken: set[Key] = set()
        self._groups: dict[str, Any] = {}
        self._loose: list[tuple[Key, dict[str, Any]]] = []

    def note(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            self._taken.add(key := _key(trace))
            self._groups.setdefault(spelling(trace.meta.get("question")), trace.group)
            row, stored = self._free.get(key), trace.meta.get(_CHECKSUM)
            if row and (stored == row.meta[_CHECKSUM] or stored == _earliest_checksum(row)):
                del self._free[key]
            else:
                self._loose.append((key, trace.meta))

    def settle(self, unlimited: Callable[[], Sequence[Problem]]) -> list[bool]:
        """Whether each problem has a trace."""
        if self._loose:
            self._free |= {_key(row): row for row in unlimited()[len(self._problems) :]}
            self._account_for(self._follow_moved_rows())
        new = {id(row) for row in self._free.values()}
        used = set(self._groups.values())
        for row in self._problems if self._taken else ():
            if id(row) in new:
                if (question := spelling(row.question)) not in self._groups:
                    while row.group in used:
                        row.group = f"{row.group}+"
                    used.add(self._groups.setdefault(question, row.group))
                row.group = self._groups[question]
                while _key(row) in self._taken:
                    row.sample += 1
                self._taken.add(_key(row))
        return [id(row) not in new for row in self._problems]

    def _follow_moved_rows(self) -> list[tuple[Key, dict[str, Any]]]:
        """Gives the traces that are left without a row."""
        places: defaultdict[int, deque[Key]] = defaultdict(deque)
        for key, row in self._free.items():
            for checksum in {row.meta[_CHECKSUM], _earliest_checksum(row)}:
                places[checksum].append(key)
        left = []
        for key, meta in self._loose:
            own = places[meta.get(_CHECKSUM, -1)]
            if own and (found := self._free.pop(own.popleft(), None)):
                found.group, found.sample = key
            else:
                left.append((key, meta))
        return left

    def _account_for(self, left: list[tuple[Key, dict[str, Any]]]) -> None:
        for key, before in left:
            if row := self._free.get(key):
                now = row.meta
                names = [n for n in now | before if _as_text(before.get(n)) != _as_text(now.get(n))]
                what = ", ".join(n for n in names if n != _CHECKSUM) or "response or label"
                raise ValueError(
                    f"{row.place} has changed since {self._path} was made (its {what}); "
                    "choose another folder"
                )
        if left:
            group, sample = left[0][0]
            warnings.warn(
                f"{self._path} holds {len(left)} traces that this command would not make, such as "
                f"sample {sample} of problem {group!r}: its row is gone or unusable, or --samples "
                "is lower. They are kept.",
                stacklevel=1,
            )
