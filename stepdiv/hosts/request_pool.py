"""Keeps several requests open at once, and loses no finished one when the work stops."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import TypeVar

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_GRACE, _POLL = 1.0, 0.05  # seconds


@contextmanager
def interrupt_deferred() -> Iterator[list[float]]:
    """A first Ctrl-C is raised only at the end. Until then its time is in the list."""
    times: list[float] = []
    usual = signal.default_int_handler
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not usual:
        yield times
        return

    def defer(*_: object) -> None:
        times.append(time.monotonic())
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield times
    finally:
        signal.signal(signal.SIGINT, usual)
    if times:
        raise KeyboardInterrupt


def as_finished(
    send: Callable[[Request], Reply], requests: Sequence[Request], workers: int
) -> Iterator[tuple[int, Reply]]:
    """
    Each request's place and reply. After an error no more are sent, and it is raised once the open
    ones have ended. After Ctrl-C they get a second.

    The threads are daemons. A ThreadPoolExecutor's would keep the process alive for as long as a
    slow request takes.
    """
    places, finished = iter(range(len(requests))), SimpleQueue[tuple[int, Reply] | None]()
    errors, abandoned = list[Exception](), threading.Event()

    def work() -> None:
        try:
            for place in places:
                if errors or interrupted or abandoned.is_set():
                    break
                finished.put((place, send(requests[place])))
        except Exception as error:
            errors.append(error)
        finally:
            finished.put(None)

    with interrupt_deferred() as interrupted:
        try:
            for _ in range(working := min(workers, len(requests))):
                threading.Thread(target=work, daemon=True).start()
            while working:
                try:
                    reply = finished.get(timeout=_POLL)
                except Empty:
                    if interrupted and time.monotonic() > interrupted[0] + _GRACE:
                        break
                    continue
                if reply is None:
                    working -= 1
                else:
                    yield reply
        finally:
            abandoned.set()
    if errors:
        raise errors[0]
