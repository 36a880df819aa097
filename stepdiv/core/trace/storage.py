"""Saving and loading traces."""

import os
from collections.abc import Iterable
from pathlib import Path

from stepdiv.core.trace import container, folder, packing
from stepdiv.core.trace.trace import Trace

FORMAT_VERSION = 1


def as_traces(traces: Iterable[Trace], name: str = "traces") -> list[Trace]:
    if isinstance(traces, str) or not isinstance(traces, Iterable):
        raise TypeError(f"{name} must be a list of traces, got {type(traces).__name__}")
    listed = list(traces)
    for i, trace in enumerate(listed):
        if not isinstance(trace, Trace):
            raise TypeError(f"{name}[{i}] must be a Trace, got {type(trace).__name__}")
    return listed


def save(traces: Iterable[Trace] | Trace, path: str | os.PathLike[str]) -> None:
    """Write traces to one safetensors file. If this fails, what was at `path` is still there."""
    listed = as_traces([traces] if isinstance(traces, Trace) else traces)
    container.write(Path(path), "traces", FORMAT_VERSION, packing.pack(listed))


def load(path: str | os.PathLike[str]) -> list[Trace]:
    """Read a file that `save` wrote, or a run folder. A ValueError says if it is not whole."""
    if Path(path).is_dir():
        folder.read_manifest(Path(path))
        return [trace for shard in folder.shards(Path(path)) for trace in load(shard)]
    arrays = container.read(Path(path), "traces", FORMAT_VERSION)
    with container.interpreting(Path(path)):
        return packing.unpack(arrays)
