"""Times contenders against each other: interleaved, on rotating inputs, and by their medians."""

import contextlib
import itertools
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from sizes import DEVICE, GPU, TINY

from stepdiv.core.ops import peaked_logits

BACKENDS = ["triton", "cuda"] if GPU else ["cpu"]
ROUNDS = 9

# Several times the last cache of any processor or card measured so far.
_BYTES_TO_ROTATE = 1e5 if TINY else 256e6
_SECONDS_A_TURN = 0.002 if TINY else 0.02

Call = Callable[[int], Any]
"""Does the work once, on the input of that number."""


def rotation(rows: int, width: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Inputs that together do not fit in a cache. They hold the same values at other addresses."""
    some = peaked_logits(min(rows, 64), width, device=DEVICE).to(dtype)
    logits = some.repeat(-(-rows // len(some)), 1)[:rows]
    return [logits.clone() for _ in range(max(1, round(_BYTES_TO_ROTATE / logits.nbytes)))]


def rounds_for(rows: int) -> int:
    return ROUNDS if rows <= 64 else 3


def wait() -> None:
    if GPU:
        torch.cuda.synchronize()


class Contender:
    """
    A warmed-up call. One turn repeats it enough to be timed well, on the device and the host.

    Args:
        inputs: How many inputs there are to rotate.
        capturable: Whether a CUDA graph can hold the call.
        updates: How many of the things being timed one call does.
        facts: What to record beside the times, such as the error.
    """

    def __init__(
        self, call: Call, inputs: int, capturable: bool = True, updates: int = 1, **facts: Any
    ) -> None:
        self._call, self._numbers = call, itertools.cycle(range(inputs))
        self._updates, self.facts = updates, facts
        self.calls = 1
        wait()
        started = time.perf_counter()
        self._run()
        wait()
        self.calls = max(1, min(256, round(_SECONDS_A_TURN / (time.perf_counter() - started))))
        self._graph = None
        if GPU and capturable:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._run()
        self.seconds: list[float] = []
        self.host_seconds: list[float] = []

    def _run(self) -> None:
        for number in itertools.islice(self._numbers, self.calls):
            self._call(number)

    def turn(self) -> None:
        count = self.calls * self._updates
        wait()
        started = time.perf_counter()
        self._run()
        self.host_seconds.append((time.perf_counter() - started) / count)
        self.seconds.append(self._on_device() / count if GPU else self.host_seconds[-1])

    def _on_device(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if self._graph is None:
            return self._kernel_seconds()
        torch.cuda._sleep(2_000_000)  # so that the replay is queued before the clock starts
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def _kernel_seconds(self) -> float:
        """What a graph cannot hold is timed by the profiler: all its kernels and copies."""
        wait()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._run()
            wait()
        return sum(event.self_device_time_total for event in profile.key_averages()) / 1e6


class Whole:
    """Work that is long enough for the host's clock to time it, with a wait for the device."""

    def __init__(self, work: Callable[[], Any], **facts: Any) -> None:
        self._work, self.facts = work, facts
        self.seconds: list[float] = []
        self.host_seconds = self.seconds

    def turn(self) -> None:
        wait()
        started = time.perf_counter()
        self._work()
        wait()
        self.seconds.append(time.perf_counter() - started)


Entrant = Callable[[], Contender | Whole]
"""Imports, compiles, checks and warms up a contender. Any of those may fail."""


class Race:
    """
    One case. Our own times are saved before any peer starts, so that not even a peer that ends the
    process loses them. A contender that fails is named with its reason, and the others go on.
    """

    def __init__(
        self, benchmark: Any, save: Callable[[dict[str, Any]], None], peers_until: float
    ) -> None:
        self._benchmark, self._save, self._peers_until = benchmark, save, peers_until
        self._contenders: dict[str, Contender | Whole] = {}
        self._skipped: dict[str, str] = {}
        self._errors: dict[str, Exception] = {}

    def __call__(
        self,
        ours: Mapping[str, Entrant],
        theirs: Mapping[str, Entrant],
        rounds: int = ROUNDS,
        **case: Any,
    ) -> None:
        for name, entrant in ours.items():
            self._enter(name, entrant)
        self._round()
        waiting = dict.fromkeys(theirs, "the run ended before it was timed")
        self._save(case | {"contenders": self._times(), "skipped": self._skipped | waiting})

        for name, entrant in theirs.items():
            if time.time() > self._peers_until:
                self._skipped[name] = "the time budget left no room for it"
            else:
                self._enter(name, entrant)
        for contender in self._contenders.values():
            contender.seconds.clear()
            contender.host_seconds.clear()
        self._benchmark.pedantic(self._round, rounds=1 if TINY else rounds)
        # A peer's fault on a GPU fails every later call, ours too, and the first times then stand.
        if self._contenders.keys() & ours.keys():
            self._save(case | {"contenders": self._times(), "skipped": self._skipped})
        for name in ours:
            if name in self._errors:
                raise self._errors[name]

    def _enter(self, name: str, entrant: Entrant) -> None:
        with self._excusing(name):
            self._contenders[name] = entrant()

    def _round(self) -> None:
        for name, contender in list(self._contenders.items()):
            with self._excusing(name):
                contender.turn()

    @contextlib.contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._contenders.pop(name, None)
            self._skipped[name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            traceback.clear_frames(error.__traceback__)  # they may hold most of the memory
            self._errors[name] = error

    def _times(self) -> dict[str, Any]:
        return {
            name: {
                "us": statistics.median(each.seconds) * 1e6,
                **({"host_us": statistics.median(each.host_seconds) * 1e6} if GPU else {}),
                **each.facts,
            }
            for name, each in self._contenders.items()
        }
