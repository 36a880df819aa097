"""A line of a log: its reply, its prompt, and what it says of its problem."""

import functools
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepdiv.core.answers.grading import Grader, OwnGrader
from stepdiv.core.trace.request_settings import MEDIA
from stepdiv.hosts import is_reply, prompt_of, prompt_text, settings_of
from stepdiv.toolkit.files import fields
from stepdiv.toolkit.files.columns import ROLES, Columns, is_whole
from stepdiv.toolkit.files.credentials import Credentials
from stepdiv.toolkit.files.fields import is_blank
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.references import check_references, differ, grader_of
from stepdiv.toolkit.files.table_rows import Row, column_key

_REPLIES = ("chunks", "response", "reply", "completion", "result", "output", "chunk")
_REQUESTS = ("request", "body", "params", "kwargs")
_OF_COLUMNS = ("tokens", "logprobs", "token_logprobs", "top_logprobs", "finish_reason", "model")
_TEXTS = ("response", "completion", "content", "text")
_OF_A_SERVER = {"done", "completion_probabilities", "meta_info", "response_metadata"}
_BESIDE_A_REPLY = {
    *(name for role in ("question", "answer", "correct", "id") for name in ROLES[role]),
    *("options", "aliases", "sample", "custom_id", *MEDIA, *_REQUESTS),
} - {"id"}  # which is the reply's own, and not its problem's
_OF_A_REPLY = {*_REPLIES, *_OF_COLUMNS, *_OF_A_SERVER, "choices", "candidates", "details"}

References = Mapping[str, tuple[Grader, Any]]
"""Each id's grader, and its question if that is known."""


class LogError(ValueError):
    """A fault of the whole log, and not of one line."""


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
    credentials: Credentials


def _unquoted(value: Any) -> Any:
    """A logger may keep a request or a reply as its JSON, or as its stream's events."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict) and isinstance(value.get("body"), str):
        return value | {"body": _unquoted(value["body"])}
    return value


def _is_wrapped_reply(value: Any) -> bool:
    return isinstance(value, dict | list) or str(value).startswith(("data:", "event:", "{"))


def _taken_apart(line: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The reply, and the line's other columns."""
    is_event = str(line.get("type")).startswith("response.")
    has_columns = isinstance(line.get("logprobs", line.get("token_logprobs")), list | dict | str)
    if has_columns and not is_event and not line.keys() & _OF_A_SERVER:
        reply = {name: fields.listed(line[name]) for name in _OF_COLUMNS if name in line}
        # With no question beside it, `text` may as well be what the model was given.
        texts = _TEXTS if line.keys() & {*ROLES["question"]} else _TEXTS[:-1]
        reply |= {name: line[name] for name in texts if isinstance(line.get(name), str)}
        return reply, {name: x for name, x in line.items() if name not in reply}
    wrapped = {name: _unquoted(line[name]) for name in _REPLIES if line.get(name)}
    names = [name for name, value in wrapped.items() if _is_wrapped_reply(value)]
    # A line that wraps its reply may have a reply's names for other things, such as `logprobs`.
    is_bare = is_reply(line) and (is_event or not any(map(is_reply, wrapped.values())))
    if is_bare or not names:
        beside = {name: x for name, x in line.items() if column_key(name) in _BESIDE_A_REPLY}
        return line.get("chunks", line) if is_bare else line, beside
    reply = wrapped[names[0]]
    if is_reply(reply) and any("delta" in (x or {}) for x in reply.get("choices") or ()):
        raise ValueError("it holds one chunk of a stream; give a reply all its chunks, as a list")
    rest = {name: x for name, x in line.items() if name not in (names[0], "error")}
    return {"response": reply} if isinstance(reply, dict) and "body" in reply else reply, rest


def _without_reply(question: Any) -> Any:
    """A conversation that is logged after the reply ends with it."""
    if isinstance(question, list) and question[1:] and isinstance(question[-1], dict):
        return question[:-1] if question[-1].get("role") == "assistant" else question
    return question


def id_text(value: Any) -> str:
    """7, 7.0 and " 7" are one id."""
    return str(value).strip().removesuffix(".0")


