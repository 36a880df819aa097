"""
The distributions of closed steps, kept on the device, and the divergences between them.

Steps of all rows gather in a queue, and a full queue is handled with a fixed number of operations:
its sums become ln p, each is compared with the step before it, and those that a later comparison
needs are moved to the pool. The host only keeps account of which place holds which step.
"""

import enum
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.dispatch import Backend
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.rows import Rows
from stepdiv.core.tracking.pool import CpuPool, Pool, upload

Table = NDArray[np.float32]
"""Divergences, as [S − 1, classes, measures]."""

_CPU_CACHE_BYTES, _LONGEST_CPU_QUEUE = 2 << 20, 64
_NO_LIMIT_BYTES = 2.0**60


class Position(enum.Enum):
    """Where a step stands in its sequence. The last two do not count against the limit."""

    EARLIER = enum.auto()
    NEXT_TO_LAST = enum.auto()
    LAST = enum.auto()


@dataclass
class _Sequence:
    places: list[int] = field(default_factory=list)
    """Where its steps are. Without SFC, only the newest."""
    csd: bytearray = field(default_factory=bytearray)
    sfc: bytearray = field(default_factory=bytearray)
    """Without its last entry, which is CSD's too."""
    counted: int = 0
    """How many of its steps count against the limit."""
    over_limit: bool = False


