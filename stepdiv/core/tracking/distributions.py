"""
The distributions of closed steps, kept on the device, and the divergences between them.

A closed step goes straight to a place in the pool, as ln p, and joins a queue. One launch compares
each step of a full queue with the one before it, and then the places that no later comparison needs
are freed. The host only keeps account of which place holds which step.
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
from stepdiv.core.tracking import extra_divergences
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.copies import Copies
from stepdiv.core.tracking.pool import CpuPool, Pool, rows_at

Table = NDArray[np.float32]
"""Divergences, as [S − 1, classes, measures]."""

_CPU_CACHE_BYTES, _LONGEST_CPU_QUEUE = 2 << 20, 64
_NO_LIMIT_BYTES = 2.0**60


class Position(enum.Enum):
    """Where a step stands in its sequence. The last two do not count against the limit."""

    EARLIER = enum.auto()
    NEXT_TO_LAST = enum.auto()
    """For all that is known. If more steps come, `count` makes it an earlier one."""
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
        self, backend: Backend, config: TrackerConfig, width: int, device: torch.device
    ) -> None:
        shape, limit_mb = (config.sums, width), config.sfc_memory_mb
        self._backend, self._classes, self._measures = backend, config.sums, len(config.measures)
        self._sfc, self._limit_mb, self._extra = config.sfc, limit_mb, config.extra_divergences
        if self._extra:
            extra_divergences.try_out(self._extra, width, device)
        self._on_host = device.type == "cpu"
        self._pool = (CpuPool if self._on_host else Pool)(shape, device)
        self._limit = int(min(limit_mb * 1e6, _NO_LIMIT_BYTES) // self._pool.place_bytes)
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)
        self._queue: list[tuple[_Sequence, int, Position]] = []
        self._results: list[tuple[Tensor, list[bytearray]]] = []
        """Divergences that are still on the device, and the table that each pair belongs to."""
        self._copies = Copies[list[bytearray]]()
        self._queue_size = self._most_places = self._counted = 0
        self._limit_passed = self._warned = False

    @property
    def nbytes(self) -> int:
        return self._pool.used * self._pool.place_bytes

    def set_rows(self, rows: int) -> None:
        self.flush()
        self._queue_size = rows
        if self._on_host:  # where a queue that stays in the cache is quicker than a longer one
            fitting = _CPU_CACHE_BYTES // self._pool.place_bytes
            self._queue_size = min(max(1, fitting), _LONGEST_CPU_QUEUE)
        # The limit counts neither a sequence's first step nor its next to last.
        kept = 2 * rows + self._limit if self._sfc else rows
        self._most_places = kept + self._queue_size

    def reserve(self, ring: Tensor) -> None:
        """Take all the memory, and run the kernels once. Whoever reserves warns of the limit."""
        self._pool.fit(self._most_places, self._most_places)
        self._warned = True
        self._backend.log_normalise(rows_at(ring, [0]), rows_at(self._pool.memory, [0]))
        self._compare([0], [0])

    def add(
        self, ring: Tensor, entries: list[int], slots: Sequence[int], position: Position
    ) -> None:
        """Queue these entries of the ring, each the next step of its slot."""
        done = 0
        while done < len(entries):
            some = slice(done, done := done + self._queue_size - len(self._queue))
            places = self._pool.take(len(entries[some]), self._most_places)
            closed = rows_at(ring, entries[some])
            self._backend.log_normalise(closed, rows_at(self._pool.memory, places))
            for slot, place in zip(slots[some], places, strict=True):
                self._queue.append((self._sequences[slot], place, position))
            if len(self._queue) == self._queue_size:
                self.flush()

    def flush(self) -> None:
        """Compare the steps in the queue. A place that this frees is not written to before then."""
        queue, self._queue = self._queue, []
        pairs = []
        for sequence, place, position in queue:
            pairs += [(before, place, sequence.csd) for before in sequence.places[-1:]]
            if position is Position.LAST:
                pairs += [(before, place, sequence.sfc) for before in sequence.places[:-1]]
                sequence.places.append(place)
                self._release(sequence, keep=0)
            else:
                self._append(sequence, place, position)
        if pairs:
            p, q, tables = zip(*pairs, strict=True)
            self._results.append((self._compare(p, q), list(tables)))
        if self._on_host:  # where small tensors that live long fragment the heap
            self.download()

    def count(self, slot: int) -> None:
        """The slot's newest step, which was flushed as its next to last, is not that."""
        self._count(self._sequences[slot])

    def csd(self, slot: int) -> bytearray:
        """As much of it as has reached the host."""
        return self._sequences[slot].csd if slot in self._sequences else bytearray()

    def fetch(self) -> None:
        """Start copying the divergences that have been computed, and read what has arrived."""
        if self._results:
            self._copies.start(*self._take_results())
        for values, tables in self._copies.arrived():
            self._store(values, tables)

    def download(self) -> None:
        """Bring all that have been computed to the host. This waits for the device."""
        for values, tables in self._copies.arrived(wait=True):
            self._store(values, tables)
        if self._results:
            results, tables = self._take_results()
            self._store(results.cpu().numpy(), tables)

    def finish(self, slots: Sequence[int]) -> list[tuple[Table, Table | None]]:
        """The CSD and SFC of slots whose last steps have been added. This waits for the device."""
        self.flush()
        self.download()
        found: list[tuple[Table, Table | None]] = []
        for sequence in (self._sequences.pop(slot, _Sequence()) for slot in slots):
            csd, sfc = (
                np.frombuffer(table, np.float32).reshape(-1, self._classes, self._measures)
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
        elif position is Position.EARLIER:
            self._count(sequence)

    def _count(self, sequence: _Sequence) -> None:
        if len(sequence.places) > 1:  # so it keeps them for SFC, and this is not its first
            sequence.counted += 1
            self._counted += 1
            if self._counted > self._limit:
                longest = max(self._sequences.values(), key=lambda each: each.counted)
                longest.over_limit = self._limit_passed = True
                self._release(longest, keep=1)

    def _release(self, sequence: _Sequence, keep: int) -> None:
        """Give up all but the newest `keep` of its steps."""
        dropped = slice(len(sequence.places) - keep)
        self._pool.free += sequence.places[dropped]
        del sequence.places[dropped]
        self._counted -= sequence.counted
        sequence.counted = 0

    def _compare(self, p: Sequence[int], q: Sequence[int]) -> Tensor:
        """The [measures, pairs × classes] divergences between the steps at these places."""
        sides = rows_at(self._pool.memory, p), rows_at(self._pool.memory, q)
        values = self._backend.divergences(*sides)
        if self._extra:
            return torch.cat([values, extra_divergences.compute(self._extra, *sides)])
        return values

    def _take_results(self) -> tuple[Tensor, list[bytearray]]:
        results, self._results = self._results, []
        tables = [table for _, own in results for table in own]
        return torch.cat([values for values, _ in results], 1), tables

    def _store(self, values: NDArray[np.float32], tables: list[bytearray]) -> None:
        pairs = values.T.reshape(-1, self._classes * self._measures)
        for table, pair in zip(tables, pairs, strict=True):
            table += pair.tobytes()
