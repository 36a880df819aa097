"""A model behind an OpenAI-compatible server."""

import base64
import functools
import io
import os
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepdiv.core.answers import after_thinking, find_thinking
from stepdiv.core.ops import whole_number
from stepdiv.estimators.models.case import assistant, user
from stepdiv.estimators.models.language_model import CutOff, LanguageModel, Prompt, Results
from stepdiv.hosts import Choice
from stepdiv.hosts.client import Client, Failure, Missing, environment_key, server_at
from stepdiv.hosts.request_pool import as_finished
from stepdiv.hosts.served_model import OptionRefused, ServedModel, with_first_choice

_GO_ON = "Go on from there to the final answer."
_CUT_OFF = Missing("the reply was cut off before it had answered")
_NO_LOGPROBS = Missing("the server returns no log-probabilities")
_ROOM_TO_THINK = 8192  # tokens

_with_environment_key = weakref.WeakKeyDictionary[Client, str]()
"""The clients in use that took their key from OPENAI_API_KEY, and that key."""


def _connected(base_url: str | None, api_key: str | None, timeout: float, retries: int) -> Client:
    """OPENAI_API_KEY goes to no second server."""
    if api_key is not None:
        return Client(base_url, api_key, timeout, retries)
    key, server = environment_key(), server_at(base_url)
    if any(used == key and x.origin != server for x, used in _with_environment_key.items()):
        key = ""
    _with_environment_key[client := Client(base_url, key, timeout, retries)] = key
    return client


def _image_part(image: Any) -> dict[str, Any]:
    image.convert("RGB").save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    messages = [dict(message) for message in prompt.messages]
    if prompt.images:
        first = next((m for m in messages if m["role"] == "user"), messages[0])
        text = {"type": "text", "text": first["content"]}
        first["content"] = [*map(_image_part, prompt.images), text]
    if prompt.prefill:
        messages += [dict(assistant(prompt.prefill)), dict(user(_GO_ON))]
    return messages


def _was_thinking(reply: Mapping[str, Any], choice: Choice) -> bool:
    """Whether a reply that was cut off had spent tokens on thinking, shown or not."""
    details = (reply.get("usage") or {}).get("completion_tokens_details") or {}
    shown = choice.reasoning or after_thinking(choice.content) != choice.content
    return bool(details.get("reasoning_tokens") or shown or not choice.content.strip())


def _text(whole: bool, choice: Choice) -> str | Missing:
    text = choice.content
    if choice.finish_reason == "length":
        # What is cut off may be musing, as in "a confidence of 0 would mean".
        if whole and not re.match(r"\s*[^\n]{0,25}\d[^\n]{0,5}\n", after_thinking(text)):
            return _CUT_OFF
        text = re.sub(r"\d[\d.,]*\Z", "", text)  # "9" may have been on its way to "95"
        text = after_thinking(text).strip().partition("\n")[0] if whole else CutOff(text)
    return text if text.strip() else Missing("the reply is empty")


def _as_text(token: Any) -> str:
    return token.decode(errors="replace") if isinstance(token, bytes) else token


def _first_words(choice: Choice) -> int | None:
    """The place of the first token that says something after the thinking."""
    texts = [*map(_as_text, choice.tokens)]
    start = find_thinking(whole := "".join(texts)).answer_start
    if choice.reasoning and not start:
        start = whole.rfind(choice.content.strip()) if choice.content.strip() else len(whole)
    ends = np.cumsum([*map(len, texts)])
    return next((i for i, x in enumerate(texts) if ends[i] > start and x.strip(" \n*")), None)


def _shares(choices: list[str], choice: Choice) -> list[float] | Missing:
    """From the likeliest first tokens. One counts for the choice that it is, or alone begins."""
    if (first := _first_words(choice)) is None:
        return _NO_LOGPROBS if choice.content.strip() and not choice.tokens else _CUT_OFF
    totals, names = np.zeros(len(choices)), [each.casefold() for each in choices]
    for token, logprob in choice.tops[first]:
        word = _as_text(token).strip(' \n*("[').casefold()
        fitting = [word] if word in names else [x for x in names if word and x.startswith(word)]
        if len(fitting) == 1:
            totals[names.index(fitting[0])] += np.exp(logprob)
    # With less, the choices may be among the tokens that the server leaves out.
    if not 0.5 <= totals.sum() < np.inf:
        return Missing("the reply is unlikely to begin with one of the choices")
    return (totals / totals.sum()).tolist()


