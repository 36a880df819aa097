"""
Records a transformers model's `generate` calls.

`generate` has no callbacks, so a few of its methods are shadowed on the model instance while a
recording is open. `_get_logits_processor` and `_get_stopping_criteria` are private, and the only
places that show the raw logits, the resolved generation config and the last token.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self, Unpack

from torch import Tensor

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking import check_options
from stepdiv.core.tracking.callbacks import CallbackThread, OnStep, SharedCallback
from stepdiv.core.tracking.rules import parse_rule
from stepdiv.core.tracking.tracker import Tracker, TrackerOptions
from stepdiv.hosts.generation import Generation, tracker_for
from stepdiv.hosts.hooks import Call, WatchedCriteria, refuse

_OPEN = "_stepdiv_recording"
_PAGED = 'continuous batching (generate_batch, or cache_implementation="paged")'


class _Thread(threading.local):
    """Streamers are usually fed by a `generate` on another thread, and there may be several."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.depth = 0


class Recording:
    """
    What `record` returns.

    Attributes:
        traces: One for each sequence, in order. Each `generate` adds its own as it returns.
    """

    def __init__(
        self, model: Any, new_tracker: Callable[..., Tracker], on_step: OnStep | None = None
    ) -> None:
        if not hasattr(model, "_get_logits_processor"):
            raise TypeError(
                "model must be a transformers model that can generate, "
                f"got {type(model).__name__}; for a pipeline, pass its .model"
            )
        # Wrappers such as PEFT's and torch.compile's hand `generate` on to the model inside.
        self._model = getattr(model._prepare_generation_config, "__self__", model)
        self._new_tracker = new_tracker
        self._thread = _Thread()
        self._idle = threading.Condition()
        self._running = 0
        self._callback = None if on_step is None else CallbackThread(on_step)
        self._begun = 0
        """How many sequences have a trace, or are on their way to one."""
        self.traces: list[Trace] = []

    def __enter__(self) -> Self:
        own = vars(self._model)
        if _OPEN in own:
            raise RuntimeError("this model is already being recorded; close that recording first")
        hooks: dict[str, Callable[..., Any]] = {
            "generate": self._generate,
            "generate_batch": self._generate_batch,
            "_get_logits_processor": self._logits_processors,
            "_get_stopping_criteria": self._stopping_criteria,
        }
        originals = {name: getattr(self._model, name) for name in hooks}
        self._shadowed = {name: own.get(name) for name in (*hooks, _OPEN)}
        for name, original in originals.items():
            own[name] = functools.wraps(original)(functools.partial(hooks[name], original))
        own[_OPEN] = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                # A streamer ends a moment before its thread's generate returns.
                with self._idle:
                    self._idle.wait_for(lambda: self._running == 0)
                self._collect()
        finally:
            own = vars(self._model)
            for name, before in self._shadowed.items():
                if before is None:
                    del own[name]
                else:
                    own[name] = before
            if self._callback is not None and (kind is None or issubclass(kind, Exception)):
                self._callback.wait()
        if self._callback is not None and kind is None:
            self._callback.raise_error("they are in the recording's traces")

    def _begin(self, input_ids: Tensor, end_ids: list[int]) -> Generation:
        with self._idle:
            first_row, self._begun = self._begun, self._begun + len(input_ids)
        on_step = None if self._callback is None else SharedCallback(self._callback, first_row)
        return Generation(
            self._new_tracker(input_ids, eos_token_id=end_ids, on_step=on_step), input_ids
        )

    def _collect(self) -> list[Trace]:
        calls, self._thread.calls = self._thread.calls, []
        traces = [trace for call in calls for trace in call.finish()]
        self.traces.extend(traces)
        return traces

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("assistant_model") is not None:
            refuse("assisted decoding, which shows it the draft model's logits")
        if kwargs.get("cache_implementation") == "paged":
            refuse(_PAGED)
        if kwargs.get("custom_generate") is not None:
            refuse("custom_generate, whose decoding loop it does not know")
        thread = self._thread
        with self._idle:
            self._running += 1
        thread.depth += 1
        try:
            if thread.depth > 1:  # as in token healing, whose tokens are not returned
                return generate(*args, **kwargs)
            self._collect()
            output = generate(*args, **kwargs)
            if not self._collect():
                refuse(f"{type(self._model).__name__}.generate, which ran no loop of its own")
            return output
        finally:
            thread.depth -= 1
            if thread.depth == 0:
                thread.calls = []
            with self._idle:
                self._running -= 1
                if self._running == 0:
                    self._begun = len(self.traces)  # a call that raised left none
                self._idle.notify_all()

    def _generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(_PAGED)

    def _logits_processors(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        processors = build(*args, **kwargs)
        if self._thread.depth > 1:
            return processors
        arguments = inspect.signature(build).bind(*args, **kwargs).arguments
        mode = arguments["generation_config"].get_generation_mode().value
        if mode == "assisted_generation":
            refuse("prompt lookup or assisted decoding, which show it logits that are not used")
        if mode not in ("greedy_search", "sample"):
            refuse(f"{mode.replace('_', ' ')}, which reorders its rows")
        call = Call(self._model, self._begin, arguments)
        self._thread.calls.append(call)
        return type(processors)([call, *processors])

    def _stopping_criteria(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        criteria = build(*args, **kwargs)
        if self._thread.depth > 1 or not self._thread.calls:
            return criteria
        return WatchedCriteria(criteria, self._thread.calls[-1])


def record(
    model: Any, tokenizer: Any, *, on_step: OnStep | None = None, **options: Unpack[TrackerOptions]
) -> Recording:
    """
    Trace every sequence that `model` generates inside a `with` block.

        with stepdiv.record(model, tokenizer) as recording:
            model.generate(**inputs)
        traces = recording.traces

    The traces are of the raw logits, whatever the penalties and sampling settings, and what is
    generated does not change. Beam search, assisted decoding and paged caches raise a ValueError.

    Args:
        model: A transformers model.
        tokenizer: Its tokenizer.
        on_step: Called with each finished `Step`, in order, on another thread. The end of the
            `with` block waits for it, and raises its exception.
        **options: Those of `Tracker`. The end tokens come from the generation config.
    """
    if "eos_token_id" in options:
        raise TypeError("record() finds the end tokens by itself; pass eos_token_id to generate")
    parse_rule(options.get("steps", "line"))
    check_options(tokenizer, **options)  # a wrong option is reported here, not during generate
    return Recording(model, functools.partial(tracker_for, tokenizer, **options), on_step)
