"""Records a transformers model's `generate` calls."""

import asyncio
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, Unpack

from torch import Tensor

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking import check_options
from stepdiv.core.tracking.callbacks import (
    CallbackThread,
    OnStep,
    OnStop,
    SharedCallback,
    Step,
    refuse_stop,
    steps_of,
)
from stepdiv.core.tracking.rules import parse_rule
from stepdiv.core.tracking.tracker import TrackerOptions
from stepdiv.hosts.generation import Generation, tracker_for
from stepdiv.hosts.hooks import Call
from stepdiv.hosts.rescoring import ManagedRequests, RescoredCall, Returned, rescore
from stepdiv.hosts.shadowing import OWN, Shadows


def _caller() -> object:
    """This task, or else this thread."""
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.current_thread()


def _refuse_stop_after_rescoring() -> None:
    refuse_stop(
        "under beam search, assisted decoding, prompt lookup and continuous batching the steps "
        "come only when the sequence has ended. Use greedy search or sampling"
    )


def _refuse_stop_of_guest() -> None:
    refuse_stop(
        "the steps of a generate on another thread come only when the block ends. Call "
        "recording.generate on that thread"
    )


class Claim:
    """
    One call that a recording has taken. A guest is from a thread with no recording of its own.

    It may yet turn out to be another user's, so unless it `streams`, its steps wait for the end.
    """

    def __init__(self, recording: "Recording", guest: bool, streams: bool) -> None:
        self._recording, self.guest, self._waits = recording, guest, guest and not streams
        self.calls: list[Call] = []
        self.rescored: RescoredCall | None = None
        self.requests = ManagedRequests()
        self.refused = False

    @contextmanager
    def may_refuse(self) -> Iterator[None]:
        """A guest goes on unrecorded, and its refusal is raised when the recording ends."""
        try:
            yield
        except ValueError as error:
            if not self.guest:
                raise
            self.refused, self._recording.missed = True, str(error)

    def begin(self, input_ids: Tensor, end_ids: list[int]) -> Generation:
        recording, on_step = self._recording, self._on_step(len(input_ids))
        options = {"eos_token_id": end_ids, "on_step": on_step, **recording._options}
        return Generation(tracker_for(recording._tokenizer, input_ids, **options), input_ids)

    def finish(self, output: Any = None) -> bool:
        """Whether the call gave any sequence."""
        if self.rescored:
            self.add_rescored(self.rescored.returned(output))
            return True
        traces = [trace for call in self.calls for trace in call.finish()]
        self._add(traces)
        return bool(traces)

    def finish_batch(self, request_ids: Sequence[str]) -> None:
        returned = dict(self.requests.take())
        self.add_rescored([returned[name] for name in request_ids if name in returned])

    def add_rescored(self, sequences: Sequence[Returned]) -> None:
        recording = self._recording
        if sequences and self._wanted():
            traces = rescore(
                recording._wrapper, recording._tokenizer, sequences, recording._options
            )
            if on_step := self._on_step(len(traces)):
                for row, trace in enumerate(traces):
                    for step in steps_of(trace, row):
                        on_step(step, _refuse_stop_after_rescoring)
            self._add(traces)

    def release(self) -> None:
        recording = self._recording
        with recording._state:
            recording._running.remove(self)
            if not recording._running:
                recording._begun = len(recording.traces)  # a call that raised left none
            recording._state.notify_all()

    def _wanted(self) -> bool:
        return not self.guest or self._recording.takes_guests

    def _add(self, traces: list[Trace]) -> None:
        with self._recording._state:
            if self._wanted():
                self._recording.traces.extend(traces)

    def _on_step(self, rows: int) -> SharedCallback | None:
        recording = self._recording
        with recording._state:
            first_row = recording._begun
            recording._begun += rows if self._wanted() else 0
        if (callback := recording._callback) is None:
            return None

        def send(step: Step, on_stop: OnStop) -> None:
            with recording._state:
                if self._wanted() and self._waits:
                    recording._held_steps.append(step)
                elif self._wanted():
                    callback.send(step, lambda: on_stop() if self._wanted() else None)

        return SharedCallback(send, first_row)


