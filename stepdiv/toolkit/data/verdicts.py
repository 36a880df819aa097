"""Reads a review list whose verdicts a person has filled in."""

import hashlib
import os
from collections.abc import Iterable, Iterator

from stepdiv.core.trace import Trace
from stepdiv.toolkit.data.fields import as_label
from stepdiv.toolkit.data.readers import read_rows
from stepdiv.toolkit.data.table_rows import column_key


def trace_id(trace: Trace) -> str:
    """It begins with a letter, so that no spreadsheet makes a number or a date of it."""
    content = f"{trace.group}\0{trace.sample}\0{trace.prompt}\0{trace.text}"
    return "t" + hashlib.sha256(content.encode(errors="replace")).hexdigest()[:15]


def _read(path: str) -> dict[str, bool]:
    verdicts: dict[str, bool] = {}
    for row in read_rows(path, ["trace_id"]):
        cells = {column_key(name): value for name, value in row.values.items()}
        try:
            if row.fault or "trace_id" not in cells:
                raise ValueError(row.fault or "it has no trace_id, which `stepdiv review` writes")
            name, label = str(cells["trace_id"]).strip().lower(), as_label(cells.get("verdict"))
            if label is not None and verdicts.setdefault(name, label) != label:
                raise ValueError("an earlier row gives this trace the other verdict")
        except ValueError as error:
            raise ValueError(f"{path}, {row.place}: {error}") from None
    if not verdicts:
        raise ValueError(f'{path} has no verdict; fill its column "verdict" with right or wrong')
    return verdicts


class WithVerdicts:
    """The traces, with the file's verdicts as their labels. It can be looped over again."""

    def __init__(self, traces: Iterable[Trace], path: str | os.PathLike[str]) -> None:
        self._traces, self._path = traces, path
        self.verdicts = _read(os.fspath(path))

    def __iter__(self) -> Iterator[Trace]:
        unused = set(self.verdicts)
        for trace in self._traces:
            trace.label = self.verdicts.get(name := trace_id(trace), trace.label)
            unused.discard(name)
            yield trace
        if unused:
            raise ValueError(
                f"{self._path} has {len(unused)} verdicts on traces that are not among these, such "
                f"as {min(unused)}; it may be of another run"
            )


def read_labels(traces: Iterable[Trace], path: str | os.PathLike[str]) -> list[Trace]:
    """Label traces by the verdicts in a review list, and return those that it labels."""
    labelled = WithVerdicts(traces, path)
    return [trace for trace in labelled if trace_id(trace) in labelled.verdicts]
