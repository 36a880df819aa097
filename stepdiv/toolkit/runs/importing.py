"""Makes a run from a log of replies, a shard at a time."""

import hashlib
import secrets
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from stepdiv import Trace, save
from stepdiv.core.answers import KNOWN
from stepdiv.core.trace import folder
from stepdiv.core.tracking import class_patterns, given_markers, parse_rule
from stepdiv.hosts import Choice, read_choices, trace_of, traces_of
from stepdiv.toolkit.files.logs import Entry, LogError, LogReader, References, credentials_of
from stepdiv.toolkit.files.table_rows import Row, column_key
from stepdiv.toolkit.predict.grouping import question_key
from stepdiv.toolkit.runs.outcomes import Summary, count_outcomes, end_and_grade

_SHARD = 100_000  # tokens
_FAULTS_KEPT = 1000
_TOO_RIGHT = 10  # answers, with none wrong


class _Samples:
    """Numbers each problem's samples. A log has too many problems to count them in memory."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute(
            "CREATE TABLE seen (name, sample, PRIMARY KEY (name, sample)) WITHOUT ROWID"
        )
        self._table.execute("CREATE TABLE asked (name PRIMARY KEY, question) WITHOUT ROWID")
        self._table.execute("CREATE TABLE named (question PRIMARY KEY, name) WITHOUT ROWID")
        self._table.execute("CREATE TABLE replies (checksum PRIMARY KEY) WITHOUT ROWID")
        self._table.execute("CREATE TABLE answers (name PRIMARY KEY, answer) WITHOUT ROWID")

    def _first(self, table: str, key: str, value: str, pair: tuple[Any, Any]) -> Any:
        self._table.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", pair)
        query = f"SELECT {value} FROM {table} WHERE {key} = ?"
        return self._table.execute(query, pair[:1]).fetchone()[0]

    def group_of(self, name: str, question: bytes | None, place: str) -> str:
        """A question goes by the id of its first line."""
        if question is None:
            return name
        if self._first("asked", "name", "question", (name, question)) != question:
            raise LogError(
                f"{place} has the id {name!r}, and so has an earlier line with another prompt; "
                "give each question an id of its own, or name another column with --id-column"
            )
        return self._first("named", "question", "name", (question, name))

    def is_repeated(self, *identity: object) -> bool:
        checksum = hashlib.blake2b(ascii(identity).encode(), digest_size=16).digest()
        return not self._table.execute(
            "INSERT OR IGNORE INTO replies VALUES (?)", [checksum]
        ).rowcount

    def has_another_answer(self, group: str, reference: object) -> bool:
        answer = ascii(reference)
        return bool(self._first("answers", "name", "answer", (group, answer)) != answer)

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
    references: References | None
    note: Callable[[str], None]
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._rule = parse_rule(self.tracking["steps"])
        self._classes = class_patterns(self.tracking["token_classes"])
        self._forms = (given_markers(x),) if (x := self.tracking["thinking"]) else KNOWN

    def _skip(self, row: Row, fault: object) -> None:
        message = f"{row.place}: {credentials_of(row).in_message(str(fault))}"
        self.note(f"skipped {message}")
        if len(self.faults) < _FAULTS_KEPT:
            self.faults.append(message)
        self.counts["skipped"] += 1

    def _trace_of(self, entry: Entry, choice: Choice) -> Trace:
        if isinstance(choice.model, str):  # which may be a server's address
            choice.model = entry.credentials.in_text(choice.model)
        trace = trace_of(choice, self._rule, entry.prompt, self._classes, self._forms, entry.asked)
        trace.prompt, trace.meta = entry.credentials.in_text(trace.prompt), entry.meta | trace.meta
        return trace

    def _of_line(self, row: Row, samples: _Samples) -> list[Trace]:
        entry = self.reader(row, self.references)
        self.counts["joined"] += entry.group in (self.references or ())
        choices = read_choices(entry.reply)
        if entry.correct is not None and len(choices) > 1:
            raise ValueError(f"it has {len(choices)} choices and one label")
        traces = traces_of(choices, partial(self._trace_of, entry), partial(self._skip, row))
        # Some servers give all their replies one id, so the rest must be the same as well.
        first = choices[traces[0].sample]
        identity = first.reply_id, entry.prompt or entry.group, first.logprobs, traces[0].text
        if first.reply_id and samples.is_repeated(*identity, traces[0].sample):
            self.counts["repeated"] += 1
            return []
        group = samples.group_of(entry.group or row.place, question_key(traces[0]), row.place)
        for trace in traces:
            end_and_grade(trace, trace.finish_reason, entry.grader, entry.correct)
            trace.group, trace.sample = group, samples.take(group, entry.sample)
        self.counts.update(count_outcomes(traces), tokens=sum(x.n_tokens for x in traces))
        if entry.grader.reference is None and entry.correct is None:
            self.counts["unlabelled"] += len(traces)
        elif entry.correct is None:
            answered = [x for x in traces if x.answer is not None and not x.cut_off]
            reference = str(entry.grader.reference).strip()
            is_copy = reference == traces[0].answer_text.strip() and len(reference.split()) > 2
            self.counts.update(
                graded=1,
                disagrees=int({trace.label for trace in answered} == {False}),
                like_the_reply=int(samples.has_another_answer(group, reference) or is_copy),
            )
        return traces

    def _check_reference(self) -> None:
        """A field `answer` that never disagrees with the model may hold the model's own."""
        counts, names = self.counts, sorted(self.reader.answer_columns)
        if self.references is not None or counts["disagrees"] or not counts["right"]:
            return
        suspects = [name for name in names if column_key(name) in ("answer", "final_answer")]
        if suspects and (counts["graded"] >= _TOO_RIGHT or counts["like_the_reply"] > 1):
            raise ValueError(
                f"no finished reply disagrees with its {suspects[0]!r}, which may be the model's "
                "own. Name the reference with --answer-column, even if it is that one, or give "
                "--references. If there is none, rename that field"
            )

    def _shards(self, rows: Iterable[Row]) -> Iterator[list[Trace]]:
        waiting, size = list[Trace](), 0
        with closing(_Samples()) as samples:
            for row in rows:
                try:
                    traces = self._of_line(row, samples)
                except LogError:
                    raise
                except (TypeError, ValueError, RecursionError) as error:
                    self._skip(row, error)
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
        if self.reader.left_out:
            self.note(f"left out as credentials: {', '.join(sorted(self.reader.left_out))}")
        if repeated := self.counts["repeated"]:
            self.note(f"{repeated} lines repeat an earlier reply, and are left out")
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
            # Of a log with no log-probabilities, only the replies that were cut off give traces.
            if not made or (self.faults and not self.counts["tokens"]):
                raise ValueError(
                    f"no line could be used; {(self.faults or ['the file is empty'])[0]}"
                )
            if self.references is not None and not self.counts["joined"]:
                raise ValueError(
                    f"no line has an id of the references, such as {[*self.references][:3]}"
                )
            self._check_reference()
            folder.write_manifest(draft, {"command": "import", **self.tracking})
            draft.replace(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._remark(made)
        return Summary.of(self.counts, self.faults)
