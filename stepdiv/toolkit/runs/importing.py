"""Makes a run from a log of replies, a shard at a time."""

import secrets
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepdiv import Trace, save
from stepdiv.core.answers import KNOWN
from stepdiv.core.answers.grading import Grader
from stepdiv.core.trace import folder
from stepdiv.core.tracking import class_patterns, given_markers, parse_rule
from stepdiv.hosts import read_choices, trace_of
from stepdiv.toolkit.files.logs import LogReader
from stepdiv.toolkit.files.table_rows import Row
from stepdiv.toolkit.predict.grouping import question_key
from stepdiv.toolkit.runs.outcomes import Summary, count_outcomes, end_and_grade

_SHARD = 100_000  # tokens
_FAULTS_KEPT = 1000


class _TwoQuestions(ValueError):
    """A fault of the whole log, and not of one line."""


class _Samples:
    """Numbers each problem's samples. A log has too many problems to count them in memory."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute(
            "CREATE TABLE seen (name, sample, PRIMARY KEY (name, sample)) WITHOUT ROWID"
        )
        self._table.execute("CREATE TABLE asked (name PRIMARY KEY, question) WITHOUT ROWID")
        self._table.execute("CREATE TABLE named (question PRIMARY KEY, name) WITHOUT ROWID")

    def _first(self, table: str, key: str, value: str, pair: tuple[Any, Any]) -> Any:
        self._table.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", pair)
        query = f"SELECT {value} FROM {table} WHERE {key} = ?"
        return self._table.execute(query, pair[:1]).fetchone()[0]

    def group_of(self, name: str, question: bytes | None, place: str) -> str:
        """A question goes by the id of its first line."""
        if question is None:
            return name
        if self._first("asked", "name", "question", (name, question)) != question:
            raise _TwoQuestions(
                f"{place} has the id {name!r}, and so has an earlier line with another prompt; "
                "give each question an id of its own, or name another column with --id-column"
            )
        return self._first("named", "question", "name", (question, name))

    def take(self, group: str, wanted: int | None) -> int:
        """The number that the line gives, unless another line has it."""
        add = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        if wanted is None or not self._table.execute(add, (group, wanted)).rowcount:
            free = "SELECT ifnull(max(sample) + 1, 0) FROM seen WHERE name = ?"
            (wanted,) = self._table.execute(free, [group]).fetchone()
            self._table.execute(add, (group, wanted))
        return wanted

    def close(self) -> None:
        self._table.close()


@dataclass
class Importer:
    reader: LogReader
    tracking: dict[str, Any]
    """The options of `from_completion`."""
    references: Mapping[Any, tuple[Grader, Any]] | None
    note: Callable[[str], None]
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._rule = parse_rule(self.tracking["steps"])
        self._classes = class_patterns(self.tracking["token_classes"])
        self._forms = (given_markers(x),) if (x := self.tracking["thinking"]) else KNOWN

    def _of_line(self, row: Row, samples: _Samples) -> list[Trace]:
        entry, traces = self.reader(row), []
        if self.references is not None and entry.group in self.references:
            entry.grader, question = self.references[entry.group]
            entry.meta |= {"reference": entry.grader.reference}
            entry.meta |= {"question": question} if question else {}
            entry.prompt = entry.prompt or str(question or "")
            self.counts["joined"] += 1
        choices = read_choices(entry.reply)
        if entry.correct is not None and len(choices) > 1:
            raise ValueError(f"it has {len(choices)} choices and one label")
        for choice in choices.values():
            trace = trace_of(
                choice, self._rule, entry.prompt, self._classes, self._forms, entry.asked
            )
            trace.meta = entry.meta | trace.meta
            end_and_grade(trace, trace.finish_reason, entry.grader, entry.correct)
            traces.append(trace)
        group = samples.group_of(entry.group or row.place, question_key(traces[0]), row.place)
        for trace in traces:
            trace.group, trace.sample = group, samples.take(group, entry.sample)
        self.counts += count_outcomes(traces)
        if entry.grader.reference is None and entry.correct is None:
            self.counts["unlabelled"] += len(traces)
        return traces

    def _shards(self, rows: Iterable[Row]) -> Iterator[list[Trace]]:
        waiting, size = list[Trace](), 0
        with closing(_Samples()) as samples:
            for row in rows:
                try:
                    traces = self._of_line(row, samples)
                except _TwoQuestions:
                    raise
                except (TypeError, ValueError, RecursionError) as error:
                    self.note(f"skipped {row.place}: {error}")
                    self.faults += [f"{row.place}: {error}"] * (len(self.faults) < _FAULTS_KEPT)
                    self.counts["skipped"] += 1
                    continue
                waiting += traces
                if (size := size + sum(trace.n_tokens + 50 for trace in traces)) >= _SHARD:
                    yield waiting
                    waiting, size = [], 0
        yield from filter(None, [waiting])

    def _remark(self, made: int) -> None:
        if self.references is not None and (lacking := self.counts["unlabelled"]):
            self.note(f"{lacking} traces have no reference, and are left unlabelled")
        if self.references is None and (names := sorted(self.reader.answer_columns)):
            self.note(f"the reference is {' or '.join(map(repr, names))}")
            if self.counts["right"] == made:
                self.note("every answer is right; if that field is the model's own, rename it")
        if self.counts["skipped"] > len(self.faults):
            self.note(
                f"{self.counts['skipped']} lines were skipped; the summary has {_FAULTS_KEPT}"
            )

    def fill(self, path: Path, rows: Iterable[Row], advance: Callable[[int], None]) -> Summary:
        """The run appears once it is whole."""
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise ValueError(f"{path} exists already; import into a new folder")
        draft, made = path.resolve().with_name(f".{secrets.token_hex(8)}.partial"), 0
        draft.mkdir(parents=True)
        try:
            for traces in self._shards(rows):
                save(traces, folder.new_shard(draft, made))
                advance(made := made + len(traces))
            if not made:
                raise ValueError(
                    f"no line could be used; {(self.faults or ['the file is empty'])[0]}"
                )
            if self.references is not None and not self.counts["joined"]:
                raise ValueError(
                    f"no line has an id of the references, such as {[*self.references][:3]}"
                )
            folder.write_manifest(draft, {"command": "import", **self.tracking})
            draft.replace(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._remark(made)
        return Summary.of(self.counts, self.faults)
