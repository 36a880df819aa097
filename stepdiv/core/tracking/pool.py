"""One block of device memory for all the step distributions that a tracker keeps."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

# malloc maps a larger block by itself: its pages cost nothing until they are written, and they go
# back to the system when it is freed.
_OWN_MAPPING_BYTES = 33 << 20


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
        memory: float32 [places, classes, V]. Its end is the queue, whose places are negative.
        used: How many places, from 0 up, have ever been taken.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.memory = torch.empty((0, *shape), dtype=torch.float32, device=device)
        self.place_bytes = 4 * math.prod(shape)
        self.used = 0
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
        if needed <= len(self.memory):
            return
        if self.memory.is_cpu:
            needed = max(needed, min(most, -(-_OWN_MAPPING_BYTES // self.place_bytes)))
        size = most
        while size // 2 >= needed:
            size //= 2
        larger = self.memory.new_empty((size, *self.memory.shape[1:]))
        larger[:written] = self.memory[:written]
        self.memory = larger
