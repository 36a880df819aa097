"""Reads a review list whose verdicts a person has filled in."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from stepdiv.core.trace import Trace
from stepdiv.toolkit.files.fields import as_label
from stepdiv.toolkit.files.readers import CSV_SUFFIXES, READERS, read_rows
from stepdiv.toolkit.files.table_files import REVIEW_COLUMNS
from stepdiv.toolkit.files.table_rows import Row, column_key
from stepdiv.toolkit.files.text_files import read_csv


def version_1_id(trace: Trace) -> str:
    """As review lists and reports of the first release name a trace."""
    content = f"{trace.group}\0{trace.sample}\0{trace.prompt}\0{trace.text}"
    return "t" + hashlib.sha256(content.encode(errors="replace")).hexdigest()[:15]


def trace_id(trace: Trace) -> str:
    """
    It opens with the list's version, and no spreadsheet makes a number or a date of it.

    Two days' logs may share ids and short answers, and hold no prompts. Their log-probabilities
    still tell them apart.
    """
    question = json.dumps(trace.meta.get("question"), sort_keys=True, default=str)
    logprobs = np.nan_to_num(np.asarray(trace.tokens.get("logprob", ()), "<f4"), nan=1.0)
    content = f"{version_1_id(trace)}{question}".encode() + logprobs.tobytes()
    return "v2_" + hashlib.sha256(content).hexdigest()[:15]


def _rows(path: Path) -> Iterator[Row]:
    """Ids and verdicts are ASCII, so it is no matter how a spreadsheet saved the other columns."""
    suffix = path.suffix.lower()
    if suffix in CSV_SUFFIXES or not any(suffix in suffixes for suffixes in READERS):
        return read_csv(path, ["trace_id"], errors="replace")
    return read_rows(str(path), ["trace_id"])


def is_review_list(path: Path) -> bool:
    """Whether it has a review list's columns, in any order and in any form that is read."""
    try:
        rows = islice(_rows(path), 10)
        return any({*REVIEW_COLUMNS} <= {*map(column_key, row.values)} for row in rows)
    except ValueError:
        return False


def _verdict(cell: object) -> bool | None:
    try:
        return as_label(cell)
    except ValueError:
        raise ValueError(f"its verdict is {cell!r}, and must be right or wrong") from None


def _read(path: str, verdicts: dict[str, bool]) -> None:
    given = 0
    for row in _rows(Path(path)):
        cells = {column_key(name): value for name, value in row.values.items()}
        try:
            if row.fault or "trace_id" not in cells:
                raise ValueError(row.fault or "it has no trace_id, which `stepdiv review` writes")
            name, label = str(cells["trace_id"]).strip().lower(), _verdict(cells.get("verdict"))
            if label is not None and verdicts.setdefault(name, label) != label:
                raise ValueError("an earlier row gives this trace the other verdict")
            given += label is not None
        except ValueError as error:
            raise ValueError(f"{path}, {row.place}: {error}") from None
    if not given:
        raise ValueError(f'{path} has no verdict; fill its column "verdict" with right or wrong')


class WithVerdicts:
    """The traces, with the files' verdicts as their labels. It can be looped over again."""

    def __init__(self, traces: Iterable[Trace], *paths: str | os.PathLike[str]) -> None:
        self._traces, self._paths = traces, [os.fspath(path) for path in paths]
        self._given: dict[str, bool] = {}
        for path in self._paths:
            _read(path, self._given)
        self.verdicts = {name: x for name, x in self._given.items() if name.startswith("v2_")}
        """By `trace_id`. Those of a version 1 list join them as their traces are met."""

    def __iter__(self) -> Iterator[Trace]:
        unused = set(self._given)
        for trace in self._traces:
            names = trace_id(trace), version_1_id(trace)
            labels = {self._given[name] for name in names if name in self._given}
            if len(labels) > 1:
                raise ValueError(f"{' and '.join(names)} are one trace, and their verdicts differ")
            if labels:
                trace.label = self.verdicts[names[0]] = labels.pop()
            unused.difference_update(names)
            yield trace
        if unused:
            raise ValueError(
                f"{' with '.join(self._paths)} has {len(unused)} verdicts on traces that are not "
                f"among these, such as {min(unused)}; it may be of another run"
            )
