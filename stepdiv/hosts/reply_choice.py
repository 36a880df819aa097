"""One choice of a server's reply, in the form into which every server's is read."""

import codecs
import json
import math
import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stepdiv.hosts.failures import FAILED, ServerFailure, failure_of

_CHAT = "logprobs=True (and top_logprobs=20), or for the completions API logprobs=5"
_FINISH_REASONS = {
    "stop": (
        *("stop", "eos", "eos_token", "word", "stop_sequence", "end_turn", "completed"),
        *("tool_calls", "tool_use", "function_call"),
    ),
    "length": ("length", "limit", "max_tokens", "max_output_tokens", "model_length"),
    "confidence": ("confidence",),
    "interrupted": ("interrupted", *FAILED),
    None: ("", "none", "unknown", "in_progress", "finish_reason_unspecified"),
}
_FILTERS = (
    *("content_filter", "content_filtered", "guardrail_intervened"),  # OpenAI, Bedrock
    *("safety", "recitation", "blocklist", "prohibited_content", "spii"),  # Gemini
)
_THINKING = ("reasoning", "reasoning_content", "thinking")


def _word_of(reason: object) -> str:
    return str(getattr(reason, "name", reason)).strip().lower()


def finish_reason_of(reason: object) -> str | None:
    """A trace's word for a server's."""
    word = _word_of(reason)
    return next((ours for ours, words in _FINISH_REASONS.items() if word in words), "criterion")


def as_bytes(token: str | bytes) -> bytes:
    return token if isinstance(token, bytes) else token.encode(errors="replace")


class Tops:
    """The likeliest tokens at each position, end to end: a long reply names millions."""

    def __init__(self) -> None:
        self.numbers: dict[bytes, int] = {}
        """One for each token that is named anywhere."""
        self.names, self.logprobs, self.bounds = array("i"), array("d"), array("q", [0])

    def append(self, top: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None) -> None:
        """Entries as in the chat API, or log-probabilities by token."""
        if isinstance(top, Mapping):
            top = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
        numbers = self.numbers
        for entry in top or ():
            data, logprob = entry.get("bytes"), _logprob_of(entry)
            name = bytes(data) if data else as_bytes(_token_of(entry))
            self.names.append(numbers.setdefault(name, len(numbers)))
            self.logprobs.append(math.nan if logprob is None else logprob)
        self.bounds.append(len(self.names))

    def part(self, start: int, end: int) -> "Tops":
        part, first, last = Tops(), self.bounds[start], self.bounds[end]
        part.numbers, part.names = self.numbers, self.names[first:last]
        part.logprobs = self.logprobs[first:last]
        part.bounds = array("q", (bound - first for bound in self.bounds[start : end + 1]))
        return part

    def __getitem__(self, position: int) -> list[tuple[bytes, float]]:
        names, places = list(self.numbers), range(*self.bounds[position : position + 2])
        return [(names[self.names[at]], self.logprobs[at]) for at in places]


@dataclass
class ToolCall:
    name: str = ""
    arguments: str = ""
    """As JSON."""


