"""Reads a review list whose verdicts a person has filled in."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepdiv.core.trace import Trace
from stepdiv.toolkit.files.fields import as_label
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.table_rows import column_key


def trace_id(trace: Trace) -> str:
    """It begins with a letter, so that no spreadsheet makes a number or a date of it."""
    content = f"{trace.group}\0{trace.sample}\0{trace.prompt}\0{trace.text}"
    return "t" + hashlib.sha256(content.encode(errors="replace")).hexdigest()[:15]


def is_review_list(path: Path) -> bool:
    """By its first two headings, as UTF-8 or UTF-16 spells them."""
    with path.open("rb") as file:
        opening = file.read(64).replace(b"\0", b"").lower()
    return b"trace_id" in opening and b"verdict" in opening


def _verdict(cell: object) -> bool | None:
    try:
        return as_label(cell)
    except ValueError:
        raise ValueError(f"its verdict is {cell!r}, and must be right or wrong") from None


def _read(path: str, verdicts: dict[str, bool]) -> None:
    os.stat(path)  # or a mistyped name would be looked for among the hub's data sets
    given = 0
    for row in read_rows(path, ["trace_id"]):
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
        self.verdicts: dict[str, bool] = {}
        for path in self._paths:
            _read(path, self.verdicts)

    def __iter__(self) -> Iterator[Trace]:
        unused = set(self.verdicts)
        for trace in self._traces:
            trace.label = self.verdicts.get(name := trace_id(trace), trace.label)
            unused.discard(name)
            yield trace
        if unused:
            raise ValueError(
                f"{' with '.join(self._paths)} has {len(unused)} verdicts on traces that are not "
                f"among these, such as {min(unused)}; it may be of another run"
            )

    def labelled(self) -> list[Trace]:
        return [trace for trace in self if trace_id(trace) in self.verdicts]


def read_labels(traces: Iterable[Trace], path: str | os.PathLike[str]) -> list[Trace]:
    """Label traces by the verdicts in a review list, and return those that it labels."""
    return WithVerdicts(traces, path).labelled()
