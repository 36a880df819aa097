"""A reply as its chunks, whether it came as an SDK's object, as JSON or as server-sent events."""

import json
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from typing import Any

Chunk = Mapping[str, Any]

_EVENT_FIELDS = ("event:", "id:", "retry:", ":")


class _Fields(Chunk):
    """A pydantic model, read in place. To dump a long reply would take gigabytes."""

    def __init__(self, model: Any) -> None:
        self._fields = vars(model) | (getattr(model, "__pydantic_extra__", None) or {})

    def __getitem__(self, name: str) -> Any:
        return _readable(self._fields[name])

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _is_model(value: object) -> bool:
    return hasattr(value, "__pydantic_fields_set__")


def is_document(value: object) -> bool:
    """Whether it is one reply or chunk, or their text, although it may be iterable."""
    return isinstance(value, str | bytes | Mapping) or _is_model(value)


def _readable(value: Any) -> Any:
    if isinstance(value, list) and value and _is_model(value[0]):
        return [_readable(item) for item in value]
    return _Fields(value) if _is_model(value) else value


def event_data(line: str) -> str:
    """The JSON in a line of a stream. It is empty where the line only frames the events."""
    data = line.removeprefix("data:").strip()
    return "" if data == "[DONE]" or data.startswith(_EVENT_FIELDS) else data


def _documents(text: str) -> Iterator[object]:
    if text.startswith(("{", "[")):
        document, end = json.JSONDecoder().raw_decode(text)
        yield document
        text = text[end:]
    for data in filter(None, map(event_data, text.split("\n"))):
        yield json.loads(data) if data[0] in "{[" else None


def chunks_of(reply: object) -> Iterator[Chunk]:
    if isinstance(reply, str | bytes):
        text = reply if isinstance(reply, str) else reply.decode()
        for document in _documents(text.removeprefix("\ufeff").strip()):
            yield from chunks_of(document)
    elif isinstance(reply, Mapping):
        yield reply
    elif _is_model(reply) or hasattr(reply, "response_metadata"):
        yield _Fields(reply)
    elif hasattr(reply, "model_dump"):
        yield reply.model_dump(warnings=False)
    elif isinstance(reply, Iterable):
        for chunk in reply:
            yield from chunks_of(chunk)
    elif isinstance(reply, AsyncIterable):
        raise TypeError(
            "an async stream cannot be read here. Use watched = stepdiv.watch(stream), go through "
            "that with `async for`, and then take watched.traces"
        )
    else:
        raise TypeError("a reply must be a dict, an SDK's object, JSON, or a stream of them")
