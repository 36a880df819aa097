"""A tracker's work on the device: launching its kernel, and collecting the steps that closed."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops import dispatch, layout
from stepdiv.core.ops.state import Batch, TrackerState
from stepdiv.core.tracking import counts
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.copies import Copies
from stepdiv.core.tracking.distributions import Position, StepDistributions, Table
from stepdiv.core.tracking.live import End, LiveSteps
from stepdiv.core.tracking.log import TokenLog
from stepdiv.core.tracking.pool import upload


class DeviceTracker:
    """
    Each slot adds up its steps in a small ring. A step stays there until two more have opened,
    since a last step of symbols joins the one before. A row opens at most one step a launch, so a
    ring two deeper than the lag of the counts is always emptied before it wraps around.

    For `on_step`, a step is taken sooner, as soon as the tokens' records show that it is final.
    """

    def __init__(
        self,
        config: TrackerConfig,
        logits: Tensor,
        live: LiveSteps | None,
        reader: counts.Reader | None = None,
    ) -> None:
        self.width, self.device, self.on_host = logits.shape[1], logits.device, logits.is_cpu
        k = min(config.k, self.width)
        self._backend = dispatch.choose_for_tracker(config.backend, logits, k)
        self._counts = reader or counts.reader_for(self.device)()
        tables, depth = config.tables(self.width, self.device), self._counts.lag + 2
        self._state = TrackerState(tables, depth, config.scale, k, self._backend.SLICED)
        self._distributions = StepDistributions(self._backend, config, self.width, self.device)
        self.log, self._live = TokenLog(config.record, self.device), live
        self.capacity = self._launches = 0
        self._collected = np.zeros(0, np.int32)
        """For each slot, how many steps have left the ring with two more open after them."""
        self._early: set[int] = set()
        """The slots whose next step has left it too."""
        self._closed: set[int] = set()
        """The slots whose last step has."""
        self._records, self._record = Copies[int](), config.record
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
            self._records.start(log.newest(size), self.capacity)
            self._report(self._live, wait=False)
        if opened is not None:
            self._distributions.warn_once()

    def settle(self, slots: Sequence[int]) -> None:
        """Commit what these slots have pending, and bring the log to the host."""
        if self._backend.SLICED and slots:
            self.launch(len(slots), None, None, upload(slots, self.device))
        self._collect(self._step_counts().cpu().numpy())
        self._distributions.flush()
        self.log.download()
        if self._live is not None:
            self._report(self._live, wait=True)
        self._distributions.warn_once()

    def end_live_steps(self, slots: Sequence[int]) -> None:
        """Report what is left of settled slots, which then take no more tokens."""
        if self._live is not None:
            self._live.end(slots)
            self._report(self._live, wait=True)
            if closed := [slot for slot in slots if slot in self._closed]:
                states = self._state.fields[layout.RULE_STATE]
                states.index_fill_(1, upload(closed, self.device), layout.ENDED)

    def compare_final(self, final: Mapping[int, int]) -> None:
        """Compare now each slot's first so many steps, which no token can join."""
        final = {slot: steps for slot, steps in final.items() if slot not in self._closed}
        self._collect_slots(final)
        early = {x for x, steps in final.items() if self._collected[x] < steps} - self._early
        self._add([(slot, final[slot] - 1) for slot in sorted(early)], Position.NEXT_TO_LAST)
        self._early |= early
        self._distributions.flush()

    def csd_so_far(self, slot: int) -> bytearray:
        """Of the steps that have been compared. This waits for the device."""
        self._distributions.download()
        return self._distributions.csd(slot)

    def divergences(self, ends: Mapping[int, End]) -> list[tuple[Table, Table | None]]:
        """The CSD and SFC of settled slots."""
        self._close(ends)
        return self._distributions.finish(list(ends))

    def clear(self, slots: Sequence[int]) -> None:
        """Free settled slots."""
        for slot in slots:
            self.log.forget(slot)
        self._distributions.forget(slots)
        self._early.difference_update(slots)
        self._closed.difference_update(slots)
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
        slots = (newest - self._collected[: len(newest)] > 1).nonzero()[0].tolist()
        self._collect_slots({slot: newest.item(slot) for slot in slots if slot not in self._closed})

    def _collect_slots(self, newest: Mapping[int, int]) -> None:
        """Take from the ring all but the two newest steps, given these slots' newest."""
        steps: list[tuple[int, int]] = []
        for slot, step in newest.items():
            if (start := self._collected.item(slot)) < (stop := step - 1):
                if slot in self._early:
                    self._early.remove(slot)
                    self._distributions.count(slot)
                    start += 1
                steps += [(slot, step) for step in range(start, stop)]
                self._collected[slot] = stop
        self._add(steps, Position.EARLIER)

    def _close(self, ends: Mapping[int, End]) -> None:
        """Take the last steps from the ring. Nothing joins a step that has left it."""
        ends = {slot: end for slot, end in ends.items() if slot not in self._closed}
        self._collect_slots({slot: end.last_step for slot, end in ends.items()})
        joining = {slot for slot, end in ends.items() if end.joins} - self._early
        last = {slot: end.last_step - (slot in joining) for slot, end in ends.items()}
        if joining:
            to = upload(self._entries([(slot, last[slot]) for slot in joining]), self.device)
            source = self._entries([(slot, last[slot] + 1) for slot in joining])
            self._ring.index_add_(0, to, self._ring[upload(source, self.device)])
        taken = joining | self._early
        before = [(slot, step - 1) for slot, step in last.items() if step and slot not in taken]
        self._add(before, Position.NEXT_TO_LAST)
        self._add(list(last.items()), Position.LAST)
        self._closed.update(ends)

    def _report(self, live: LiveSteps, wait: bool) -> None:
        """Read the records that have come, compare the steps that are final, and deliver."""
        for words, slots in self._records.arrived(wait):
            live.read(words.view(self._record)[:, 0], slots)
        final, ends = live.take_progress()
        if final or ends:
            self._close(ends)
            self.compare_final(final)
        if wait:
            self._distributions.download()
        else:
            self._distributions.fetch()
        live.deliver(self._distributions.csd)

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
