"""A tracker's work on the device: launching its kernel, and collecting the steps that closed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops import dispatch, layout
from stepdiv.core.ops.state import Batch, TrackerState
from stepdiv.core.tracking import counts
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.distributions import Position, StepDistributions, Table
from stepdiv.core.tracking.live import LiveSteps
from stepdiv.core.tracking.log import TokenLog
from stepdiv.core.tracking.pool import upload


class DeviceTracker:
    """
    Each slot adds up its steps in a small ring. A step stays there until two more have opened,
    since a last step of symbols joins the one before. A row opens at most one step a launch, so a
    ring two deeper than the lag of the counts is always emptied before it wraps around.
    """

    def __init__(self, config: TrackerConfig, logits: Tensor, live: LiveSteps | None) -> None:
        self.width, self.device, self.on_host = logits.shape[1], logits.device, logits.is_cpu
        k = min(config.k, self.width)
        self._backend = dispatch.choose_for_tracker(config.backend, logits, k)
        self._counts = counts.reader_for(self.device)()
        tables, depth = config.tables(self.width, self.device), self._counts.lag + 2
        self._state = TrackerState(tables, depth, config.scale, k, self._backend.SLICED)
        self._distributions = StepDistributions(self._backend, config, self.width, self.device)
        self.log, self._live = TokenLog(config.record, self.device), live
        self.capacity = self._launches = 0
        self._collected = np.zeros(0, np.int32)
        """For each slot, how many steps have left the ring."""
        self._pending_extras: Tensor | None = None
        """The extras that go with `state.pending`. None until there have been any."""

    @property
    def nbytes(self) -> int:
        return self._state.sums.nbytes + self._state.pending.nbytes + self._distributions.nbytes

    def grow(self, rows: int) -> None:
        self.capacity = max(rows, self.capacity * 3 // 2)
        added = self.capacity - len(self._collected)
        self._state.grow(self.capacity + 1)
        self._collected = np.pad(self._collected, (0, added))
        self._counts.watch(self._step_counts())
        self._distributions.set_rows(self.capacity)
        with torch.inference_mode(False):
            self._ring = self._state.sums.flatten(0, 1)
            if self._pending_extras is not None:
                self._pending_extras = torch.nn.functional.pad(
                    self._pending_extras, (0, 0, 0, added)
                )

    def reserve_steps(self) -> None:
        self._distributions.reserve(self._ring)

    def launch(
        self,
        size: int,
        logits: Tensor | None,
        tokens: Tensor | None,
        rows: Tensor | None = None,
        flags: Tensor | None = None,
        late: bool = False,
        extras: Sequence[Tensor] = (),
    ) -> None:
        """The arguments are those of `Batch`. `extras` are the user's statistics of `logits`."""
        state, log = self._state, self.log
        opened = self._counts.read()
        if opened is not None:
            self._collect(opened)
        if log.used + size > log.page_size:
            log.turn_page(size)
        self._launches = launch = (self._launches + 1) % 2**30
        if logits is not None and logits.dtype is not state.dtype:
            state.hold(logits.dtype)
        batch = Batch(size, logits, tokens, rows, flags, log.page, log.used, launch, late)
        self._backend.advance(state, batch)
        opens_steps = flags is not None and flags.dtype is not torch.bool
        if extras or opens_steps or self._pending_extras is not None:
            self._log_extras(batch, extras)
        log.used += size
        self._counts.launched()
        if self._live is not None:
            self._live.follow(log.newest(size), self.capacity)
        if opened is not None:
            self._distributions.warn_once()

    def settle(self, slots: Sequence[int]) -> None:
        """Commit what these slots have pending, and bring the log to the host."""
        if self._backend.SLICED and slots:
            self.launch(len(slots), None, None, upload(slots, self.device))
        self._collect(self._step_counts().cpu().numpy())
        self._distributions.flush()
        self.log.download()
        self._distributions.warn_once()

    def end_live_steps(self, slots: Sequence[int]) -> None:
        if self._live is not None:
            self._live.end(slots)

    def divergences(
        self, slots: Sequence[int], last_steps: Sequence[int], joins: Sequence[bool]
    ) -> list[tuple[Table, Table | None]]:
        """The CSD and SFC of settled slots. Where `joins`, the last step ends the one before."""
        ends = list(zip(slots, last_steps, joins, strict=True))
        joining = [(slot, last) for slot, last, joins in ends if joins]
        if joining:
            before = [(slot, last - 1) for slot, last in joining]
            to, source = (upload(self._entries(x), self.device) for x in (before, joining))
            self._ring.index_add_(0, to, self._ring[source])
        before = [(slot, last - 1) for slot, last, joins in ends if last and not joins]
        self._add(before, Position.NEXT_TO_LAST)
        self._add([(slot, last - joins) for slot, last, joins in ends], Position.LAST)
        return self._distributions.finish(slots)

    def clear(self, slots: Sequence[int]) -> None:
        """Free settled slots."""
        for slot in slots:
            self.log.forget(slot)
        self._distributions.forget(slots)
        if self._live is not None:
            self._live.forget(slots)
        self._state.fields.index_fill_(2, upload(slots, self.device), 0)
        self._collected[list(slots)] = 0
        self._counts.reset()

    def _step_counts(self) -> Tensor:
        return self._state.fields[layout.STEP, 0, : self.capacity]

    def _entries(self, steps: list[tuple[int, int]]) -> list[int]:
        """Where each slot's step is in the ring."""
        depth = self._state.depth
        return [slot * depth + step % depth for slot, step in steps]

    def _add(self, steps: list[tuple[int, int]], position: Position) -> None:
        if steps:
            slots = [slot for slot, _ in steps]
            self._distributions.add(self._ring, self._entries(steps), slots, position)

    def _collect(self, newest: np.ndarray) -> None:
        """Take from the ring all but the two newest steps, given each slot's newest."""
        steps: list[tuple[int, int]] = []
        for slot in (newest - self._collected[: len(newest)] > 1).nonzero()[0].tolist():
            start, stop = self._collected.item(slot), newest.item(slot) - 1
            steps += [(slot, step) for step in range(start, stop)]
            self._collected[slot] = stop
        self._add(steps, Position.EARLIER)

    def _log_extras(self, batch: Batch, stats: Sequence[Tensor]) -> None:
        """Fill in the rest of the batch's records. Values wait for as long as their logits do."""
        logged = self.log.extras[batch.offset : batch.offset + batch.size]
        if self._pending_extras is None:
            with torch.inference_mode(False):
                self._pending_extras = logged.new_zeros((self.capacity + 1, logged.shape[1]))
        if batch.flags is None or batch.flags.dtype is torch.bool:
            new_step = logged.new_zeros(batch.size)
        else:
            new_step = (batch.flags & layout.OPENS_STEP).float()
        if not (batch.late or self._backend.SLICED):
            torch.stack([new_step, *stats], 1, out=logged)
            return
        # A skipped or stray row goes to the last slot, a spare.
        slots = slice(batch.size) if batch.rows is None else batch.rows.clamp(-1, self.capacity)
        logged.copy_(self._pending_extras[slots])
        if batch.late:
            logged[:, 0] += new_step  # which came with the token, and not with the logits
        if batch.logits is not None:
            self._pending_extras[slots] = torch.stack([new_step, *stats], 1)