class Recording:
    """
    What `record` returns.

    Attributes:
        traces: One for each sequence, in order. Each `generate` adds its own as it returns, and a
            continuous-batching manager's come when the block ends.
    """

    def __init__(
        self, model: Any, tokenizer: Any, options: Mapping[str, Any], on_step: OnStep | None = None
    ) -> None:
        if not hasattr(model, "_get_logits_processor"):
            raise TypeError(
                "model must be a transformers model that can generate, "
                f"got {type(model).__name__}; for a pipeline, pass its .model"
            )
        # Wrappers such as PEFT's and torch.compile's hand `generate` on to the model inside.
        self._model = getattr(model._prepare_generation_config, "__self__", model)
        self._wrapper, self._tokenizer, self._options = model, tokenizer, options
        self._callback = None if on_step is None else CallbackThread(on_step)
        self._state = threading.Condition()
        self._opener: object = None
        self._running: list[Claim] = []
        self._unseen: list[Claim] = []
        """Calls whose return could not be seen. They are finished before the next."""
        self._held_steps: list[Step] = []
        self._begun = self._earlier = 0
        """How many sequences have a trace or are on their way to one, and had at the opening."""
        self.requests = ManagedRequests()
        self.takes_guests, self.missed = False, ""
        """Why a call that may have been its guest was not recorded."""
        self.traces: list[Trace] = []

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, which belongs to this recording on whatever thread it runs."""
        if self._opener is None:
            raise RuntimeError("this recording is not open; call it inside its `with` block")
        before = OWN.set((*OWN.get(), self))
        try:
            return self._wrapper.generate(*args, **kwargs)
        finally:
            OWN.reset(before)

    def __enter__(self) -> Self:
        others = tuple(recording for recording in OWN.get() if recording._opener is not None)
        if self._opener or any(x._model is self._model and x._opener is _caller() for x in others):
            raise RuntimeError("this thread is already recording this model; close that first")
        self._opener, self._earlier = _caller(), len(self.traces)
        self.takes_guests, self.missed = True, ""
        OWN.set((*others, self))
        Shadows.open(self._model, self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                self._wait_for_other_threads()
                self._finish_the_rest()
        finally:
            self._opener = None
            OWN.set(tuple(recording for recording in OWN.get() if recording is not self))
            Shadows.close(self._model, self)
            if self._callback is not None and (kind is None or issubclass(kind, Exception)):
                held, self._held_steps = self._held_steps, []
                for step in held:
                    self._callback.send(step, _refuse_stop_of_guest)
                self._callback.wait()
        if self._callback is not None and kind is None:
            self._callback.raise_error("they are in the recording's traces")
        if kind is None and self.takes_guests and self.missed:
            raise RuntimeError(f"a generate on another thread was not recorded. {self.missed}")

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                await asyncio.to_thread(self._wait_for_other_threads)
        except asyncio.CancelledError:
            kind = asyncio.CancelledError
            raise
        finally:
            self.__exit__(kind)

    def _wait_for_other_threads(self) -> None:
        """A streamer's generate outlasts its stream, and by far if the reader leaves early."""
        with self._state:
            self._state.wait_for(lambda: not any(x._wanted() for x in self._running))
        if self._callback is not None:
            self._callback.wait()

    def claim(self, guest: bool = False, streams: bool = False) -> Claim:
        if not guest:
            self._send_guests_away()
            self._finish_unseen()
        with self._state:
            self._running.append(claim := Claim(self, guest, streams))
        return claim

    def claim_unseen(self) -> Claim:
        self._send_guests_away()
        self._unseen.append(claim := Claim(self, guest=False, streams=False))
        return claim

    def claim_requests(self) -> ManagedRequests:
        self._send_guests_away()
        return self.requests

    def _send_guests_away(self) -> None:
        """Once it has a call of its own, the other threads' calls were someone else's."""
        with self._state:
            if self.takes_guests:
                self.takes_guests, self._held_steps, self._begun = False, [], self._earlier
                del self.traces[self._earlier :]

    def _finish_unseen(self) -> None:
        unseen, self._unseen = self._unseen, []
        for claim in unseen:
            claim.finish()

    def _finish_the_rest(self) -> None:
        self._finish_unseen()
        sequences = [sequence for _, sequence in self.requests.take()]
        if sequences and "paged" in str(self._model.config._attn_implementation):
            raise RuntimeError(
                "the model's attention is paged while its manager runs, so the returned tokens "
                "cannot be scored; stop the manager inside the `with` block"
            )
        Claim(self, guest=False, streams=False).add_rescored(sequences)


def record(
    model: Any, tokenizer: Any, *, on_step: OnStep | None = None, **options: Unpack[TrackerOptions]
) -> Recording:
    """
    Trace every sequence that `model` generates inside a `with` block.

        with stepdiv.record(model, tokenizer) as recording:
            model.generate(**inputs)
        traces = recording.traces

    The traces are of the raw logits, whatever the penalties and sampling settings, and what is
    generated does not change. After beam search, assisted decoding, prompt lookup and continuous
    batching, they take one more forward pass. Several threads may each record the same model.
    The block's end waits for calls that are still running, so in a coroutine use `async with`.

    Args:
        model: A transformers model.
        tokenizer: Its tokenizer.
        on_step: Called with each finished `Step`, in order, on another thread. The end of the
            `with` block waits for it, and raises its exception. It ends the step's sequence by
            returning `stepdiv.STOP`.
        **options: Those of `Tracker`. The end tokens come from the generation config.
    """
    if "eos_token_id" in options:
        raise TypeError("record() finds the end tokens by itself; pass eos_token_id to generate")
    parse_rule(options.get("steps", "line"))
    check_options(tokenizer, **options)  # a wrong option is reported here, not during generate
    return Recording(model, tokenizer, options, on_step)
