"""Saving and loading traces."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepdiv.core.trace import container, folder, packing
from stepdiv.core.trace.trace import Trace

FORMAT_VERSION = 1
_BATCH = 200_000  # tokens


def as_traces(traces: Iterable[Trace], name: str = "traces") -> list[Trace]:
    if isinstance(traces, str) or not isinstance(traces, Iterable):
        raise TypeError(f"{name} must be a list of traces, got {type(traces).__name__}")
    listed = list(traces)
    for i, trace in enumerate(listed):
        if not isinstance(trace, Trace):
            raise TypeError(f"{name}[{i}] must be a Trace, got {type(trace).__name__}")
    return listed


def in_batches(traces: Iterable[Trace], name: str = "traces") -> Iterator[list[Trace]]:
    """Some hundreds at a time, so that a run need never be in memory whole."""
    if isinstance(traces, str) or not isinstance(traces, Iterable):
        raise TypeError(f"{name} must be a list of traces, got {type(traces).__name__}")
    batch, size = [], 0
    for i, trace in enumerate(traces):
        if not isinstance(trace, Trace):
            raise TypeError(f"{name}[{i}] must be a Trace, got {type(trace).__name__}")
        batch.append(trace)
        if (size := size + trace.n_tokens + 100) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield from filter(None, [batch])


def save(traces: Iterable[Trace] | Trace, path: str | os.PathLike[str]) -> None:
    """Write traces to one safetensors file. If this fails, what was at `path` is still there."""
    listed = as_traces([traces] if isinstance(traces, Trace) else traces)
    container.write(Path(path), "traces", FORMAT_VERSION, packing.pack(listed))


def load(path: str | os.PathLike[str]) -> list[Trace]:
    """Read a file that `save` wrote, or a run folder. A ValueError says if it is not whole."""
    if Path(path).is_dir():
        return list(scan(path))
    arrays = container.read(Path(path), "traces", FORMAT_VERSION)
    with container.interpreting(Path(path)):
        return packing.unpack(arrays)


class _Scan:
    def __init__(self, files: list[str]) -> None:
        self._files = files

    def __iter__(self) -> Iterator[Trace]:
        for file in self._files:
            yield from load(file)


def scan(path: str | os.PathLike[str]) -> Iterable[Trace]:
    """The traces that `load` gives, read a shard at a time. It can be looped over again."""
    if not Path(path).is_dir():
        return load(path)
    folder.read_manifest(Path(path))
    return _Scan(folder.shards(Path(path)))
