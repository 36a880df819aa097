"""Prompts and chat templates: the text that a model is shown, and where its own words lie in it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]


def form_of(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, Sequence):
        for form, kind in (("ids", int | np.integer), ("steps", str), ("messages", Mapping)):
            if all(isinstance(item, kind) for item in value):
                return form
    return type(value).__name__


def render_chat(
    tokenizer: Any, messages: Messages, template: Mapping[str, Any], reply: bool = True
) -> str:
    """`template` are the chat template's options. With `reply`, it opens the assistant's turn."""
    import jinja2

    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template, so give text instead of messages")
    for message in messages:
        if "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise ValueError(f"a message needs a role and content, got the keys {list(message)}")
    filled = [{**message, "content": message.get("content") or ""} for message in messages]
    options = {"tokenize": False, "add_generation_prompt": reply, **template}
    try:
        return tokenizer.apply_chat_template(filled, **options)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses the messages: {error}") from None


def encode_prompt(tokenizer: Any, prompt: Any, template: Mapping[str, Any]) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    form = form_of(prompt)
    if form == "messages":
        return tokenizer.encode(render_chat(tokenizer, prompt, template), add_special_tokens=False)
    if form not in ("text", "ids"):
        raise TypeError(f"a prompt must be a string, chat messages or token ids, got {form}")
    ids = tokenizer.encode(prompt) if form == "text" else list(prompt)
    if not ids and tokenizer.bos_token_id is None:
        raise ValueError("the prompt is empty, so nothing predicts the first token")
    return ids or [tokenizer.bos_token_id]


def assistant_spans(
    tokenizer: Any, prompt: Any, response: Messages, template: Mapping[str, Any]
) -> tuple[str, list[tuple[int, int]]]:
    """The conversation as text, and where each turn of the assistant in `response` lies in it."""
    history = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if form_of(history) != "messages":
        raise TypeError("with messages as the response, the prompt must be text or messages")
    messages = [*history, *response]
    turns = [i for i, each in enumerate(response, len(history)) if each.get("role") == "assistant"]
    if not turns:
        raise ValueError("the response has no message whose role is 'assistant'")

    def render(some: Messages, reply: bool = False) -> str:
        return render_chat(tokenizer, some, template, reply)

    whole, mark = render(messages), "\0words\0"
    marked = render([*messages[: turns[0]], {"role": "assistant", "content": mark}])
    closing = marked.partition(mark)[2]  # what the template writes after an assistant's words
    spans = []
    for turn in turns:
        before, through = render(messages[:turn], reply=True), render(messages[: turn + 1])
        end = len(through.removesuffix(closing))
        if not whole.startswith(through):  # some templates write the latest turn differently
            end = whole.find(closing, len(before)) if closing else -1
        if not whole.startswith(before) or end < len(before):
            raise ValueError(
                "the chat template rewrites earlier turns, so the assistant's tokens cannot be "
                "found; score each turn by itself, and use stepdiv.join"
            )
        spans.append((len(before), end))
    return whole, spans
