"""Reads each server's shape of reply, whole or streamed, into choices."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stepdiv.hosts.chunks import Chunk, chunks_of
from stepdiv.hosts.failures import failure_of
from stepdiv.hosts.reply_choice import Choice, finish_reason_of

Choices = dict[int, Choice]

_SEVERAL = "these are several replies; pass one at a time"
_TEXTS = ("response", "content", "text", "completion")


def _of_openai(reply: Chunk, choices: Choices) -> None:
    for place, given in enumerate(reply["choices"] or ()):
        if given is None:
            continue
        choice = choices.setdefault(given.get("index", place) or 0, Choice())
        message = given.get("delta") or given.get("message") or {"content": given.get("text")}
        is_whole = "delta" not in given and "message" in given
        if (is_whole and choice.parts) or (choice.has_ended and message.get("content")):
            raise ValueError(_SEVERAL)
        choice.add_message(message)
        logprobs = given.get("logprobs") or {}
        for part in ("reasoning_content", "content", "refusal"):
            choice.add_entries(logprobs.get(part))
        if logprobs.get("tokens"):
            columns = (logprobs.get(name) for name in ("tokens", "token_logprobs", "top_logprobs"))
            choice.add_columns(*columns)
        reason = given.get("finish_reason")
        if "finish_reason" not in given and isinstance(given.get("stop_reason"), str):
            reason = given["stop_reason"]  # Inspect AI's name for it
        else:
            choice.drawn_first |= "stop_reason" in given and "text" not in given
        choice.may_echo |= "text" in given
        choice.ids += given.get("token_ids") or ()
        choice.exact = given.get("stepdiv") or choice.exact
        choice.finish(reason, goes_on=_goes_on(given) or choice.is_open, error=given.get("error"))
    if choices and (usage := reply.get("usage")):
        # The prompt's count may include a start token that is not listed, so it is the last resort.
        listed, written = (
            sum(len(c.tokens) for c in choices.values()),
            usage.get("completion_tokens"),
        )
        echoed = (listed - written) // len(choices) if written else usage.get("prompt_tokens")
        for choice in choices.values():
            choice.echoed = echoed


def _goes_on(choice: Chunk) -> bool:
    """A chunk of the completions API differs from a whole reply only by its null reason."""
    return "delta" in choice or ("text" in choice and not choice.get("finish_reason", True))


def _of_responses(reply: Chunk, choices: Choices) -> None:
    """OpenAI's Responses API. A stream's last event repeats the whole, with or without them."""
    option, event = 'include=["message.output_text.logprobs"]', reply.get("type")
    choice = choices.setdefault(0, Choice(option))
    if choice.has_ended and (event == "response.created" or "output" in reply):
        raise ValueError(_SEVERAL)
    if event == "response.output_text.delta":
        choice.add_text(reply["delta"])
        choice.add_entries(reply.get("logprobs"))
    elif event == "response.output_item.done" and reply["item"].get("type") == "function_call":
        choice.add_call(reply["item"])
    whole = reply if "output" in reply else reply.get("response") or {}
    repeated = Choice(option)
    for item in whole.get("output") or ():
        kind = item.get("type", "message")
        if kind == "function_call":
            repeated.add_call(item)
        elif kind == "reasoning":
            repeated.thoughts += [part["text"] for part in item.get("content") or ()]
        elif kind == "message":
            repeated.add_text(item.get("content"))
            for part in item.get("content") or ():
                repeated.add_entries(part.get("logprobs"))
    if repeated.tokens:
        choice = choices[0] = repeated
    choice.parts, choice.calls = repeated.parts or choice.parts, repeated.calls or choice.calls
    choice.thoughts, choice.exact = repeated.thoughts, whole.get("stepdiv") or choice.exact
    choice.model, choice.reply_id = whole.get("model") or choice.model, whole.get("id")
    reason = (whole.get("incomplete_details") or {}).get("reason") or whole.get("status")
    if event in ("response.completed", "response.failed"):
        reason = reason or event.removeprefix("response.")
    choice.finish(reason, goes_on=bool(event) or reason == "in_progress", error=whole.get("error"))


def _either(value: Chunk, name: str) -> Any:
    """Gemini's names are in camel case, and its SDK's are not."""
    first, *rest = name.split("_")
    return value.get(name) or value.get(first + "".join(map(str.title, rest)))


def _of_gemini(reply: Chunk, choices: Choices) -> None:
    def entry(given: Chunk) -> dict[str, Any]:  # a field that is 0 is left out
        token, logprob = given.get("token") or "", _either(given, "log_probability") or 0.0
        return {"token": token, "id": _either(given, "token_id"), "logprob": logprob}

    if blocked := _either(_either(reply, "prompt_feedback") or {}, "block_reason"):
        raise ValueError(f"the server blocked the prompt ({blocked}), so it has no reply")
    for place, given in enumerate(reply.get("candidates") or ()):
        new = Choice("response_logprobs=True (and logprobs=20)")
        choice = choices.setdefault(given.get("index") or place, new)
        choice.add_text((given.get("content") or {}).get("parts"))
        result = _either(given, "logprobs_result") or {}
        tops: Iterator[Chunk] = iter(_either(result, "top_candidates") or ())
        choice.add_entries(
            entry(chosen)
            | {"top_logprobs": map(entry, _either(next(tops, {}), "candidates") or ())}
            for chosen in _either(result, "chosen_candidates") or ()
        )
        choice.finish(_either(given, "finish_reason"), goes_on=True)
        choice.model = _either(reply, "model_version")
        choice.reply_id = _either(reply, "response_id")


def _of_sglang(reply: Chunk, choices: Choices) -> None:
    """Its own route. By default each chunk repeats all that came before."""

    def entry(given: list[Any]) -> dict[str, Any]:
        logprob, token_id, text = given
        if text is None:
            raise ValueError("its tokens are ids; ask for return_text_in_logprobs=True")
        return {"token": text, "id": token_id, "logprob": logprob}

    details, option = reply["meta_info"], "return_logprob=True, return_text_in_logprobs=True"
    ended = sum(choice.has_ended for choice in choices.values())  # samples come as a list
    choice = choices.setdefault(reply.get("index", ended), Choice(option))
    drawn, tops = (details.get(f"output_{name}_logprobs") or [] for name in ("token", "top"))
    known = 0
    if details.get("completion_tokens") == len(drawn):
        known, choice.parts = len(choice.tokens), []
    choice.add_text(reply.get("text"))
    choice.add_entries(
        entry(drawn[at]) | {"top_logprobs": map(entry, (tops and tops[at]) or ())}
        for at in range(known, len(drawn))
    )
    ending = details.get("finish_reason")
    ending = ending if isinstance(ending, Mapping) else {"type": ending}
    error = ending if ending.get("type") == "abort" else None
    choice.finish(ending.get("type"), goes_on="finish_reason" in details, error=error)
    choice.reply_id = details.get("id")


def _of_tgi(reply: Chunk, choices: Choices) -> None:
    """Its own route. A stream has a token in each chunk, and the text in the last."""
    choice = choices.setdefault(0, Choice("details=True (and top_n_tokens=5)"))
    if choice.has_ended:
        raise ValueError(_SEVERAL)
    details = reply.get("details") or {}
    drawn, tops = details.get("tokens") or (), iter(details.get("top_tokens") or ())
    if "token" in reply:
        drawn, tops = [reply["token"]], iter([reply.get("top_tokens")])
    choice.add_entries({**token, "top_logprobs": next(tops, None)} for token in drawn)
    choice.add_text(reply.get("generated_text"))
    choice.finish(details.get("finish_reason"), goes_on=reply.get("generated_text") is None)


def _of_langchain(reply: Chunk, choices: Choices) -> None:
    details = reply["response_metadata"] or {}
    choice = choices.setdefault(0, Choice("logprobs=True (and top_logprobs=20)"))
    if choice.has_ended and reply.get("content"):
        raise ValueError(_SEVERAL)
    calls = reply.get("tool_call_chunks") or reply.get("tool_calls")
    extras = reply.get("additional_kwargs") or {}
    thought = extras.get("reasoning_content")
    choice.add_message({"content": reply.get("content"), "tool_calls": calls, "thinking": thought})
    _add_entries(choice, details.get("logprobs"))
    reason = details.get("finish_reason") or details.get("done_reason")
    choice.finish(reason, goes_on=reply.get("type") == "AIMessageChunk")
    choice.model = choice.model or details.get("model_name")


def _add_entries(choice: Choice, logprobs: Any) -> None:
    """A list of them, or the object in which the chat API holds it."""
    choice.add_entries(logprobs.get("content") if isinstance(logprobs, Mapping) else logprobs)


def _of_one(reply: Chunk, choices: Choices) -> None:
    """llama.cpp's own route, Ollama's, LangChain's metadata, or plain columns."""
    native = "completion_probabilities" in reply or isinstance(reply.get("stop"), bool)
    option = "n_probs=20" if native else "logprobs=True (and top_logprobs=20)"
    choice = choices.setdefault(reply.get("index") or 0, Choice(option))
    logprobs = reply.get("logprobs", reply.get("token_logprobs"))
    columns = logprobs if isinstance(logprobs, Mapping) else {**reply, "token_logprobs": logprobs}
    if native:
        choice.add_entries(reply.get("completion_probabilities"))
    elif "tokens" in columns and isinstance(columns["tokens"], list) and logprobs is not None:
        choice.add_columns(*map(columns.get, ("tokens", "token_logprobs", "top_logprobs")))
    else:
        _add_entries(choice, logprobs)
    text = next((reply[name] for name in _TEXTS if isinstance(reply.get(name), str)), None)
    choice.add_message(reply.get("message") or {**reply, "content": text})
    reason = reply.get("finish_reason") or reply.get("done_reason") or reply.get("stop_type")
    choice.finish(reason, goes_on=reply.get("done", reply.get("stop")) is False)
    choice.model = choice.model or reply.get("model_name")


