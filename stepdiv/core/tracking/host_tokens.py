"""
A tracker for tokens that are already on the host, which never waits for the device.

Any other learns from the device which steps have closed, and so may make only a few launches ahead
of it. This one follows the step rule on the host too, and can take a burst of tokens at once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.layout import CHOSEN
from stepdiv.core.ops.state import Tables
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.pool import upload
from stepdiv.core.tracking.tracker import Tracker


class _HostCounts:
    """A `counts.Reader` that works the counts out from the kernel's own tables."""

    lag = 1

    def __init__(self, tables: Tables, slots: int) -> None:
        self._kinds, self._moves = tables.kinds.numpy() // 2, tables.moves.numpy()[:, CHOSEN]
        self._states, self._steps = np.zeros((2, slots), np.int32)

    def follow(self, tokens: Sequence[int], slots: Sequence[int]) -> None:
        moves = self._moves[self._kinds.take(tokens, mode="clip"), self._states[slots]]
        self._states[slots] = moves // 4
        self._steps[slots] += moves % 2

    def clear(self, slots: Sequence[int]) -> None:
        self._states[slots] = self._steps[slots] = 0

    def read(self) -> NDArray[np.int32]:
        return self._steps

    def watch(self, counts: Tensor) -> None:
        pass

    def reset(self) -> None:
        pass

    def launched(self) -> None:
        pass


class HostTokenTracker(Tracker):
    """Feed it with `add` alone. No token ends a sequence: its host says where each ends."""

    def __init__(self, tokenizer: Any, *, max_rows: int, **options: Any) -> None:
        super().__init__(tokenizer, max_rows=max_rows, eos_token_id=[], **options)

    def add(self, logits: Tensor, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """As `update`, with no row skipped."""
        self.update(logits, *upload([tokens, rows], logits.device))
        self._counts.follow(tokens, rows)

    def _start(self, logits: Tensor) -> DeviceTracker:
        config = self._config
        width = config.settings["width"] = logits.shape[1]
        self._counts = _HostCounts(config.tables(width, torch.device("cpu")), config.max_rows)
        return DeviceTracker(config, logits, None, self._counts)

    def _clear(self, device: DeviceTracker, slots: list[int]) -> None:
        super()._clear(device, slots)
        self._counts.clear(slots)
