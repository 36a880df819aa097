"""A tracker's life on the device: launching its kernel, and collecting the steps that closed."""

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops import layout
from stepdiv.core.ops.dispatch import Backend
from stepdiv.core.ops.state import Batch, TrackerState
from stepdiv.core.tracking import counts
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.distributions import StepDistributions
from stepdiv.core.tracking.live import LiveSteps
from stepdiv.core.tracking.log import TokenLog


class DeviceTracker:
    """
    Each slot adds up its steps in a small ring. A row closes at most one step a launch, so a ring
    one deeper than the lag of the counts is always emptied before it wraps around.
    """

    def __init__(
        self,
        config: TrackerConfig,
        backend: Backend,
        width: int,
        device: torch.device,
        distributions: StepDistributions,
        live: LiveSteps | None,
    ) -> None:
        self.backend, self.width, self.device = backend, width, device
        self.distributions, self.log = distributions, TokenLog(device)
        self.live = live
        self.on_host = device.type == "cpu"
        self._counts = counts.reader_for(device)()
        tables, k = config.tables(width, device), min(config.k, width)
        self._state = TrackerState(tables, self._counts.lag + 1, config.scale, k, backend.SLICED)
        self._collected = np.zeros(0, np.int32)
        self._launches = 0
        self.capacity = 0

    @property
    def nbytes(self) -> int:
        return self._state.sums.nbytes + self._state.pending.nbytes + self.distributions.nbytes

    def reserve(self, rows: int) -> None:
        if rows <= self.capacity:
            return
        self.capacity = max(rows, self.capacity * 3 // 2)
        self._state.grow(self.capacity + 1)
        self._collected = np.pad(self._collected, (0, self.capacity - len(self._collected)))
        self._counts.watch(self._step_counts())

    def reserve_steps(self) -> None:
        with torch.inference_mode(False):
            self.distributions.reserve(self.capacity, like=self._state.sums[0, 0])

    def launch(
        self,
        size: int,
        logits: Tensor | None,
        tokens: Tensor | None,
        rows: Tensor | None,
        flags: Tensor | None,
        late: bool,
    ) -> None:
        records, offset = self.log.room(size)
        self._launches = (self._launches + 1) % 2**30
        batch = Batch(size, logits, tokens, rows, flags, records, offset, self._launches, late)
        if logits is not None:
            self._state.hold(logits.dtype)
        self.backend.advance(self._state, batch)
        self.log.written(size)
        if self.live is not None:
            self.live.follow(records[offset : offset + size], self.capacity)
        closed = self._counts.poll()
        if closed is not None:
            self._collect(closed)

    def settle(self, slots: list[int]) -> None:
        """Commit what these slots have pending, and bring the log to the host."""
        if self.backend.SLICED and slots:
            rows = torch.tensor(slots, device=self.device)
            self.launch(len(slots), None, None, rows, None, late=False)
        self._collect_now()
        self.log.download()

    def divergences(self, slot: int, last_step_joins: bool) -> tuple[Tensor, Tensor | None]:
        last = self._state.sums[slot, self._collected[slot] % self._state.depth]
        with torch.inference_mode(False):
            return self.distributions.finish(slot, last, last_step_joins)

    def clear(self, slots: list[int]) -> None:
        for slot in slots:
            self.log.forget(slot)
            self.distributions.forget(slot)
        if self.live is not None:
            self.live.forget(slots)
        self._state.fields[..., slots] = 0
        self._collected[slots] = 0
        self._counts.reset()

    def _step_counts(self) -> Tensor:
        return self._state.fields[layout.STEP, 0, : self.capacity]

    def _collect_now(self) -> None:
        self._collect(self._step_counts().cpu().numpy())

    def _collect(self, closed: np.ndarray) -> None:
        (slots,) = (closed > self._collected[: len(closed)]).nonzero()
        if not len(slots):
            return
        with torch.inference_mode(False):
            for slot in slots.tolist():
                for step in range(self._collected[slot], closed[slot]):
                    self.distributions.add(slot, self._state.sums[slot, step % self._state.depth])
                    self._collected[slot] += 1
        self.distributions.warn_once()
