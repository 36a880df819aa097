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
from stepdiv.toolkit.runs.run_loop import Summary

_SHARD = 100_000  # tokens
_FAULTS_KEPT = 1000


class _Samples:
    """Numbers each problem's samples. A log has too many problems to count them in memory."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute(
            "CREATE TABLE seen (name, sample, PRIMARY KEY (name, sample)) WITHOUT ROWID"
        )
        self._table.execute("CREATE TABLE asked (name PRIMARY KEY, prompt) WITHOUT ROWID")

    def has_another_prompt(self, group: str, prompt: str) -> bool:
        """Than the first line of its problem."""
        line = (group, hash(prompt))
        self._table.execute("INSERT OR IGNORE INTO asked VALUES (?, ?)", line)
        other = self._table.execute("SELECT 1 FROM asked WHERE name = ? AND prompt != ?", line)
        return other.fetchone() is not None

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
        self._first_mixed = ""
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
            trace = trace_of(choice, self._rule, entry.prompt, self._classes, self._forms)
            grade = entry.grader.given(trace.answer_text, entry.correct)
            trace.answer, trace.label = grade.answer, grade.correct
            trace.meta = entry.meta | trace.meta
            traces.append(trace)
        if entry.group and entry.prompt and samples.has_another_prompt(entry.group, entry.prompt):
            self.counts["other prompts"] += 1
            self._first_mixed = self._first_mixed or f"{row.place} has the id {entry.group!r}"
        for trace in traces:
            trace.group = group = entry.group or row.place
            trace.sample = samples.take(group, entry.sample)
            graded = "undecided" if entry.grader.reference is not None else "unlabelled"
            self.counts[{True: "right", False: "wrong", None: graded}[trace.label]] += 1
        return traces

    def _shards(self, rows: Iterable[Row]) -> Iterator[list[Trace]]:
        waiting, size = list[Trace](), 0
        with closing(_Samples()) as samples:
            for row in rows:
                try:
                    traces = self._of_line(row, samples)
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
        if mixed := self.counts["other prompts"]:
            self.note(
                f"warning: {mixed} lines share an id with another prompt, and count as its samples "
                f"({self._first_mixed}); if they are other problems, pass another --id-column"
            )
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
        right, wrong, undecided = (self.counts[name] for name in ("right", "wrong", "undecided"))
        return Summary(made, right, wrong, self.faults, undecided)
