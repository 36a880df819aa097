"""The few numbers a token that stay on the device until a trace is asked for."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.layout import RECORD_HEAD, RECORD_WORDS, STATS

Records = NDArray[Any]

_RECORDS_IN_PAGE = 8192


def record_type(extra_stats: Iterable[str] = ()) -> np.dtype[Any]:
    """What the kernel writes of a token, and then what came from the caller."""
    floats = (*STATS, "new_step", *extra_stats)
    return np.dtype([(name, "i4") for name in RECORD_HEAD] + [(name, "f4") for name in floats])


class TokenLog:
    """
    Attributes:
        page: int32 [records, RECORD_WORDS], which the kernel writes.
        extras: float32, the rest of each of those records.
        used: How many of them have been written. Whoever launches the kernel raises it.
    """

    def __init__(self, record: np.dtype[Any], device: torch.device) -> None:
        self._record, self._device = record, device
        self._full: list[tuple[Tensor, Tensor]] = []
        self._by_slot: dict[int, list[Records]] = defaultdict(list)
        self._start_page(_RECORDS_IN_PAGE)

    def _start_page(self, size: int) -> None:
        self.page_size, self.used = size, 0
        with torch.inference_mode(False):
            self.page = torch.empty((size, RECORD_WORDS), dtype=torch.int32, device=self._device)
            words = self._record.itemsize // 4 - RECORD_WORDS
            self.extras = self.page.new_zeros((size, words), dtype=torch.float32)

    def turn_page(self, size: int) -> None:
        """Go on to a page with room for at least this many records."""
        self._full.append((self.page[: self.used], self.extras[: self.used]))
        self._start_page(max(size, _RECORDS_IN_PAGE))

    def newest(self, size: int) -> Tensor:
        """The last launch's whole records, as int32 words."""
        some = slice(self.used - size, self.used)
        return torch.cat([self.page[some], self.extras[some].view(torch.int32)], 1)

    def column(self, name: str, size: int) -> Tensor:
        """One statistic of the last launch's records; NaN for a row that committed no token."""
        records, names = self.newest(size), self._record.names or ()
        values = records.view(torch.float32)[:, names.index(name)]
        return values.masked_fill(records[:, names.index("slot")] < 0, math.nan)

    def download(self) -> None:
        """Bring what has been written to the host. This waits for the device."""
        pages = [*self._full, (self.page[: self.used], self.extras[: self.used])]
        words, extras = map(torch.cat, zip(*pages, strict=True))
        records = torch.cat([words, extras.view(torch.int32)], 1).cpu().numpy()
        self._full, self.used = [], 0
        records = records.view(self._record)[:, 0]
        records = records[np.argsort(records["slot"], kind="stable")]
        slots, starts = np.unique(records["slot"], return_index=True)
        for slot, part in zip(slots.tolist(), np.split(records, starts[1:]), strict=False):
            if slot != -1:
                self._by_slot[slot].append(part.copy())

    def slots(self) -> set[int]:
        return set(self._by_slot)

    def peek(self, slot: int) -> Records:
        return np.concatenate(self._by_slot.get(slot) or [np.zeros(0, self._record)])

    def forget(self, slot: int) -> None:
        self._by_slot.pop(slot, None)
