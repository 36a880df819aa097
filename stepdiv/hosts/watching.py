"""Passes a server's stream on unchanged, and traces it on the way."""

import inspect
import warnings
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.callbacks import STOP, OnStep, Step, end_as_stopped
from stepdiv.core.tracking.classes import TokenClasses
from stepdiv.core.tracking.rules import Steps
from stepdiv.hosts.chunks import is_document
from stepdiv.hosts.completions import Reading
from stepdiv.hosts.replies import Choices, add_chunks, checked_choices
from stepdiv.hosts.streamed_steps import StreamedSteps

Item = TypeVar("Item")

_NEEDS_ASYNC = "an async on_step can be awaited only in `async for`, over an async stream"


class _Options(TypedDict, total=False):
    steps: Steps
    prompt: str | Sequence[Mapping[str, Any]] | None
    token_classes: TokenClasses
    thinking: Sequence[str] | None
    request: Mapping[str, Any] | None


class _Watched(Generic[Item]):
    """What `for` and `async for` share: all but waiting for the stream and for the callback."""

    def __init__(self, stream: Any, on_step: OnStep | None, reading: Reading, size: int) -> None:
        self._stream, self._on_step, self._reading, self._size = stream, on_step, reading, size
        self._iterator: Any = None
        self._choices: Choices = {}
        self._followers: dict[int, StreamedSteps] = {}
        self._steps, self._chunks = deque[Step](), deque[Item]()
        """What has been read, and has not yet reached the callback or the caller."""
        self._stops: dict[int, int] = {}
        """For each choice, the first step at which the callback returned STOP."""
        self._fault: Exception | None = None
        self._traces: list[Trace] | None = None
        self._has_chunks = self._ended = self._stopped = False

    @property
    def traces(self) -> list[Trace]:
        """What `from_completion` gives, or raises, for the chunks that have come."""
        if self._fault is not None:
            raise self._fault
        if self._ended and not self._has_chunks:
            return []
        if self._traces is None:
            if not (self._choices or self._ended):
                raise RuntimeError("no choice has come yet; iterate over what watch returned")
            self._traces = self._reading.traces(checked_choices(self._choices))
            for trace in self._traces if self._stopped else ():
                if trace.finish_reason == "interrupted" and trace.sample in self._stops:
                    end_as_stopped(trace, self._stops[trace.sample])
        return self._traces

    def _read(self, chunk: Item) -> None:
        """A chunk that cannot be read is passed on all the same, and `traces` says why."""
        self._chunks.append(chunk)
        self._traces, self._has_chunks = None, True
        if self._fault is None:
            try:
                add_chunks(chunk, self._choices)
                for index, choice in self._choices.items() if self._on_step else ():
                    self._steps += self._follower(index).news(choice)
            except (TypeError, ValueError) as error:
                self._fault = error

    def _follower(self, index: int) -> StreamedSteps:
        if index not in self._followers:
            self._followers[index] = StreamedSteps(self._reading, index)
        return self._followers[index]

    def _end(self, by_itself: bool = False) -> None:
        """No more chunks will be read, so every choice has its last step."""
        was_open, self._ended = not self._ended, True
        if not was_open or self._on_step is None or not (by_itself or self._choices):
            return
        try:
            if self._fault is not None:
                raise self._fault
            choices = checked_choices(self._choices)
        except (TypeError, ValueError) as error:
            warnings.warn(f"on_step could not follow the stream: {error}", stacklevel=4)
            return
        for index, choice in choices.items():
            try:
                self._steps += self._follower(index).rest(choice)
            except ValueError as error:
                if by_itself:
                    warnings.warn(f"on_step could not follow choice {index}: {error}", stacklevel=4)

    def _ends_stream(self, step: Any, result: object) -> bool:
        """Given what the callback returned, whether no choice is left that anyone wants."""
        if result is STOP and not step.last:
            self._stops.setdefault(step.row, step.index)
        if self._ended or not self._stops or len(self._choices) < self._size:
            return False
        open_choices = {index for index, choice in self._choices.items() if not choice.has_ended}
        if open_choices and open_choices <= self._stops.keys():
            self._stopped, self._traces = True, None
            self._end()
        return self._stopped


class WatchedStream(_Watched[Item]):
    """What `watch` returns for a stream that is read with `for`."""

    def __iter__(self) -> Iterator[Item]:
        return self

    def __next__(self) -> Item:
        if not (self._chunks or self._ended):
            if self._iterator is None:
                self._iterator = iter(self._stream)
            try:
                chunk = next(self._iterator)
            except StopIteration:
                self._end(by_itself=True)
            except Exception:
                self.close()
                raise
            else:
                self._read(chunk)
        self._deliver()
        if not self._chunks:
            raise StopIteration
        return self._chunks.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            self._on_step = None
        self.close()

    def close(self) -> None:
        """Close the stream, and give `on_step` the steps that are left."""
        self._close_stream()
        self._end()
        self._deliver()

    def _close_stream(self) -> None:
        if hasattr(self._stream, "close"):
            self._stream.close()

    def _deliver(self) -> None:
        while self._steps and self._on_step is not None:
            result = self._on_step(step := self._steps.popleft())
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(_NEEDS_ASYNC)
            if self._ends_stream(step, result):
                self._close_stream()


