"""Reads servers' replies, whole or streamed, into one shape."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Top = list[tuple[Any, Any]]
"""The likeliest tokens at one position: each one's text or bytes, and its log-probability."""

_CHAT = "logprobs=True (and top_logprobs=20), or for the completions API logprobs=5"
_FINISH_REASONS = {
    "stop": (
        *("stop", "eos", "eos_token", "word", "stop_sequence", "end_turn", "completed"),
        *("tool_calls", "tool_use", "function_call"),
    ),
    "length": ("length", "limit", "max_tokens", "max_output_tokens", "model_length"),
    "confidence": ("confidence",),
    "interrupted": ("interrupted", "abort", "cancelled", "error", "failed"),
    None: ("", "none", "in_progress", "finish_reason_unspecified"),
}


def finish_reason_of(reason: object) -> str | None:
    """A trace's word for a server's."""
    word = str(getattr(reason, "name", reason)).strip().lower()
    return next((ours for ours, words in _FINISH_REASONS.items() if word in words), "criterion")


@dataclass
class Choice:
    """One generated sequence. The chunks of a stream add to it."""

    option: str = _CHAT
    """What a request must set to get log-probabilities."""
    tokens: list[str | bytes] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    tops: list[Top] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    """The thinking, where the server has moved it out of `content`."""
    finish_reason: str | None = None
    model: str | None = None
    echoed: int | None = None
    """How many tokens the prompt had, if the reply says."""
    drawn_first: bool = False
    """vLLM's chat API lists the drawn token first, and then cuts the list to its length."""
    exact: Any = None
    """What stepdiv's plugin added."""

    @property
    def is_open(self) -> bool:
        return self.finish_reason == "interrupted"

    def add_entries(self, entries: Iterable[Mapping[str, Any]] | None) -> None:
        """In the chat API's shape, which most servers have copied."""
        for entry in entries or ():
            self.tokens.append(
                bytes(entry["bytes"]) if entry.get("bytes") else _token(entry["token"])
            )
            self.logprobs.append(_logprob(entry))
            tops = entry.get("top_logprobs") or entry.get("top_probs") or ()
            self.tops.append([(_name(each), _logprob(each)) for each in tops])
            self.ids += [entry["id"]] if isinstance(entry.get("id"), int) else []

    def add_columns(self, tokens: Any, logprobs: Any, tops: Any) -> None:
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
        self.tokens += map(_token, tokens) if "bytes:" in "".join(tokens) else tokens
        self.logprobs += logprobs
        for top in tops or ():
            listed = (
                [(_name(each), _logprob(each)) for each in top] if isinstance(top, list) else None
            )
            self.tops.append(listed or [*dict(top or {}).items()])

    def add_text(self, message: Mapping[str, Any]) -> None:
        self.content += message.get("content") or ""
        names = ("reasoning", "reasoning_content", "thinking")
        self.reasoning += next((message[name] for name in names if message.get(name)), "")

    def finish(self, reason: Any, *, goes_on: bool = False) -> None:
        """`goes_on` marks a chunk of a stream, which is interrupted until some chunk ends it."""
        if ending := finish_reason_of(reason or None):
            self.finish_reason = ending
        elif self.finish_reason in (None, "interrupted"):
            self.finish_reason = "interrupted" if goes_on else None


def _token(text: str) -> str | bytes:
    """The completions API writes a part of a character as "bytes:\\xe2\\x80"."""
    if text.startswith("bytes:") and "\\x" in text:
        return codecs.decode(text.removeprefix("bytes:"), "unicode_escape").encode("latin-1")
    return text


def _name(entry: Mapping[str, Any]) -> Any:
    return bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode(errors="replace")


def _logprob(entry: Mapping[str, Any]) -> Any:
    if "prob" in entry:  # llama.cpp's, with post_sampling_probs
        return math.log(entry["prob"]) if entry["prob"] else None
    return entry["logprob"]


def _of_openai(reply: Mapping[str, Any], choices: dict[int, Choice]) -> None:
    for place, given in enumerate(reply["choices"]):
        choice = choices.setdefault(given.get("index", place) or 0, Choice())
        choice.add_text(
            given.get("message") or given.get("delta") or {"content": given.get("text")}
        )
        logprobs = given.get("logprobs") or {}
        for part in ("reasoning_content", "content", "refusal"):
            choice.add_entries(logprobs.get(part))
        if logprobs.get("tokens"):
            columns = (logprobs.get(name) for name in ("tokens", "token_logprobs", "top_logprobs"))
            choice.add_columns(*columns)
        choice.drawn_first |= "stop_reason" in given and "text" not in given
        choice.ids += given.get("token_ids") or ()
        choice.exact = given.get("stepdiv") or choice.exact
        # A chunk of the completions API differs from a whole reply only by its null reason.
        is_chunk = "delta" in given or ("text" in given and "finish_reason" in given)
        choice.finish(given.get("finish_reason"), goes_on=is_chunk or choice.is_open)
    for choice in choices.values():
        choice.echoed = (reply.get("usage") or {}).get("prompt_tokens")


