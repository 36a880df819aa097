"""A line of a log: its reply, its prompt, and what it says of its problem."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepdiv.core.answers.grading import Grader, OwnGrader
from stepdiv.core.trace.request_settings import MEDIA
from stepdiv.hosts import prompt_of, prompt_text, settings_of
from stepdiv.toolkit.files import fields
from stepdiv.toolkit.files.columns import ROLES, Columns
from stepdiv.toolkit.files.fields import is_blank
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.references import check_references, differ, grader_of
from stepdiv.toolkit.files.table_rows import Row, column_key

_REPLIES = ("response", "reply", "completion", "result", "output", "chunks")
_REQUESTS = ("request", "body", "params", "kwargs")
_OF_COLUMNS = ("tokens", "logprobs", "token_logprobs", "top_logprobs", "finish_reason", "model")
_OF_A_REPLY = {"choices", "candidates", "completion_probabilities", "done"}


@dataclass
class Entry:
    reply: Any
    prompt: str
    group: str | None
    """The line's id, or else a checksum of its prompt."""
    sample: int | None
    grader: Grader
    correct: bool | None
    meta: dict[str, Any]
    asked: dict[str, Any]
    """The settings that its request shows."""


def _taken_apart(line: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The reply, and the line's other columns."""
    if "tokens" in line and line.keys() & {"logprobs", "token_logprobs"}:
        rest = {name: x for name, x in line.items() if name not in _OF_COLUMNS}
        return {name: fields.listed(line[name]) for name in _OF_COLUMNS if name in line}, rest
    if line.keys() & _OF_A_REPLY or line.get("object") == "response":
        # A reply's id is its own, and not its problem's.
        added = ("question", "prompt", "messages", "answer", "reference", "correct", "sample")
        return line, {x: line[x] for x in (*added, "problem_id", "custom_id") if x in line}
    name = next((x for x in _REPLIES if isinstance(line.get(x), dict | list)), None)
    if name is None:
        return line, {}
    rest = {key: x for key, x in line.items() if key not in (name, "error")}
    return {"response": line[name]} if "body" in line[name] else line[name], rest


def id_text(value: Any) -> str:
    """7, 7.0 and " 7" are one id."""
    return str(value).strip().removesuffix(".0")


class LogReader:
    def __init__(self, named: Mapping[str, str | None], own: OwnGrader | None) -> None:
        self._named, self._own = named, own
        self.answer_columns: set[str] = set()
        """Those that have been taken as the reference."""
        self._columns = functools.lru_cache(64)(self._columns_of)

    def _columns_of(self, names: tuple[str, ...]) -> Columns:
        batch = {"id": "custom_id"} if "custom_id" in names and not self._named.get("id") else {}
        columns = Columns([Row("", dict.fromkeys(names))], {**self._named, **batch}, needs=None)
        if "answer" in columns.keys:
            self.answer_columns.add(columns.name(columns.keys["answer"]))
        return columns

    def __call__(self, row: Row) -> Entry:
        if row.fault:
            raise ValueError(row.fault)
        reply, rest = _taken_apart(row.values)
        requests = [rest.pop(name) for name in _REQUESTS if isinstance(rest.get(name), dict)]
        for name in filter(None, self._named.values()):
            top, *path = name.split(".")
            if path and name not in rest and top in row.values:
                rest[name] = functools.reduce(lambda x, k: (x or {}).get(k), path, row.values[top])
            elif name in row.values:
                rest[name] = row.values[name]
        columns, row = self._columns(tuple(rest)), row._replace(values=dict(rest))
        key = columns.keys.get("answer")
        if rival := next((x for x in columns.rivals if differ(row, columns, key, x)), None):
            raise columns.ambiguous(rival, row.place)
        grader = grader_of(row, columns, key, self._own)
        question, _, correct, given_id = (
            columns.take(rest, columns.keys.get(role))
            for role in ("question", "answer", "correct", "id")
        )
        request = next((x for x in requests if prompt_of(x)), requests[0] if requests else None)
        asked = prompt_of(request or {}) or question
        messages = fields.as_messages(asked) if isinstance(asked, dict) else asked
        prompt, sample = prompt_text(messages), rest.pop("sample", None)
        shown = prompt + "".join(str(rest[name]) for name in MEDIA if rest.get(name))
        digest = prompt and hashlib.sha256(shown.encode(errors="replace")).hexdigest()[:12]
        meta = rest | {"question": question or asked, "reference": grader.reference, "id": given_id}
        return Entry(
            reply,
            prompt,
            (digest or None) if is_blank(given_id) else id_text(given_id),
            int(sample) if str(sample).isdecimal() else None,
            grader,
            fields.as_label(correct),
            {name: x for name, x in meta.items() if x is not None},
            settings_of(messages, request),
        )


def read_references(
    source: str, named: Mapping[str, str | None], own: OwnGrader | None, id_column: str | None
) -> dict[str, tuple[Grader, Any]]:
    """Each id's grader, and its question if the file has that."""
    ids = [name for name in (id_column, "custom_id") if name]
    rows = list(read_rows(source, [*map(column_key, ids), *ROLES["id"]]))
    keys = {column_key(name) for row in rows for name in row.values}
    named = {**named, "id": next((name for name in ids if column_key(name) in keys), None)}
    found: dict[str, tuple[Grader, Any]] = {}
    try:
        columns = Columns(rows, named, needs="id")
        if "answer" not in columns.keys:
            raise columns.missing("answer")
        check_references(columns)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    for row in columns.rows:
        try:
            if row.fault:
                raise ValueError(row.fault)
            rest, grader = dict(row.values), grader_of(row, columns, columns.keys["answer"], own)
            name, question = (columns.take(rest, columns.keys.get(x)) for x in ("id", "question"))
            if found.setdefault(id_text(name), (grader, question))[0] != grader:
                raise ValueError(f"the id {name!r} has another answer above")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}, {row.place}: {error}") from None
    return found
