"""Hands finished steps to a user's callback, on a thread of its own."""

import enum
import inspect
import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, make_dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from stepdiv.core.ops.layout import STATS
from stepdiv.core.trace.trace import Trace, has_logits

_FROZEN: dict[str, Any] = {"frozen": True, "kw_only": True, "slots": True}
_PLACE = {"row": int, "index": int, "last": bool, "text": str, "start": int, "length": int}
_MEANS = [
    (name, float | None, None) if name == "top_k_confidence" else (name, float) for name in STATS
]
_Fields: Any = make_dataclass("_Fields", [*_PLACE.items(), *_MEANS], **_FROZEN)


@dataclass(frozen=True, kw_only=True, slots=True)
class Step(_Fields):
    """
    A finished step, as `on_step` is given it. Its fields equal those of the trace's `steps`.

    Attributes:
        row: Its sequence: a `Tracker`'s slot, or the place of its trace among a host's traces.
        index: Its place among that sequence's steps.
        last: Whether the sequence ends with it.
        text: Its text.
        start: Its first token's place among the generated tokens.
        length: How many tokens it has.
        entropy: The mean over its tokens, as for each other field of `TokenStats`.
            `top_k_confidence` is None if `confidence_k` is 0. A step of a server's
            log-probabilities has None for what they do not support, and also has `top_k_mass` and
            `top_k_entropy`.
        csd: The divergences from the step before, by their names in the trace's `csd`: so
            `step.csd["js"]` is `trace.csd["js"][step.index - 1]`. They are NaN for the first step.
        extra_stats: Only with that option: the mean of each of your statistics, by name.
    """

    csd: dict[str, float] = field(default_factory=dict, compare=False)

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class StepWithExtraStats(Step):
    extra_stats: dict[str, float] = field(hash=False)

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class StepOfLogprobs(Step):
    top_k_mass: float | None
    top_k_entropy: float | None

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...


_OF_LOGPROBS = (*STATS, "top_k_mass", "top_k_entropy")


class Stop(enum.Enum):
    """What `on_step` returns to end the step's sequence. Any other value is ignored."""

    STOP = enum.auto()

    def __repr__(self) -> str:
        return "stepdiv.STOP"


STOP = Stop.STOP

OnStep = Callable[[Step], object]
OnStop = Callable[[], None]
"""Called when `on_step` returns STOP. It raises if the step's sequence cannot be ended."""
Send = Callable[[Step, OnStop], None]


def refuse_stop(why: str) -> NoReturn:
    raise RuntimeError(f"on_step returned stepdiv.STOP, but {why}")


def end_as_stopped(trace: Trace, index: int) -> None:
    """Say that `on_step` ended this sequence at that step, unless it came to its end first."""
    if trace.finish_reason != "stop":
        trace.end("criterion")
        trace.meta["stopped_at_step"] = index


def make_step(means: dict[str, Any], extra_stats: Collection[str], **place: Any) -> Step:
    if extra_stats:
        means = means | {"extra_stats": {name: means[name] for name in extra_stats}}
    built_in = {name: mean for name, mean in means.items() if name not in extra_stats}
    return (StepWithExtraStats if extra_stats else Step)(**place, **built_in)


def steps_of(trace: Trace, row: int) -> Iterator[Step]:
    """What `on_step` would have been given, had it followed this trace."""
    extra_stats = trace.settings.get("extra_stats", ())
    names = [name for name in (*_OF_LOGPROBS, *extra_stats) if name in trace.steps]
    for i, text in enumerate(trace.steps["text"]):
        means = {name: trace.steps[name][i].item() for name in names}
        place = {name: trace.steps[name][i].item() for name in ("start", "length")}
        place |= {"row": row, "index": i, "last": i == trace.n_steps - 1, "text": text}
        csd = {name: values[i - 1].item() if i else math.nan for name, values in trace.csd.items()}
        if has_logits(trace):
            yield make_step(means, extra_stats, csd=csd, **place)
        else:
            yield StepOfLogprobs(**dict.fromkeys(_OF_LOGPROBS) | means, csd=csd, **place)


class CallbackThread:
    """One thread makes the calls, so they keep their order. It starts with the first of them."""

    def __init__(self, on_step: OnStep) -> None:
        if not callable(on_step) or inspect.iscoroutinefunction(on_step):
            raise TypeError(f"on_step must be a plain function that takes a step, got {on_step!r}")
        self._on_step = on_step
        self._thread = ThreadPoolExecutor(1, "stepdiv on_step")
        self._error: BaseException | None = None

    def send(self, step: Step, on_stop: OnStop) -> None:
        self._thread.submit(self._call, step, on_stop)

    def wait(self) -> None:
        """Return once every step that was sent has been handled."""
        self._thread.submit(int).result()

    def raise_error(self, advice: str, **kept: Any) -> None:
        """Raise the callback's first exception since this was last called, if it had one."""
        if (error := self._error) is not None:
            self._error = None
            vars(error).update(kept)
            error.add_note(f"This was raised by on_step. No trace is lost: {advice}.")
            raise error

    def _call(self, step: Any, on_stop: OnStop) -> None:
        try:
            if self._on_step(step) is STOP and not step.last:
                on_stop()
        except BaseException as error:
            if self._error is None:
                self._error = error


@dataclass(frozen=True)
class SharedCallback:
    """An `on_step` for one of several trackers that share a thread, which their host waits for."""

    send: Send
    first_row: int

    def __call__(self, step: Any, on_stop: OnStop) -> None:
        self.send(replace(step, row=self.first_row + step.row), on_stop)