def _of_responses(reply: Mapping[str, Any], choices: dict[int, Choice]) -> None:
    """OpenAI's Responses API. A stream's last event repeats the whole, with or without them."""
    choice = Choice('include=["message.output_text.logprobs"]')
    if reply.get("type") == "response.output_text.delta":
        choice = choices.setdefault(0, choice)
        choice.content += reply["delta"]
        choice.add_entries(reply.get("logprobs"))
        choice.finish(None, goes_on=True)
    whole = reply if "output" in reply else reply.get("response") or {}
    for item in whole.get("output") or ():
        for part in item.get("content") or () if item.get("type", "message") == "message" else ():
            choice.content += part.get("text") or ""
            choice.add_entries(part.get("logprobs"))
    if whole:
        choice = choices[0] = choice if choice.tokens else choices.get(0, choice)
        choice.model = whole.get("model")
        reason = (whole.get("incomplete_details") or {}).get("reason") or whole.get("status")
        if reply.get("type") == "response.completed":
            reason = reason or "completed"
        choice.finish(reason, goes_on=reason == "in_progress" or choice.is_open)


def _either(value: Mapping[str, Any], name: str) -> Any:
    """Gemini's names are in camel case, and its SDK's are not."""
    first, *rest = name.split("_")
    return value.get(name) or value.get(first + "".join(map(str.title, rest)))


def _of_gemini(reply: Mapping[str, Any], choices: dict[int, Choice]) -> None:
    def entry(given: Mapping[str, Any]) -> dict[str, Any]:  # a field that is 0 is left out
        token, logprob = given.get("token") or "", _either(given, "log_probability") or 0.0
        return {"token": token, "id": _either(given, "token_id"), "logprob": logprob}

    for place, given in enumerate(reply["candidates"]):
        new = Choice("response_logprobs=True (and logprobs=20)")
        choice = choices.setdefault(given.get("index") or place, new)
        for part in (given.get("content") or {}).get("parts") or ():
            choice.add_text({"thinking" if part.get("thought") else "content": part.get("text")})
        result = _either(given, "logprobs_result") or {}
        chosen = list(map(entry, _either(result, "chosen_candidates") or ()))
        for own, top in zip(chosen, _either(result, "top_candidates") or (), strict=False):
            own["top_logprobs"] = map(entry, top.get("candidates") or ())
        choice.add_entries(chosen)
        choice.finish(_either(given, "finish_reason"), goes_on=True)
        choice.model = _either(reply, "model_version")


def _of_one(reply: Mapping[str, Any], choices: dict[int, Choice]) -> None:
    """llama.cpp's own route, Ollama's, or plain columns."""
    native = "completion_probabilities" in reply or "stop" in reply
    option = "n_probs=20" if native else "logprobs=True (and top_logprobs=20)"
    choice = choices.setdefault(reply.get("index") or 0, Choice(option))
    logprobs = reply.get("logprobs", reply.get("token_logprobs"))
    if native:
        choice.add_entries(reply.get("completion_probabilities"))
    elif "tokens" in reply and logprobs is not None:
        choice.add_columns(reply["tokens"], logprobs, reply.get("top_logprobs"))
    else:
        choice.add_entries(logprobs)
    text = reply.get("response") or reply.get("content")
    choice.add_text(
        reply.get("message") or {**reply, "content": text if isinstance(text, str) else ""}
    )
    reason = reply.get("finish_reason") or reply.get("done_reason") or reply.get("stop_type")
    choice.finish(reason, goes_on=reply.get("done", reply.get("stop")) is False)


def _chunks(reply: Any) -> Iterator[Mapping[str, Any]]:
    """An SDK's object, JSON text or server-sent events, as dicts."""
    if isinstance(reply, str | bytes):
        text = (reply if isinstance(reply, str) else reply.decode()).strip()
        whole = text.startswith(("{\n", "{\r", "["))
        for line in [text] if whole else text.split("\n"):
            line = line.removeprefix("data:").strip()
            if line and line != "[DONE]" and not line.startswith(("event:", "id:", ":")):
                yield from _chunks(json.loads(line) if line[0] in "{[" else None)
    elif isinstance(reply, Mapping):
        yield reply
    elif hasattr(reply, "model_dump"):
        yield reply.model_dump(warnings=False)
    elif isinstance(reply, Iterable):
        for chunk in reply:
            yield from _chunks(chunk)
    else:
        raise TypeError("a reply must be a dict, an SDK's object, JSON, or a stream of them")


def _unwrapped(chunk: Mapping[str, Any]) -> Mapping[str, Any]:
    """A line of a batch's output holds the reply, or what went wrong."""
    inner = chunk.get("response")
    chunk = inner["body"] if isinstance(inner, Mapping) and inner.get("body") else chunk
    if error := chunk.get("error"):
        code = isinstance(error, Mapping) and (error.get("code") or error.get("type"))
        raise ValueError(f"the request failed ({code or 'no reason is given'}), so it has no reply")
    return chunk


def read_choices(reply: Any) -> dict[int, Choice]:
    """By their index."""
    choices: dict[int, Choice] = {}
    for chunk in map(_unwrapped, _chunks(reply)):
        try:
            if "choices" in chunk and "tokens" not in chunk:
                if choices and any("message" in each for each in chunk["choices"]):
                    raise ValueError("these are several replies; pass one at a time")
                _of_openai(chunk, choices)
            elif isinstance(chunk.get("output"), list) or str(chunk.get("type")).startswith(
                "response."
            ):
                _of_responses(chunk, choices)
            elif "candidates" in chunk:
                _of_gemini(chunk, choices)
            elif chunk.keys() & {"completion_probabilities", "stop", "done", "logprobs", "tokens"}:
                _of_one(chunk, choices)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"the reply is damaged or of an unknown shape ({error!r})") from None
        for choice in choices.values():
            choice.model = choice.model or chunk.get("model")
    if not choices:
        raise ValueError(
            "this is not a server's reply: it has no choices, output or candidates, and no "
            "tokens and logprobs"
        )
    return dict(sorted(choices.items()))
