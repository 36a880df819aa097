"""What a request to a server says of its trace: the prompt, and how the reply was sampled."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from stepdiv.core.trace.request_settings import prompt_setting, sampling_setting

_SYSTEM = ("instructions", "system", "system_instruction", "systemInstruction")
_OPTIONS = ("extra_body", "options", "config", "generation_config", "generationConfig")


def _flat(request: Mapping[str, Any]) -> dict[str, Any]:
    """With the options that Ollama, Gemini and OpenAI's client keep in objects of their own."""
    flat = dict(request.get("body") or request)
    for nested in [flat[name] for name in _OPTIONS if isinstance(flat.get(name), Mapping)]:
        flat |= {re.sub("(?=[A-Z])", "_", name).lower(): x for name, x in nested.items()}
    return flat


def prompt_of(request: Mapping[str, Any]) -> Any:
    """Its text or messages. A system prompt that it holds apart becomes the first message."""
    flat = _flat(request)
    prompt = next(filter(None, map(flat.get, ("messages", "prompt", "input", "contents"))), None)
    system = next(filter(None, map(flat.get, _SYSTEM)), None)
    if not (system and isinstance(prompt, str | list)):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    content = system.get("parts") if isinstance(system, Mapping) else system
    return [{"role": "system", "content": content}, *messages]


def _checksum(value: object) -> str:
    return f"[{zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()):08x}]"


def _text_of(message: Mapping[str, Any]) -> str:
    """What is not text, such as an image or a tool call, is there as its checksum."""
    content = message.get("content", message.get("parts"))
    if content is None and "role" not in message:  # an item of the Responses API
        return _checksum(message)
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        if not isinstance(part, Mapping):
            texts.append(str(part))
        else:
            texts.append(str(part["text"] or "") if "text" in part else _checksum(part))
    attached = (message.get(name) for name in ("images", "tool_calls"))
    return "".join([*texts, *map(_checksum, filter(None, attached))])


def prompt_text(prompt: Any) -> str:
    """Of a string or of chat messages."""
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    if not isinstance(prompt, Sequence) or not all(isinstance(each, Mapping) for each in prompt):
        raise TypeError(f"prompt must be a string or chat messages, got {prompt!r:.60}")
    return "".join(f"{message.get('role')}: {_text_of(message)}\n" for message in prompt)


def settings_of(prompt: Any, request: Mapping[str, Any] | None) -> dict[str, Any]:
    """A prompt of plain text may be only the question, so it shows no system prompt."""
    settings: dict[str, Any] = {}
    if request is not None:
        settings["sampling"] = sampling_setting(_flat(request))
    if prompt and not isinstance(prompt, str):
        system = (message for message in prompt if message.get("role") in ("system", "developer"))
        settings["prompt"] = prompt_setting(*map(_text_of, system))
    elif request is not None and prompt_of(request):
        settings["prompt"] = prompt_setting()
    return settings
