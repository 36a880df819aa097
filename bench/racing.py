"""Times contenders against each other: interleaved, on rotating inputs, and by their medians."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stepdiv.core.ops.samples import peaked_logits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU = DEVICE == "cuda"
BACKENDS = ["triton", "cuda"] if GPU else ["cpu"]
ROUNDS = 9

_BYTES_TO_ROTATE = 256e6  # several times the last cache of any processor or card measured so far
_SECONDS_A_TURN = 0.02

Call = Callable[[int], Any]
"""Does the work once, on the input of that number."""


def rotation(rows: int, width: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Inputs that together do not fit in a cache. They hold the same values at other addresses."""
    some = peaked_logits(min(rows, 64), width, device=DEVICE).to(dtype)
    logits = some.repeat(-(-rows // len(some)), 1)[:rows]
    return [logits.clone() for _ in range(max(1, round(_BYTES_TO_ROTATE / logits.nbytes)))]


def wait() -> None:
    if GPU:
        torch.cuda.synchronize()


class Contender:
    """A warmed-up call. One turn repeats it enough to be timed well, on the device and the host."""

    def __init__(self, call: Call, inputs: int, capturable: bool = True) -> None:
        self._call, self._numbers = call, itertools.cycle(range(inputs))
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
        started = time.perf_counter()
        self._run()
        self.host_seconds.append((time.perf_counter() - started) / self.calls)
        self.seconds.append(self._on_device() / self.calls if GPU else self.host_seconds[-1])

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
    """Work that is long, and waits for the device itself. The host's clock times it."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self.seconds: list[float] = []
        self.host_seconds = self.seconds

    def turn(self) -> None:
        started = time.perf_counter()
        self._work()
        self.seconds.append(time.perf_counter() - started)


def race(
    benchmark: Any, contenders: Mapping[str, Contender | Whole], rounds: int = ROUNDS
) -> dict[str, Any]:
    """pytest-benchmark times the first contender's turns, and the others go between them."""
    first, *others = contenders.values()

    def their_turns() -> None:
        for contender in others:
            contender.turn()

    benchmark.pedantic(first.turn, setup=their_turns, rounds=rounds)
    return {
        name: {
            "us": statistics.median(each.seconds) * 1e6,
            **({"host_us": statistics.median(each.host_seconds) * 1e6} if GPU else {}),
        }
        for name, each in contenders.items()
    }
