"""A log's lines, with those that are chunks of one stream gathered into one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepdiv.hosts import is_reply, open_choices
from stepdiv.toolkit.files.table_rows import Row
from stepdiv.toolkit.files.text_files import (
    read_json,
    read_log,
)

_OF_ONE_REPLY = ("choices", "candidates", "output", "response", "tokens", "logprobs", "details")


@dataclass
class _Stream:
    place: str
    chunks: list[dict[str, Any]] = field(default_factory=list)
    is_open: dict[int, bool] = field(default_factory=dict)
    """For each choice."""
    fault: str | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.is_open) and not any(self.is_open.values())

    def row(self) -> Row:
        """What a logger added to the chunks, such as the question, is the first one's."""
        return Row(self.place, self.chunks[0] | {"chunks": self.chunks}, self.fault)


def _choices_of(chunk: dict[str, Any]) -> dict[int, bool] | None:
    try:
        return open_choices(chunk) if is_reply(chunk) else None
    except (AttributeError, TypeError):  # reading it as a reply will say what is wrong
        return None


def _gathered(rows: Iterable[Row]) -> Iterator[Row]:
    """Streams that have ids may be interleaved."""
    streams: dict[str, _Stream] = {}
    for row in rows:
        chunk, choices = row.values, _choices_of(row.values)
        name = str(chunk.get("id") or chunk.get("responseId") or "")
        if str(chunk.get("type")).startswith("response."):
            name = ""
        stream = streams.get(name)
        starts_anew = chunk.get("type") == "response.created" or (
            stream and any(stream.is_open.get(index) is False for index in choices or ())
        )
        for other in [key for key, x in streams.items() if x.has_ended and key != name]:
            yield streams.pop(other).row()
        if stream and starts_anew:
            yield streams.pop(name).row()
            stream = None
        if row.fault:
            for waiting in streams.values():
                if not waiting.has_ended:
                    waiting.fault = f"its stream may go on in {row.place}, which cannot be read"
        fails = (
            stream and not stream.has_ended and (chunk.get("error") or chunk.get("type") == "error")
        )
        if stream and fails:
            stream.chunks.append(chunk)
            yield streams.pop(name).row()
        elif choices is not None and (stream or any(choices.values())):
            stream = streams.setdefault(name, _Stream(row.place))
            stream.chunks.append(chunk)
            stream.is_open |= choices
        elif not (choices == {} and chunk.get("object") == "chat.completion.chunk"):
            if stream and stream.has_ended:
                yield streams.pop(name).row()
            yield row
    yield from (stream.row() for stream in streams.values())


def read_replies(path: Path) -> Iterator[Row]:
    """A row for each reply. A bad line costs only itself, and any stream that it interrupts."""
    if path.suffix.lower() == ".json":
        return _gathered(read_json(path, _OF_ONE_REPLY))
    return _gathered(read_log(path))
