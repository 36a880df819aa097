"""
Reads how many steps each row has closed.

A slot adds up its steps in a ring, which the host must empty before it wraps around. So the host
cannot run ahead of the device without limit: `lag` is the most launches that it may have made
since the counts that it last read.
"""

from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

PERIOD = 3
"""Launches between two readings on an accelerator."""


class Reader(Protocol):
    lag: int

    def watch(self, counts: Tensor) -> None: ...
    def reset(self) -> None: ...
    def read(self) -> NDArray[Any] | None: ...
    def launched(self) -> None: ...


class CurrentCounts:
    """On a CPU, the counts can simply be looked at."""

    lag = 1

    def watch(self, counts: Tensor) -> None:
        self._counts = counts.numpy()
        self.reset()

    def reset(self) -> None:
        self._seen = b""

    def read(self) -> NDArray[Any] | None:
        """Called before each launch. None if there is nothing new."""
        seen, self._seen = self._seen, self._counts.tobytes()
        return None if seen == self._seen else self._counts

    def launched(self) -> None:
        pass


class LateCounts:
    """
    Starts a copy of the counts after every PERIOD launches, and reads it PERIOD launches later.

    That is the tracker's only wait, and it returns at once unless the device is so far behind.
    """

    lag = 2 * PERIOD - 1

    def __init__(self) -> None:
        self.reset()

    def watch(self, counts: Tensor) -> None:
        """From now on read these counts, which may be more. A copy under way stays good."""
        self._counts = counts
        with torch.inference_mode(False):
            self._copy = torch.zeros_like(counts, device="cpu", pin_memory=counts.is_cuda)
        self._view = self._copy.numpy()

    def reset(self) -> None:
        """Drop the copy under way, which is out of date once a slot has been cleared."""
        self._arriving: NDArray[Any] | None = None
        self._copied: torch.Event | None = None
        self._launches = 0

    def read(self) -> NDArray[Any] | None:
        if (self._launches + 1) % PERIOD:
            return None
        if self._copied is not None:
            self._copied.synchronize()
        return self._arriving

    def launched(self) -> None:
        self._launches += 1
        if self._launches % PERIOD == 0:
            self._copy.copy_(self._counts, non_blocking=True)
            self._arriving = self._view
            if not self._counts.is_cpu:
                self._copied = torch.accelerator.current_stream(self._counts.device).record_event()


def reader_for(device: torch.device) -> type[CurrentCounts] | type[LateCounts]:
    return CurrentCounts if device.type == "cpu" else LateCounts
