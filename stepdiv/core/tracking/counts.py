"""Reads how many steps each row has closed, without making the device wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

PERIOD = 3
"""Launches between two readings on an accelerator."""


class CurrentCounts:
    """On the host, the counts can simply be looked at after every launch."""

    lag = 1
    """The most launches that can pass before a step that they closed is seen."""

    def watch(self, counts: Tensor) -> None:
        self._counts = counts.numpy()

    def poll(self) -> NDArray[Any] | None:
        return self._counts

    def reset(self) -> None:
        """Nothing is ever under way."""


class LateCounts:
    """Every PERIOD launches, starts a copy of the counts, and hands over the copy before it."""

    lag = 2 * PERIOD

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Drop the copy under way, which is out of date once a slot has been cleared."""
        self._view: NDArray[Any] | None = None
        self._copied: torch.Event | None = None
        self._launches = 0

    def watch(self, counts: Tensor) -> None:
        """From now on read these counts, which may be more. A copy under way stays good."""
        self._counts = counts
        with torch.inference_mode(False):
            self._copy = torch.zeros_like(counts, device="cpu", pin_memory=counts.is_cuda)
        self._next_view = self._copy.numpy()

    def poll(self) -> NDArray[Any] | None:
        self._launches += 1
        if self._launches % PERIOD:
            return None
        if self._copied is not None:
            self._copied.synchronize()
        counts = None if self._view is None else self._view.copy()
        self._copy.copy_(self._counts, non_blocking=True)
        self._view = self._next_view
        if not self._counts.is_cpu:
            self._copied = torch.accelerator.current_stream(self._counts.device).record_event()
        return counts


def reader_for(device: torch.device) -> type[CurrentCounts] | type[LateCounts]:
    return CurrentCounts if device.type == "cpu" else LateCounts
