"""
Shadows a few of a model's methods while any recording of it is open, and routes each call.

`generate` has no callbacks. `_get_logits_processor` and `_get_stopping_criteria` are private, and
the only places that show the raw logits, the resolved generation config and the last token.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from stepdiv.hosts.hooks import Call, refuse
from stepdiv.hosts.rescoring import RescoredCall

if TYPE_CHECKING:
    from stepdiv.hosts.recording import Claim, Recording

OWN: ContextVar[tuple["Recording", ...]] = ContextVar("stepdiv recordings", default=())
"""Those that this thread or task opened, or was handed with a copy of a context."""

_SHADOWS = "_stepdiv_shadows"
_AMBIGUOUS = (
    "Several open recordings could have started it. Give the thread this recording's own, as in "
    "Thread(target=recording.generate, kwargs=...)"
)
_lock = threading.RLock()


class _Thread(threading.local):
    depth = 0
    """How many of the shadowed entry points this thread is in."""
    claim: "Claim | None" = None
    given: Mapping[str, Any] = {}
    """The keywords of the outermost."""
    call: Call | RescoredCall | None = None
    """The one whose stopping criteria are built next."""


class Shadows:
    def __init__(self, model: Any) -> None:
        self._model, self._thread = model, _Thread()
        self.recordings: list[Recording] = []
        self._shadowed = WeakKeyDictionary[Any, dict[str, Any]]()
        """Of the model and its managers, the attributes that each had of its own."""
        self._shadow(
            model,
            generate=self._generate,
            generate_batch=self._generate_batch,
            init_continuous_batching=self._new_manager,
            _get_logits_processor=self._logits_processors,
            _get_stopping_criteria=self._stopping_criteria,
        )
        # A model keeps no reference to a manager that is running, but the manager's thread does.
        for thread in threading.enumerate():
            owner: Any = getattr(vars(thread).get("_target"), "__self__", None)
            if type(owner).__name__ == "ContinuousBatchingManager" and owner.model is model:
                self._follow(owner)

    @staticmethod
    def open(model: Any, recording: "Recording") -> None:
        with _lock:
            if _SHADOWS not in vars(model):
                vars(model)[_SHADOWS] = Shadows(model)
            vars(model)[_SHADOWS].recordings.append(recording)

    @staticmethod
    def close(model: Any, recording: "Recording") -> None:
        with _lock:
            shadows = vars(model)[_SHADOWS]
            shadows.recordings.remove(recording)
            if not shadows.recordings:
                del vars(model)[_SHADOWS]
                for owner, attributes in shadows._shadowed.items():
                    for name, before in attributes.items():
                        if before is None:
                            del vars(owner)[name]
                        else:
                            vars(owner)[name] = before

    def _shadow(self, owner: Any, **hooks: Callable[..., Any]) -> None:
        names = [name for name in hooks if hasattr(owner, name)]
        self._shadowed[owner] = {name: vars(owner).get(name) for name in names}
        for name in names:
            original = getattr(owner, name)
            vars(owner)[name] = functools.wraps(original)(functools.partial(hooks[name], original))

    def _own(self) -> "Recording | None":
        return next((x for x in reversed(OWN.get()) if x in self.recordings), None)

    def _claim(self, streams: bool) -> "Claim | None":
        """With no recording of its own, a call is a guest of the only one that takes guests."""
        with _lock:
            if own := self._own():
                return own.claim()
            hosts = [recording for recording in self.recordings if recording.takes_guests]
            if len(hosts) == 1:
                return hosts[0].claim(guest=True, streams=streams)
            for recording in hosts:
                recording.missed = _AMBIGUOUS
            return None

    @contextmanager
    def _entered(self, given: Mapping[str, Any]) -> Iterator["Claim | None"]:
        """The claim of an outermost call. One inside it, as for a draft, is not returned."""
        thread, claim = self._thread, None
        if not thread.depth:
            claim = self._claim(streams=given.get("streamer") is not None)
            thread.claim, thread.given = claim, given
        thread.depth += 1
        try:
            yield claim
        finally:
            thread.depth -= 1
            if not thread.depth:
                thread.claim, thread.given, thread.call = None, {}, None
            if claim:
                claim.release()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cache_implementation") == "paged":  # which goes on to generate_batch
            return generate(*args, **kwargs)
        with self._entered(kwargs) as claim:
            if claim and kwargs.get("custom_generate") is not None:
                with claim.may_refuse():
                    refuse("custom_generate, whose decoding loop it does not know")
            output = generate(*args, **kwargs)
            if claim and not claim.refused:
                with claim.may_refuse():
                    if not claim.finish(output):
                        refuse(f"{type(self._model).__name__}.generate, which ran no loop itself")
            return output

    def _logits_processors(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        processors, thread = build(*args, **kwargs), self._thread
        arguments = inspect.signature(build).bind(*args, **kwargs).arguments
        claim, thread.call = thread.claim if thread.depth == 1 else None, None
        if arguments.get("input_ids_seq_length") is None:  # a manager's
            return processors
        if not thread.depth and (own := self._own()):  # a generate that was bound before the block
            claim = own.claim_unseen()
        if claim is None or claim.refused:
            return processors
        mode = arguments["generation_config"].get_generation_mode(
            thread.given.get("assistant_model")
        )
        if mode.value in ("greedy_search", "sample"):
            claim.calls.append(call := Call(self._model, claim.begin, arguments))
            thread.call = call
            return type(processors)([call, *processors])
        name = mode.value.replace("_", " ")
        if not thread.depth:
            refuse(f"{name} by a method that was bound before the block; call model.generate")
        with claim.may_refuse():
            claim.rescored = thread.call = RescoredCall(self._model, name, thread.given, arguments)
        return processors

    def _stopping_criteria(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        criteria, call, self._thread.call = build(*args, **kwargs), self._thread.call, None
        return criteria if call is None else call.watch(criteria)

    def _generate_batch(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._entered({}) as claim:
            outputs = generate(*args, **kwargs)
            if claim:
                claim.finish_batch(list(outputs))
            return outputs

    def _new_manager(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        manager = create(*args, **kwargs)
        with _lock:
            if self.recordings:
                self._follow(manager)
        return manager

    def _follow(self, manager: Any) -> None:
        if manager in self._shadowed:
            return

        def add_request(add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            claim, own = self._thread.claim, self._own()
            requests = claim.requests if claim else own.claim_requests() if own else None
            # Under the lock, or a quick result could be read before its request is known.
            with _lock:
                request_id = add(*args, **kwargs)
                if requests is not None and request_id is not None:
                    requests.add(manager, request_id, kwargs)
            return request_id

        def noted(output: Any) -> Any:
            if output is not None:
                with _lock:
                    holders = [self._thread.claim, *self.recordings]
                for holder in filter(None, holders):
                    holder.requests.note(manager, output)
            return output

        def get_result(get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return noted(get(*args, **kwargs))

        def register(register: Callable[..., Any], request_id: str, callback: Any) -> Any:
            return register(request_id, lambda output: callback(noted(output)))

        self._shadow(
            manager,
            add_request=add_request,
            get_result=get_result,
            register_result_handler=register,
        )
