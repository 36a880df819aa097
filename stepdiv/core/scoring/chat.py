"""Prompts and chat templates: the text and the tokens that a model is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepdiv.core.answers.markers import find_thinking
from stepdiv.core.scoring.encoding import encode
from stepdiv.core.tracking.thinking import left_open, markers_of
from stepdiv.core.tracking.vocabulary import is_mistrals, template_of, vocabulary_of

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]

MARK = "Qzx7wordsQzx7"
"""Stands for a message's text, to see where a template puts it."""


def form_of(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, Sequence):
        for form, kind in (("ids", int | np.integer), ("steps", str), ("messages", Mapping)):
            if all(isinstance(item, kind) for item in value):
                return form
    return type(value).__name__


def is_chat_model(tokenizer: Any) -> bool:
    return bool(template_of(tokenizer)) or is_mistrals(tokenizer)


def content_of(message: Mapping[str, Any]) -> Any:
    """Its text, also where that is a list of parts. A list with an image stays as it is."""
    content: Any = message.get("content") or ""
    if form_of(content) == "messages" and all(part.get("type") == "text" for part in content):
        return "".join(part["text"] for part in content)
    return content


def _apply(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    if not is_mistrals(tokenizer):
        return tokenizer.apply_chat_template(messages, **{"tokenize": False, **options})
    last = messages[-1]["role"] == "assistant"
    ids = tokenizer.apply_chat_template(
        messages, **options, continue_final_message=last, return_dict=False
    )
    text = "".join(map(vocabulary_of(tokenizer).spelled, ids))
    return text.encode(errors="surrogateescape").decode()


def _shows(tokenizer: Any, content: Any, options: Mapping[str, Any]) -> bool:
    """Whether the template writes out content of this form, in which the text is `MARK`."""
    import jinja2

    messages = [{"role": role, "content": content} for role in ("user", "assistant")]
    try:
        text = _apply(tokenizer, messages, {**options, "add_generation_prompt": False})
    except (jinja2.TemplateError, TypeError):
        return False
    return text.count(MARK) > 1


def render_chat(
    tokenizer: Any, messages: Messages, template: Mapping[str, Any], reply: bool = True
) -> str:
    """`template` are the chat template's options. With `reply`, it opens the assistant's turn."""
    import jinja2

    if not is_chat_model(tokenizer):
        raise ValueError("the tokenizer has no chat template, so give text instead of messages")
    for message in messages:
        if "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise ValueError(f"a message needs a role and content, got the keys {list(message)}")
    contents = list(map(content_of, messages))
    texts_only = all(isinstance(content, str) for content in contents)
    if not (texts_only and _shows(tokenizer, MARK, template)):
        if _shows(tokenizer, [{"type": "text", "text": MARK}], template):
            contents = [
                [{"type": "text", "text": x}] if isinstance(x, str) else x for x in contents
            ]
        elif any(form_of(content) == "messages" for content in contents):
            raise ValueError(
                "a message holds more than text, and the chat template takes only that"
            )
    filled = [{**message, "content": x} for message, x in zip(messages, contents, strict=True)]
    try:
        return _apply(tokenizer, filled, {"add_generation_prompt": reply, **template})
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses the messages: {error}") from None


def encode_chat(tokenizer: Any, text: str) -> list[int]:
    """The tokens of what a chat template wrote."""
    if is_mistrals(tokenizer):
        return encode(tokenizer, text).ids
    return tokenizer.encode(text, add_special_tokens=False)


def encode_prompt(tokenizer: Any, prompt: Any, template: Mapping[str, Any]) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    form, bos = form_of(prompt), tokenizer.bos_token_id
    if form == "messages":
        return encode_chat(tokenizer, render_chat(tokenizer, prompt, template))
    if form not in ("text", "ids"):
        raise TypeError(f"a prompt must be a string, chat messages or token ids, got {form}")
    ids = tokenizer.encode(prompt) if form == "text" else list(prompt)
    if form == "text" and bos is not None:
        bare = encode_chat(tokenizer, prompt)
        ids = bare if bare[:1] == [bos] else ids  # a template has written its special tokens
    if not ids and bos is None:
        raise ValueError("the prompt is empty, so nothing predicts the first token")
    return ids or [bos]


def skip_thinking(tokenizer: Any, prompt: str) -> str:
    """What to put after a rendered prompt, so that the model's next words are its answer."""
    forms = markers_of(tokenizer)
    if form := left_open(encode_chat(tokenizer, prompt), vocabulary_of(tokenizer), forms):
        return form.closing + "\n\n" * prompt.endswith("\n")
    answering = find_thinking(prompt, forms).answer_start == len(prompt)
    return "" if answering else forms[0].header
