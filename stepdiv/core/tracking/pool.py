"""One block of device memory for all the step distributions that a tracker keeps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops.rows import Rows

# malloc maps a larger block by itself: its pages cost nothing until they are written, and they go
# back to the system when it is freed. So a CPU's pool starts large, and seldom has to be copied.
_LEAST_CPU_BYTES, _MOST_AT_FIRST, _PLACES_AT_FIRST = 33 << 20, 320 << 20, 512


def upload(indices: Any, device: torch.device) -> Tensor:
    """Integers on `device`. A CUDA device takes them from pinned memory, with no waiting."""
    on_host = torch.from_numpy(np.array(indices, np.int64))
    if device.type == "cuda":
        return on_host.pin_memory().to(device, non_blocking=True)
    return on_host if device.type == "cpu" else on_host.to(device)


def rows_at(memory: Tensor, places: Sequence[int]) -> Rows:
    """The row of each class at these places of a [places, classes, V] tensor."""
    classes = memory.shape[1]
    picks = [place * classes + c for place in places for c in range(classes)]
    return Rows(memory.flatten(0, 1), upload(picks, memory.device))


class Pool:
    """
    Places for distributions, which are reused. Allocating each by itself fragments a CPU's heap,
    and a kernel can compare any number of them in one launch only if they share a tensor.

    Attributes:
        memory: float32 [size, classes, V].
        used: How many places, from 0 up, have ever been taken.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._shape, self._device = shape, device
        self.place_bytes = 4 * math.prod(shape)
        self.memory = self._allocate(0)
        self.size = self.used = 0
        self.free: list[int] = []

    def take(self, count: int, most: int) -> list[int]:
        """So many places, where no more than `most` will ever be in use at once."""
        places = [self.free.pop() for _ in range(min(count, len(self.free)))]
        new = range(self.used, self.used + count - len(places))
        self.fit(new.stop, most)
        self.used = new.stop
        return [*places, *new]

    def fit(self, needed: int, most: int) -> None:
        """
        Have `needed` places, and keep the contents of those that were taken.

        The sizes are `most`, half of it, and so on. So the old block and its copy in the new one
        are together no larger than `most`.
        """
        if needed <= self.size:
            return
        size, least = most, max(needed, self._smallest())
        while size // 2 >= least:
            size //= 2
        with torch.inference_mode(False):
            larger = self._allocate(size)
            larger[: self.used] = self.memory[: self.used]
        self.memory, self.size = larger, size

    def _smallest(self) -> int:
        return 1

    def _allocate(self, size: int) -> Tensor:
        return torch.empty((size, *self._shape), dtype=torch.float32, device=self._device)


class CpuPool(Pool):
    def _smallest(self) -> int:
        first = min(max(_PLACES_AT_FIRST * self.place_bytes, _LEAST_CPU_BYTES), _MOST_AT_FIRST)
        return first // self.place_bytes

    def _allocate(self, size: int) -> Tensor:
        # numpy asks for huge pages, which are several times quicker to write for the first time.
        return torch.from_numpy(np.empty((size, *self._shape), np.float32))