def _reader_of(chunk: Chunk) -> Callable[[Chunk, Choices], None] | None:
    listed = chunk.get("choices")  # which in a log may be a question's options
    if isinstance(listed, list) and all(x is None or isinstance(x, Mapping) for x in listed):
        return _of_openai if "tokens" not in chunk else _of_one
    if isinstance(chunk.get("output"), list) or str(chunk.get("type")).startswith("response."):
        return _of_responses
    for reader, names in (
        (_of_gemini, ("candidates", "promptFeedback", "usageMetadata")),
        (_of_sglang, ("meta_info",)),
        (_of_tgi, ("generated_text",)),
        (_of_langchain, ("response_metadata",)),
        (_of_one, ("completion_probabilities", "logprobs", "token_logprobs")),
    ):
        if any(name in chunk for name in names):
            return reader
    return _of_one if isinstance(chunk.get("done", chunk.get("stop")), bool) else None


def is_reply(value: object) -> bool:
    """Whether it has the shape of some server's reply, or of a chunk of one."""
    return isinstance(value, Mapping) and _reader_of(value) is not None


def open_choices(chunk: Chunk) -> dict[int, bool]:
    """By index, whether more chunks must follow for each choice that this one adds to."""
    reader = _reader_of(chunk)
    if reader is _of_openai:
        return {
            given.get("index") or 0: _goes_on(given) and not given.get("finish_reason")
            for given in filter(None, chunk["choices"])
        }
    if reader is _of_gemini:
        candidates = chunk.get("candidates") or ()
        return {c.get("index") or 0: not _either(c, "finish_reason") for c in candidates}
    if reader is _of_responses:
        status = (chunk.get("response") or {}).get("status")
        return {0: "output" not in chunk and finish_reason_of(status) is None}
    if reader is _of_sglang:
        return {chunk.get("index") or 0: not chunk["meta_info"].get("finish_reason", True)}
    if reader is _of_tgi:
        return {0: chunk["generated_text"] is None}
    return {0: chunk.get("done", chunk.get("stop")) is False}