class AsyncWatchedStream(_Watched[Item]):
    """What `watch` returns for a stream that is read with `async for`."""

    def __aiter__(self) -> AsyncIterator[Item]:
        return self

    async def __anext__(self) -> Item:
        if not (self._chunks or self._ended):
            if self._iterator is None:
                self._iterator = aiter(self._stream)
            try:
                chunk = await anext(self._iterator)
            except StopAsyncIteration:
                self._end(by_itself=True)
            except Exception:
                await self.aclose()
                raise
            else:
                self._read(chunk)
        await self._deliver_async()
        if not self._chunks:
            raise StopAsyncIteration
        return self._chunks.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            self._on_step = None
        await self.aclose()

    async def aclose(self) -> None:
        """Close the stream, and give `on_step` the steps that are left."""
        await self._close_stream_async()
        self._end()
        await self._deliver_async()

    async def close(self) -> None:
        """The name that OpenAI's async streams have for `aclose`."""
        await self.aclose()

    async def _close_stream_async(self) -> None:
        close = getattr(self._stream, "aclose", None) or getattr(self._stream, "close", None)
        if close is not None and inspect.isawaitable(closing := close()):
            await closing

    async def _deliver_async(self) -> None:
        while self._steps and self._on_step is not None:
            result = self._on_step(step := self._steps.popleft())
            if self._ends_stream(step, await result if inspect.iscoroutine(result) else result):
                await self._close_stream_async()


class _EitherWatchedStream(WatchedStream[Item], AsyncWatchedStream[Item]):  # type: ignore[misc]
    """For a stream that can be read in both ways."""


@overload
def watch(
    stream: AsyncIterable[Item], on_step: OnStep | None = None, **options: Unpack[_Options]
) -> AsyncWatchedStream[Item]: ...
@overload
def watch(
    stream: Iterable[Item], on_step: OnStep | None = None, **options: Unpack[_Options]
) -> WatchedStream[Item]: ...
def watch(
    stream: Any,
    on_step: OnStep | None = None,
    *,
    steps: Steps = "line",
    prompt: str | Sequence[Mapping[str, Any]] | None = None,
    token_classes: TokenClasses = (),
    thinking: Sequence[str] | None = None,
    request: Mapping[str, Any] | None = None,
) -> Any:
    """
    Pass a server's chunks on unchanged as they come, and make their traces.

        with stepdiv.watch(stream) as watched:
            for chunk in watched:
                ...
        traces = watched.traces

    An async stream takes `async with` and `async for`. The end of the block closes the stream, as
    does `close()`. `traces` is what `from_completion` gives for the chunks that have come, so a
    stream that broke or was left early gives traces that are "interrupted", or none if no chunk
    came. A task that is cancelled gives `on_step` no more steps.

    Args:
        stream: The chunks of one reply, in any form that `from_completion` takes.
        on_step: Called with each finished `Step`, whose `row` is its choice's index, before the
            chunk that finishes it is passed on. With an async stream it may be async. Its exception
            comes out of the loop, which can then go on. Once it has returned `stepdiv.STOP` for
            every choice that is still open, the stream is closed and the loop ends.
        steps: As for `from_completion`, and so are the other options.
    """
    is_sync, is_async = isinstance(stream, Iterable), isinstance(stream, AsyncIterable)
    if inspect.isawaitable(stream) and not is_async:
        raise TypeError("watch needs the stream itself; await the request first")
    if is_document(stream) or not (is_sync or is_async):
        raise TypeError(
            f"watch needs a stream of chunks, got a {type(stream).__name__}. Ask for one with "
            "stream=True, or give a whole reply to stepdiv.from_completion"
        )
    if on_step is not None and not callable(on_step):
        raise TypeError(f"on_step must be a function that takes a step, got {on_step!r}")
    if inspect.iscoroutinefunction(on_step) and not is_async:
        raise TypeError(_NEEDS_ASYNC)
    reading = Reading.of(steps, prompt, token_classes, thinking, request)
    size = (request or {}).get("n") or 1
    if is_sync and is_async:
        return _EitherWatchedStream(stream, on_step, reading, size)
    return (WatchedStream if is_sync else AsyncWatchedStream)(stream, on_step, reading, size)
