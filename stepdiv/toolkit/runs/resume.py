"""Finds which rows of a file the traces of a run were made from, also after rows have moved."""

import json
import warnings
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from stepdiv import Trace
from stepdiv.toolkit.files.problems import Problem, spelling

CHECKSUM = "row_checksum"

Key = tuple[Any, int]
"""A `group` and a `sample`."""


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def add_checksums(problems: Sequence[Problem]) -> int:
    """Put each row's checksum in its meta, which its trace keeps. Gives one of them all."""
    whole = 0
    for problem in problems:
        problem.meta.pop(CHECKSUM, None)
        own = zlib.crc32(_as_text([problem.meta, problem.response, problem.correct]).encode())
        problem.meta[CHECKSUM] = own
        whole = zlib.crc32(f"{problem.group} {problem.sample} {own}".encode(), whole)
    return whole


def _checksums(row: Problem) -> set[int]:
    """Today's, and that of the first runs, which left out the row's other columns."""
    inputs = [row.question, row.response, row.grader.reference, row.correct]
    return {row.meta[CHECKSUM], zlib.crc32(json.dumps(inputs, default=str).encode())}


def _key(each: Problem | Trace) -> Key:
    return each.group, each.sample


def _follow_moved_rows(path: Path, traces: list[tuple[Key, Any]], rows: dict[Key, Problem]) -> None:
    """Each trace, given as its key and meta, takes its row out of `rows` and gives it that key."""
    places: defaultdict[int, deque[Key]] = defaultdict(deque)
    for key, row in rows.items():
        for checksum in _checksums(row):
            places[checksum].append(key)
    orphans = []
    for key, meta in traces:
        own = places[meta.get(CHECKSUM)]
        if own and (found := rows.pop(own.popleft(), None)):
            found.group, found.sample = key
        else:
            orphans.append((key, meta))
    for key, before in orphans:
        if key in rows:
            now = rows[key].meta
            names = [n for n in now | before if _as_text(before.get(n)) != _as_text(now.get(n))]
            what = ", ".join(n for n in names if n != CHECKSUM) or "response or label"
            raise ValueError(
                f"{rows[key].place} has changed since {path} was made (its {what}); "
                "choose another folder"
            )
    if orphans:
        group, sample = orphans[0][0]
        warnings.warn(
            f"{path} holds {len(orphans)} traces that this command would not make, such as "
            f"sample {sample} of problem {group!r}: its row is gone or unusable, or --samples "
            "is lower. They are kept.",
            stacklevel=1,
        )


def _give_free_keys(rows: Iterable[Problem], taken: set[Key], groups: dict[str, Any]) -> None:
    """`groups` has the group of each question that the run holds."""
    used = set(groups.values())
    for row in rows:
        if (question := spelling(row.question)) not in groups:
            while row.group in used:
                row.group = f"{row.group}+"
            used.add(groups.setdefault(question, row.group))
        row.group = groups[question]
        while _key(row) in taken:
            row.sample += 1
        taken.add(_key(row))


def find_done(
    path: Path,
    traces: Iterable[Trace],
    problems: Sequence[Problem],
    past_limit: Callable[[], Sequence[Problem]],
) -> list[bool]:
    """
    Whether each problem, which has its checksum, has a trace among those of the run at `path`.

    A file's keys depend on which of its rows can be used, and on their order. So a row that has a
    trace takes that trace's key, and any other a key that is free. `past_limit` gives the file's
    further rows, in case the run has gone beyond --limit.
    """
    new = {_key(row): row for row in problems}
    taken, groups, unmatched = set[Key](), dict[str, Any](), []
    for trace in traces:
        taken.add(key := _key(trace))
        groups.setdefault(spelling(trace.meta.get("question")), trace.group)
        if key in new and trace.meta.get(CHECKSUM) in _checksums(new[key]):
            del new[key]
        else:
            unmatched.append((key, trace.meta))
    if unmatched:
        add_checksums(further := past_limit())
        new |= {_key(row): row for row in further}
        _follow_moved_rows(path, unmatched, new)
    left = set(map(id, new.values()))
    if taken:
        _give_free_keys((row for row in problems if id(row) in left), taken, groups)
    return [id(row) not in left for row in problems]
