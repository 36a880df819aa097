"""Changes to a model that other threads may be running."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

_lock = threading.RLock()
_users = Counter[Hashable]()
_open: dict[Hashable, ExitStack] = {}


@contextmanager
def _shared(key: Hashable, change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """The first thread to come makes the change, and the last to leave undoes it."""
    with _lock:
        if not _users[key]:
            (stack := ExitStack()).enter_context(change())
            _open[key] = stack
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _open.pop(key).close()


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    with _shared(id(model), lambda: _in_eval_mode(model)), torch.no_grad():
        yield


@contextmanager
def hooked(register: Callable[..., Any], hook: Callable[..., Any]) -> Iterator[None]:
    """A module's hook that acts on this thread's calls alone. Compiled code would skip it."""
    thread = threading.get_ident()
    with _lock:
        handle = register(lambda *given: hook(*given) if threading.get_ident() == thread else None)
    with handle, _shared("eager", lambda: torch.compiler.set_stance("force_eager")):
        yield