def _unwrapped(chunk: Chunk) -> Chunk:
    """A line of a batch's output holds the reply or its error, and LangChain wraps a message."""
    inner = chunk.get("response")
    chunk = inner["body"] if isinstance(inner, Mapping) and inner.get("body") else chunk
    if chunk.get("type") == "chunk" and isinstance(chunk.get("chunk"), Mapping):
        chunk = chunk["chunk"]  # an event of OpenAI's chat.completions.stream
    for name in ("kwargs", "data"):
        if isinstance(chunk.get(name), Mapping) and "response_metadata" in chunk[name]:
            chunk = chunk[name]
    if error := chunk.get("error"):
        raise failure_of(error)
    if "error" in (chunk.get("type"), chunk.get("object")):
        raise failure_of(chunk)
    return chunk


def add_chunks(reply: object, choices: Choices) -> None:
    """Of a whole reply, or of some of a stream."""
    for chunk in map(_unwrapped, chunks_of(reply)):
        try:
            if reader := _reader_of(chunk):
                reader(chunk, choices)
            drafted = bool((chunk.get("timings") or {}).get("draft_n_accepted"))
        except (AttributeError, LookupError, TypeError, OverflowError) as error:
            raise ValueError(f"the reply is damaged or of an unknown shape ({error!r})") from None
        for choice in choices.values():
            choice.model = choice.model or chunk.get("model")
            choice.reply_id = choice.reply_id or chunk.get("id")
            choice.drafted |= drafted


def read_choices(reply: object) -> Choices:
    choices: Choices = {}
    add_chunks(reply, choices)
    return checked_choices(choices)


def checked_choices(choices: Choices) -> Choices:
    """By their index. It raises a `ServerFailure` if the server failed on all of them."""
    if not choices:
        raise ValueError(
            "this is not a server's reply: it has no choices, output or candidates, and no "
            "tokens and logprobs"
        )
    failures = [choice.failure for choice in choices.values() if choice.failure]
    if len(failures) == len(choices):
        raise failures[0]
    return dict(sorted(choices.items()))