class Endpoint(LanguageModel):
    """
    A model behind an OpenAI-compatible server, reached through the official client.

    A request that fails after its retries, or whose prompt is refused, gives `Missing`. A refused
    key, an unknown model or a spent quota raises. Finished replies are kept, and only the others
    are asked again. The reason of a `Missing` has the server's words, less any key that they quote.

    Reasoning models often refuse `temperature`, `max_tokens` or 20 log-probabilities. After a
    refusal it finds out which with a few short requests, and adapts its later ones, with a warning
    if the sampling changes.

    Args:
        model: Its name on the server.
        base_url: Such as "http://localhost:8000/v1". By default the client's own.
        api_key: By default OPENAI_API_KEY, unless an `Endpoint` for another server is using that.
            "" is no key.
        timeout: In seconds, for each try.
        retries: After a timeout, a rate limit or a server's error, with growing pauses.
        workers: How many requests are open at once.
        cache: A file that keeps every reply. Without it they are kept in memory.
        extra_body: Further fields of each request, such as {"reasoning_effort": "low"}.
        thinking_tokens: What is added to each reply's limit. By default nothing, until a reply is
            cut off while it thinks: that one is asked again, and from then on 8,192 are added.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 120.0,
        retries: int = 3,
        workers: int = 4,
        cache: str | os.PathLike[str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        thinking_tokens: int | None = None,
    ) -> None:
        client = _connected(base_url, api_key, timeout, retries)
        self._model = ServedModel(client, model, extra_body or {})
        self._workers = whole_number(workers, "workers", least=1)
        self._first_failures: dict[tuple[str, int | None], Missing] = {}
        self._no_logprobs: Missing | None = None
        self._room = (
            None if thinking_tokens is None else whole_number(thinking_tokens, "thinking_tokens")
        )
        identity = [model, client.address(), *filter(None, [dict(extra_body or {})])]
        super().__init__(model, identity, cache or ":memory:")

    def write_whole(self, prompts: list[Prompt], max_new_tokens: int) -> list[Any]:
        """As `write`, but of a reply that is cut off only a first line with a number is kept."""
        work = functools.partial(self._write, whole=True)
        return self._cached("_write", work, prompts, max_new_tokens, 0.0)

    def _choose(self, prompts: list[Prompt], choices: list[str]) -> Results:
        options = {"max_tokens": 1, "temperature": 1.0, "logprobs": True, "top_logprobs": 20}
        return self._each(prompts, options, functools.partial(_shares, choices))

    def _write(
        self, prompts: list[Prompt], max_new_tokens: int, temperature: float, whole: bool = False
    ) -> Results:
        options = {"max_tokens": max_new_tokens, "temperature": temperature}
        return self._each(prompts, options, functools.partial(_text, whole))

    def _each(
        self, prompts: list[Prompt], options: dict[str, Any], read: Callable[[Any], Any]
    ) -> Results:
        send = functools.partial(self._one, options=options, read=read)
        return ({place: result} for place, result in as_finished(send, prompts, self._workers))

    def _one(self, prompt: Prompt, options: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        if self._no_logprobs and "logprobs" in options:
            return self._no_logprobs
        room = self._room
        limit = {"max_tokens": options["max_tokens"] + (room or 0)}
        try:
            result = self._model.ask(_messages(prompt), options | limit, with_first_choice)
        except OptionRefused as error:
            if not error.option.endswith("logprobs"):
                raise
            self._no_logprobs = Missing(f"{_NO_LOGPROBS.reason}: {error.refusal.reason}")
            return self._no_logprobs
        if isinstance(result, Failure):  # they are counted by reason, so one speaks for its kind
            kind = result.kind, result.status
            return self._first_failures.setdefault(kind, Missing(result.reason))
        reply, choice = result
        if room is None and choice.finish_reason == "length" and _was_thinking(reply, choice):
            self._room = _ROOM_TO_THINK
            return self._one(prompt, options, read)
        return read(choice)
