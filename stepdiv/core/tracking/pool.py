"""One block of device memory for all the step distributions that a tracker keeps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# malloc maps a larger block by itself: its pages cost nothing until they are written, and they go
# back to the system when it is freed. So a CPU's pool starts large, and seldom has to be copied.
_LEAST_CPU_BYTES, _MOST_AT_FIRST, _PLACES_AT_FIRST = 33 << 20, 320 << 20, 512


def upload(indices: Any, device: torch.device) -> Tensor:
    """Integers on `device`. A CUDA device takes them from pinned memory, with no waiting."""
    on_host = torch.from_numpy(np.array(indices, np.int64))
    if device.type == "cuda":
        return on_host.pin_memory().to(device, non_blocking=True)
    return on_host if device.type == "cpu" else on_host.to(device)


class Pool:
    """
    Places for distributions, which are reused. Allocating each by itself fragments a CPU's heap,
    and a kernel can compare any number of them in one launch only if they share a tensor.

    Attributes:
        memory: float32 [size, classes, V]. Negative places count from its end.
        used: How many places, from 0 up, have ever been taken.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._shape, self._device = shape, device
        self.place_bytes = 4 * math.prod(shape)
        self.memory = self._allocate(0)
        self.size = self.used = 0
        self.free: list[int] = []

    def take(self) -> int:
        """A place, which may be written to after the next `fit`."""
        if self.free:
            return self.free.pop()
        self.used += 1
        return self.used - 1

    def fit(self, needed: int, most: int, written: int) -> None:
        """
        Have `needed` places, and keep the contents of the first `written`.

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
            larger[:written] = self.memory[:written]
        self.memory, self.size = larger, size

    def gather(self, source: Tensor, entries: Sequence[int], first_place: int) -> None:
        """Copy these entries of `source` to consecutive places, all of them negative."""
        room = self.memory[first_place:][: len(entries)]
        torch.index_select(source, 0, upload(entries, self._device), out=room)

    def scatter(self, source: Tensor, places: Mapping[int, int]) -> None:
        """Copy some entries of `source` to their places. The rest go to the first unused place."""
        everywhere = upload([places.get(i, self.used) for i in range(len(source))], self._device)
        # `source` may be the end of `memory`, and torch copies only between views that are apart.
        self.memory[: self.used + 1].index_copy_(0, everywhere, source)

    def totals(self, sums: Tensor) -> Tensor:
        return sums.sum(-1, keepdim=True)

    def _smallest(self) -> int:
        return 1

    def _allocate(self, size: int) -> Tensor:
        return torch.empty((size, *self._shape), dtype=torch.float32, device=self._device)


class CpuPool(Pool):
    """A CPU has no launches to save, and numpy copies row by row sooner than torch does at once."""

    def gather(self, source: Tensor, entries: Sequence[int], first_place: int) -> None:
        self._copy(source, dict(zip(entries, range(first_place, 0), strict=False)))

    def scatter(self, source: Tensor, places: Mapping[int, int]) -> None:
        self._copy(source, places)

    def totals(self, sums: Tensor) -> Tensor:
        # torch's threads would share a lone row, so its bits would depend on its neighbours.
        return torch.from_numpy(sums.numpy().sum(-1, keepdims=True))

    def _copy(self, source: Tensor, places: Mapping[int, int]) -> None:
        memory, rows = self.memory.numpy(), source.numpy()
        for entry, place in places.items():
            memory[place] = rows[entry]

    def _smallest(self) -> int:
        first = min(max(_PLACES_AT_FIRST * self.place_bytes, _LEAST_CPU_BYTES), _MOST_AT_FIRST)
        return first // self.place_bytes

    def _allocate(self, size: int) -> Tensor:
        # numpy asks for huge pages, which are several times quicker to write for the first time.
        return torch.from_numpy(np.empty((size, *self._shape), np.float32))