class LogReader:
    """
    Attributes:
        answer_columns: Those that have been taken as the reference without being named.
        left_out: The fields that have been taken for credentials.
    """

    def __init__(self, named: Mapping[str, str | None], own: OwnGrader | None) -> None:
        self._named, self._own = named, own
        self.answer_columns: set[str] = set()
        self.left_out: set[str] = set()
        self._columns = functools.lru_cache(64)(self._columns_of)

    def _columns_of(self, names: tuple[str, ...]) -> Columns:
        batch = {"id": "custom_id"} if "custom_id" in names and not self._named.get("id") else {}
        columns = Columns([Row("", dict.fromkeys(names))], {**self._named, **batch}, needs=None)
        if "answer" in columns.keys and not self._named.get("answer"):
            self.answer_columns.add(columns.name(columns.keys["answer"]))
        return columns

    def __call__(self, row: Row, references: References | None = None) -> Entry:
        if row.fault:
            raise ValueError(row.fault)
        reply, rest = _taken_apart(row.values)
        credentials = credentials_of(row)
        requests = {name: _unquoted(rest.get(name)) for name in _REQUESTS}
        requests = {name: x for name, x in requests.items() if isinstance(x, dict)}
        rest = {name: x for name, x in rest.items() if name not in requests}
        for name in filter(None, self._named.values()):
            top, *path = name.split(".")
            if path and name not in rest and top in row.values:
                inside = _unquoted(row.values[top])
                rest[name] = functools.reduce(_field_of, path, inside)
            elif name in row.values:
                rest[name] = row.values[name]
        columns, row = self._columns(tuple(rest)), row._replace(values=dict(rest))
        key = columns.keys.get("answer")
        for rival in columns.rivals if references is None else ():
            if differ(row, columns, key, rival):
                raise LogError(*columns.ambiguous(rival, row.place).args)
        grader = grader_of(row, columns, key, self._own)
        question, _, given_id = (
            columns.take(rest, columns.keys.get(role)) for role in ("question", "answer", "id")
        )
        correct = columns.take(rest, columns.keys.get("correct"))
        is_guess = columns.keys.get("correct") == "label" and not self._named.get("correct")
        if is_guess and is_whole(correct) and (key or references):  # it may as well be a class
            rest["label"], correct = correct, None
        request = max(requests.values(), key=lambda x: bool(prompt_of(x)), default=None)
        question = credentials.in_prompt(_without_reply(question))
        asked = credentials.in_prompt(prompt_of(request or {})) or question
        messages = fields.as_messages(asked) if isinstance(asked, dict) else asked
        prompt, sample = prompt_text(messages), rest.pop("sample", None)
        shown = prompt + "".join(str(rest[name]) for name in MEDIA if rest.get(name))
        digest = prompt and hashlib.sha256(shown.encode(errors="replace")).hexdigest()[:12]
        given_id = Credentials().in_prompt(given_id)  # a header may well repeat it
        group = (digest or None) if is_blank(given_id) else id_text(given_id)
        if references and group and group in references:
            grader, listed_question = references[group]
            question, prompt = listed_question or question, prompt or str(listed_question or "")
        meta = credentials.in_fields(rest)
        meta |= {"question": question or asked, "reference": grader.reference, "id": given_id}
        self.left_out |= credentials.left_out
        return Entry(
            reply,
            prompt,
            group,
            int(sample) if str(sample).isdecimal() else None,
            grader,
            fields.as_label(correct),
            {name: x for name, x in meta.items() if x is not None},
            settings_of(messages, request),
            credentials,
        )


def _field_of(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def credentials_of(row: Row) -> Credentials:
    """Those outside its tokens, whose many fields are named "token"."""
    return Credentials({name: x for name, x in row.values.items() if name not in _OF_A_REPLY})


def read_references(
    source: str, named: Mapping[str, str | None], own: OwnGrader | None, id_column: str | None
) -> References:
    ids = [name for name in (id_column, "custom_id") if name]
    rows = list(read_rows(source, [*map(column_key, ids), *ROLES["id"]]))
    keys = {column_key(name) for row in rows for name in row.values}
    named = {**named, "id": next((name for name in ids if column_key(name) in keys), None)}
    references: dict[str, tuple[Grader, Any]] = {}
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
            if references.setdefault(id_text(name), (grader, question))[0] != grader:
                raise ValueError(f"the id {name!r} has another answer above")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}, {row.place}: {error}") from None
    return references
