"""The few numbers a token that the kernels write on the device, until a trace is asked for."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.layout import RECORD_HEAD, RECORD_WORDS, STATS

RECORD = np.dtype([(name, "i4") for name in RECORD_HEAD] + [(name, "f4") for name in STATS])
Records = NDArray[Any]

_RECORDS_IN_PAGE = 8192


class TokenLog:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._full: list[Tensor] = []
        self._page = self._new_page(0)
        self._used = 0
        self._by_slot: dict[int, list[Records]] = defaultdict(list)

    def _new_page(self, size: int) -> Tensor:
        with torch.inference_mode(False):
            shape = (max(size, _RECORDS_IN_PAGE), RECORD_WORDS)
            return torch.empty(shape, dtype=torch.int32, device=self._device)

    def room(self, size: int) -> tuple[Tensor, int]:
        """A page and an offset for `size` records. They count once `written` has been called."""
        if self._used + size > self._page.shape[0]:
            self._full.append(self._page[: self._used])
            self._page, self._used = self._new_page(size), 0
        return self._page, self._used

    def written(self, size: int) -> None:
        self._used += size

    def download(self) -> None:
        """Bring what has been written to the host. This waits for the device."""
        records = torch.cat([*self._full, self._page[: self._used]]).cpu().numpy()
        self._full, self._used = [], 0
        records = records.view(RECORD)[:, 0]
        records = records[np.argsort(records["slot"], kind="stable")]
        slots, starts = np.unique(records["slot"], return_index=True)
        for slot, part in zip(slots.tolist(), np.split(records, starts[1:]), strict=False):
            if slot != -1:
                self._by_slot[slot].append(part.copy())

    def slots(self) -> set[int]:
        return set(self._by_slot)

    def peek(self, slot: int) -> Records:
        return np.concatenate(self._by_slot.get(slot) or [np.zeros(0, RECORD)])

    def forget(self, slot: int) -> None:
        self._by_slot.pop(slot, None)