@dataclass
class Choice:
    """One generated sequence. The chunks of a stream add to it."""

    option: str = _CHAT
    """What a request must set to get log-probabilities."""
    tokens: list[str | bytes] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    tops: Tops = field(default_factory=Tops)
    ids: list[int] = field(default_factory=list)
    special: set[str] = field(default_factory=set)
    """The tokens that the server marks so."""
    parts: list[str] = field(default_factory=list)
    """Of its text. There are none if the reply gives tokens alone."""
    thoughts: list[str] = field(default_factory=list)
    """The thinking, where the server has moved it out of the text."""
    calls: dict[int, ToolCall] = field(default_factory=dict)
    finish_reason: str | None = None
    failure: ServerFailure | None = None
    filtered: bool = False
    """Whether the server's content filter ended it."""
    model: str | None = None
    reply_id: str | None = None
    streamed: bool = False
    may_echo: bool = False
    """Only the completions API can begin with the prompt."""
    echoed: int | None = None
    """How many of its tokens would then be the prompt's, if the reply says."""
    drawn_first: bool = False
    """vLLM's chat API lists the drawn token first, and then cuts the list to its length."""
    drafted: bool = False
    """Whether llama.cpp says that it accepted tokens from a draft model."""
    exact: Mapping[str, Any] | None = None
    """What stepdiv's plugin added."""

    @property
    def content(self) -> str:
        return "".join(self.parts)

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)

    @property
    def is_open(self) -> bool:
        return self.finish_reason == "interrupted"

    @property
    def has_ended(self) -> bool:
        return self.finish_reason not in (None, "interrupted")

    def part(self, start: int, end: int) -> "Choice":
        """The numbers of some of its tokens."""
        some, tops = slice(start, end), self.tops.part(start, end)
        return replace(
            self, tokens=self.tokens[some], logprobs=self.logprobs[some], tops=tops, ids=[]
        )

    def add_entries(self, entries: Iterable[Mapping[str, Any]] | None) -> None:
        """In the chat API's shape, which most servers have copied."""
        for entry in entries or ():
            self.tokens.append(_token_of(entry))
            self.logprobs.append(_logprob_of(entry))
            self.tops.append(entry.get("top_logprobs") or entry.get("top_probs"))
            if isinstance(entry.get("id"), int):
                self.ids.append(entry["id"])
            if entry.get("special"):
                self.special.add(as_bytes(self.tokens[-1]).decode(errors="replace"))

    def add_columns(self, tokens: object, logprobs: object, tops: list[Any] | None) -> None:
        if not (isinstance(tokens, list) and isinstance(logprobs, list)):
            raise ValueError("its tokens and its log-probabilities must be lists")
        if len({len(tokens), len(logprobs), len(tops or tokens)}) > 1:
            tail = f" and {len(tops)} lists of the top ones" if tops else ""
            raise ValueError(
                f"it has {len(tokens)} tokens, {len(logprobs)} log-probabilities{tail}"
            )
        if set(map(type, tokens)) - {str}:
            raise ValueError(
                "its tokens must be text, since there is no tokenizer to read ids with"
            )
        self.tokens += map(_unescaped, tokens) if "bytes:" in "".join(tokens) else tokens
        self.logprobs += logprobs
        for top in tops or ():
            self.tops.append(top)
        if not tops:
            self.tops.bounds.extend(self.tops.bounds[-1:] * len(tokens))

    def add_message(self, message: Mapping[str, Any]) -> None:
        """A whole one, or a stream's addition to it."""
        self.add_text(message.get("content"))
        self.add_text(message.get("refusal") or None)
        if thought := next(filter(None, map(message.get, _THINKING)), None):
            self.thoughts.append(_text_in(thought))
        for call in message.get("tool_calls") or filter(None, [message.get("function_call")]):
            self.add_call(call)

    def add_text(self, content: str | Iterable[Any] | None) -> None:
        """A string, or a list of parts."""
        for part in [content] if isinstance(content, str) else content or ():
            if isinstance(part, str):
                # Bedrock has no field for the thinking, and wraps it in tags of its own.
                while thought := re.match(r"(?s)<reasoning>(.*?)</reasoning>", part):
                    if any(self.parts):
                        break
                    self.thoughts.append(thought[1])
                    part = part[thought.end() :]
                self.parts.append(part)
            elif part.get("type") in _THINKING or part.get("thought"):
                self.thoughts.append(_text_in(part.get(part.get("type")) or part.get("text")))
            elif call := part.get("functionCall") or part.get("function_call"):
                self.add_call(call)
            elif (text := part.get("text", part.get("refusal"))) is not None:
                self.add_text(text)

    def add_call(self, given: Mapping[str, Any]) -> None:
        """A stream gives a call's arguments in pieces, each with the call's index."""
        function = given["function"] if isinstance(given.get("function"), Mapping) else given
        index = len(self.calls) if given.get("index") is None else given["index"]
        name = function.get("name") or function.get("function")
        if not name and given.get("index") is None:
            index = max(self.calls, default=0)
        call = self.calls.setdefault(index, ToolCall())
        call.name = name or call.name
        arguments = function.get("arguments") or function.get("args") or ""
        call.arguments += (
            arguments
            if isinstance(arguments, str)
            else json.dumps(arguments, ensure_ascii=False, default=dict)
        )

    def finish(self, reason: object, *, goes_on: bool = False, error: object = None) -> None:
        """`goes_on` marks a chunk of a stream, which is interrupted until some chunk ends it."""
        self.streamed |= goes_on
        self.filtered |= _word_of(reason) in _FILTERS
        if error or str(reason).lower() in FAILED:
            self.failure = self.failure or failure_of(error, str(reason) if reason else None)
        if ending := finish_reason_of(reason or None):
            self.finish_reason = ending
        elif not self.has_ended:
            self.finish_reason = "interrupted" if goes_on else None


def _text_in(parts: str | list[Mapping[str, Any]] | None) -> str:
    return parts if isinstance(parts, str) else "".join(part["text"] for part in parts or ())


def _unescaped(token: str) -> str | bytes:
    """The completions API writes a part of a character as "bytes:\\xe2\\x80"."""
    if token.startswith("bytes:") and "\\x" in token:
        return codecs.decode(token.removeprefix("bytes:"), "unicode_escape").encode("latin-1")
    return token


def _token_of(entry: Mapping[str, Any]) -> str | bytes:
    if data := entry.get("bytes"):
        return bytes(data)
    return _unescaped(entry["token"] if "token" in entry else entry["text"])


def _logprob_of(entry: Mapping[str, Any]) -> float | None:
    if "prob" in entry:  # llama.cpp's, with post_sampling_probs
        return math.log(entry["prob"]) if entry["prob"] else None
    return entry["logprob"]