def warn_of_limit(limit_mb: float, stacklevel: int) -> None:
    warnings.warn(
        f"The steps kept for SFC passed sfc_memory_mb={limit_mb:g}, so the longest "
        "sequences will have NaN for SFC and trace.sfc_missing set; everything else is "
        'whole. Raise sfc_memory_mb, take longer steps (steps="paragraph"), or pass '
        "sfc=False.",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


class StepDistributions:
    def __init__(
        self,
        backend: Backend,
        shape: tuple[int, int],
        device: torch.device,
        sfc: bool,
        limit_mb: float,
    ) -> None:
        self._backend, self._device, self._classes = backend, device, shape[0]
        self._sfc, self._limit_mb = sfc, limit_mb
        self._on_host = device.type == "cpu"
        self._pool = (CpuPool if self._on_host else Pool)(shape, device)
        self._limit = int(min(limit_mb * 1e6, _NO_LIMIT_BYTES) // self._pool.place_bytes)
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)
        self._queue: list[tuple[_Sequence, Position]] = []
        self._results: list[tuple[Tensor, list[bytearray]]] = []
        """Divergences that are still on the device, and the table that each pair belongs to."""
        self._queue_size = self._most_places = self._counted = 0
        self._limit_passed = self._warned = False

    @property
    def nbytes(self) -> int:
        return min(self._pool.size, self._pool.used + self._queue_size) * self._pool.place_bytes

    def set_rows(self, rows: int) -> None:
        self.flush()
        self._queue_size = rows
        if self._on_host:  # where a queue that stays in the cache is quicker than a longer one
            fitting = _CPU_CACHE_BYTES // self._pool.place_bytes
            self._queue_size = min(max(1, fitting), _LONGEST_CPU_QUEUE)
        # The limit counts neither a sequence's first step nor its next to last.
        kept = 2 * rows + self._limit if self._sfc else rows
        self._most_places = kept + 1 + self._queue_size

    def reserve(self) -> None:
        """Take all the memory, and run the kernels once. Whoever reserves warns of the limit."""
        self._pool.fit(self._most_places, self._most_places, self._pool.used)
        self._warned = True
        self._pool.memory[-1] = 0
        self._compare([-1], [-1])

    def add(
        self, ring: Tensor, entries: list[int], slots: Sequence[int], position: Position
    ) -> None:
        """Queue these entries of the ring, each the next step of its slot."""
        done = 0
        while done < len(entries):
            self._fit(self._pool.used)
            room = self._queue_size - len(self._queue)
            some = slice(done, done := done + room)
            self._pool.gather(ring, entries[some], -room)
            self._queue += [(self._sequences[slot], position) for slot in slots[some]]
            if len(self._queue) == self._queue_size:
                self.flush()

    def flush(self) -> None:
        """Handle the steps in the queue."""
        queue, self._queue = self._queue, []
        if not queue:
            return
        first = -self._queue_size
        steps = self._pool.memory[first:][: len(queue)]
        # A class with no token in the step gives NaN.
        steps.div_(self._pool.totals(steps)).clamp_(min=2.0**-126).log_()
        pairs = []
        for place, (sequence, position) in enumerate(queue, first):
            pairs += [(before, place, sequence.csd) for before in sequence.places[-1:]]
            if position is Position.LAST:
                pairs += [(before, place, sequence.sfc) for before in sequence.places[:-1]]
                self._release(sequence, keep=0)
            else:
                self._append(sequence, place, position)
        if pairs:
            p, q, tables = zip(*pairs, strict=True)
            self._results.append((self._compare(p, q), list(tables)))
        self._keep(steps, [sequence for sequence, _ in queue])
        if self._on_host:  # where small tensors that live long fragment the heap
            self._download()

    def finish(self, slots: Sequence[int]) -> list[tuple[Table, Table | None]]:
        """The CSD and SFC of slots whose last steps have been added. This waits for the device."""
        self.flush()
        self._download()
        found: list[tuple[Table, Table | None]] = []
        for sequence in (self._sequences.pop(slot, _Sequence()) for slot in slots):
            csd, sfc = (
                np.frombuffer(table, np.float32).reshape(-1, self._classes, len(MEASURES))
                for table in (sequence.csd, sequence.sfc)
            )
            whole = self._sfc and not sequence.over_limit
            found.append((csd, np.concatenate([sfc, csd[-1:]]) if whole else None))
        return found

    def forget(self, slots: Sequence[int]) -> None:
        self.flush()
        for slot in slots:
            if slot in self._sequences:
                self._release(self._sequences.pop(slot), keep=0)

    def warn_once(self) -> None:
        """Called when the bookkeeping is whole again, since a warning may be raised as an error."""
        if self._limit_passed and not self._warned:
            self._warned = True
            warn_of_limit(self._limit_mb, stacklevel=5)

    def _append(self, sequence: _Sequence, place: int, position: Position) -> None:
        sequence.places.append(place)
        if not self._sfc or sequence.over_limit:
            self._release(sequence, keep=1)
        elif position is Position.EARLIER and len(sequence.places) > 1:
            sequence.counted += 1
            self._counted += 1
            if self._counted > self._limit:
                longest = max(self._sequences.values(), key=lambda each: each.counted)
                longest.over_limit = self._limit_passed = True
                self._release(longest, keep=1)

    def _release(self, sequence: _Sequence, keep: int) -> None:
        """Give up all but the newest `keep` of its steps."""
        dropped = slice(len(sequence.places) - keep)
        self._pool.free += [place for place in sequence.places[dropped] if place >= 0]
        del sequence.places[dropped]
        self._counted -= sequence.counted
        sequence.counted = 0

    def _keep(self, steps: Tensor, sequences: list[_Sequence]) -> None:
        """Move to the pool those of the queue's steps that their sequences still hold."""
        written, moves = self._pool.used, {}
        for sequence in sequences:
            at = len(sequence.places)
            while (at := at - 1) >= 0 and (place := sequence.places[at]) < 0:
                sequence.places[at] = moves[place + self._queue_size] = self._pool.take()
        if moves:
            self._fit(written)
            self._pool.scatter(steps, moves)

    def _fit(self, written: int) -> None:
        """Have the places in use, a spare for the steps that nobody keeps, and the queue."""
        self._pool.fit(self._pool.used + 1 + self._queue_size, self._most_places, written)

    def _compare(self, p: Sequence[int], q: Sequence[int]) -> Tensor:
        """The [measures, pairs × classes] divergences between the steps at these places."""
        rows = self._pool.memory.flatten(0, 1)
        first_rows = np.array([p, q])[..., None] % self._pool.size * self._classes
        picks = (first_rows + np.arange(self._classes)).reshape(2, -1)
        p_rows, q_rows = (Rows(rows, upload(side, self._device)) for side in picks)
        return self._backend.divergences(p_rows, q_rows)

    def _download(self) -> None:
        if not self._results:
            return
        results, self._results = self._results, []
        values = torch.cat([values for values, _ in results], 1).cpu().numpy()
        tables = (table for _, own in results for table in own)
        for table, pair in zip(
            tables, values.T.reshape(-1, self._classes * len(MEASURES)), strict=True
        ):
            table += pair.tobytes()
