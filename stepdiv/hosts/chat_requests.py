"""What a request to a server says of its trace: the prompt, and how the reply was sampled."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from stepdiv.core.trace.request_settings import SAMPLING_OPTIONS, prompt_setting, sampling_setting

_SYSTEM = ("instructions", "system", "system_instruction", "systemInstruction")
_OPTIONS = (
    *("extra_body", "options", "config", "generation_config", "generationConfig"),
    *("parameters", "sampling_params"),
)
_SYSTEM_ROLES, _USER_ROLES = ("system", "developer"), ("user", "human")
_PROMPTS = ("messages", "prompt", "input", "contents")
# What is not listed counts as an option, so that one which is unknown here is checked too.
_NO_OPTIONS = {
    *(*_PROMPTS, "inputs", *_SYSTEM, *_OPTIONS, *SAMPLING_OPTIONS, "model"),
    # which draw is taken, and where it is cut off
    *("n", "candidate_count", "seed", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("max_new_tokens", "n_predict", "num_predict"),
    # how the reply is sent
    *("stream", "stream_options", "include", "logprobs", "top_logprobs", "response_logprobs"),
    *("n_probs", "top_n_tokens", "details", "echo", "return_logprob", "stepdiv"),
    # who asks, and how it is routed
    *("user", "safety_identifier", "metadata", "store", "service_tier", "id", "request_id"),
    *("custom_id", "timeout", "keep_alive", "url", "base_url", "api_base", "extra_query"),
}
_CREDENTIAL = re.compile(r"(?i)keys?$|token$|secret|passw|auth|header|cookie|credential")


def _flat(request: Mapping[str, Any]) -> dict[str, Any]:
    """With the options that Ollama, Gemini and OpenAI's client keep in objects of their own."""
    flat = dict(request.get("body") or request)
    for nested in [flat[name] for name in _OPTIONS if isinstance(flat.get(name), Mapping)]:
        flat |= {re.sub("(?=[A-Z])", "_", name).lower(): x for name, x in nested.items()}
    return flat


def prompt_of(request: Mapping[str, Any]) -> Any:
    """Its text or messages. A system prompt that it holds apart becomes the first message."""
    flat = _flat(request)
    prompt = next(filter(None, map(flat.get, _PROMPTS)), None)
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


def _options_of(request: Mapping[str, Any]) -> dict[str, str]:
    """A checksum of each of its other fields that may affect the reply. No value is kept."""
    options = {}
    for name, value in _flat(request).items():
        is_given = isinstance(value, int | float) or bool(value)
        if is_given and name not in _NO_OPTIONS and not _CREDENTIAL.search(name):
            options[name] = _checksum(value)[1:-1]
    return dict(sorted(options.items()))


def _earlier_turns(messages: Sequence[Mapping[str, Any]]) -> str | None:
    """Of those before the user's last message, such as worked examples."""
    turns = [message for message in messages if message.get("role") not in _SYSTEM_ROLES]
    last = max((i for i, turn in enumerate(turns) if turn.get("role") in _USER_ROLES), default=0)
    return prompt_setting(prompt_text(turns[:last])) if last else None


def settings_of(prompt: Any, request: Mapping[str, Any] | None) -> dict[str, Any]:
    """A prompt of plain text may be only the question, so it shows no system prompt."""
    settings: dict[str, Any] = {}
    if request is not None:
        settings["sampling"] = sampling_setting(_flat(request))
        settings["options"] = _options_of(request)
    if prompt and not isinstance(prompt, str):
        system = (message for message in prompt if message.get("role") in _SYSTEM_ROLES)
        settings["prompt"] = prompt_setting(*map(_text_of, system))
        settings["earlier_turns"] = _earlier_turns(prompt)
    elif request is not None and prompt_of(request):
        settings |= {"prompt": prompt_setting(), "earlier_turns": None}
    return settings
