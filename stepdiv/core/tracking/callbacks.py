"""Hands finished steps to a user's callback, on a thread of its own."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    """
    A finished step, as `on_step` is given it. Its fields equal those of the trace's `steps`.

    Attributes:
        row: Its sequence: a `Tracker`'s slot, or the place of its trace among a host's traces.
        index: Its place among that sequence's steps.
        last: Whether the sequence ends with it.
        start: Its first token's place among the generated tokens.
        length: How many tokens it has.
        top_k_confidence: None if `confidence_k` is 0.
    """

    row: int
    index: int
    last: bool
    text: str
    start: int
    length: int
    logsumexp: float
    entropy: float
    varentropy: float
    self_certainty: float
    max_logprob: float
    margin: float
    logprob: float
    top_k_confidence: float | None = None


OnStep = Callable[[Step], object]


class CallbackThread:
    """One thread makes the calls, so they keep their order. It starts with the first of them."""

    def __init__(self, on_step: OnStep) -> None:
        if not callable(on_step) or inspect.iscoroutinefunction(on_step):
            raise TypeError(f"on_step must be a plain function that takes a step, got {on_step!r}")
        self._on_step = on_step
        self._thread = ThreadPoolExecutor(1, "stepdiv on_step")
        self._error: BaseException | None = None

    def send(self, step: Step, first_row: int = 0) -> None:
        self._thread.submit(self._call, replace(step, row=first_row + step.row))

    def wait(self) -> None:
        """Return once every step that was sent has been handled."""
        self._thread.submit(int).result()

    def raise_error(self, advice: str) -> None:
        """Raise the callback's first exception since this was last called, if it had one."""
        if (error := self._error) is not None:
            self._error = None
            error.add_note(f"This was raised by on_step. No trace is lost: {advice}.")
            raise error

    def _call(self, step: Step) -> None:
        try:
            self._on_step(step)
        except BaseException as error:
            if self._error is None:
                self._error = error
