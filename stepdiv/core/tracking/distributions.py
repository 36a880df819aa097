"""The distributions of closed steps, kept on the device, and the divergences between them."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stepdiv.core.ops.dispatch import Backend
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.rows import as_rows

_STEPS_AT_ONCE = 8


def _to_logits(sums: Tensor) -> Tensor:
    """[classes, V] sums as ln p, in place. A class with no token in the step gives NaN."""
    return sums.div_(sums.sum(-1, keepdim=True)).clamp_(min=2.0**-126).log_()


def warn_of_limit(limit_mb: float, stacklevel: int) -> None:
    warnings.warn(
        f"The steps kept for SFC passed sfc_memory_mb={limit_mb:g}, so the longest "
        "sequences will have NaN for SFC and trace.sfc_missing set; everything else is "
        'whole. Raise sfc_memory_mb, take longer steps (steps="paragraph"), or pass '
        "sfc=False.",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


@dataclass
class _Sequence:
    settled: list[Tensor] = field(default_factory=list)
    """ln p of the steps before the newest. Without SFC, only those that CSD still needs."""
    newest: Tensor | None = None
    """Still a sum, since a last step of symbols may yet be added to it."""
    csd: list[Tensor] = field(default_factory=list)
    """[measures, steps, classes] pieces for the steps that have left `settled`."""
    nbytes: int = 0
    """Its share of what counts against the limit."""
    over_limit: bool = False


@dataclass
class _Pool:
    memory: Tensor
    handed_out: int = 0
    returned: list[Tensor] = field(default_factory=list)

    def take(self) -> Tensor:
        if self.returned:
            return self.returned.pop()
        self.handed_out += 1
        return self.memory[self.handed_out - 1]


class StepDistributions:
    def __init__(self, backend: Backend, sfc: bool, limit_mb: float) -> None:
        self._backend, self._sfc, self._limit_mb = backend, sfc, limit_mb
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)
        self._warned = False
        self._pool: _Pool | None = None
        """None if each distribution is allocated as it is needed."""
        self.nbytes = 0

    def reserve(self, rows: int, like: Tensor) -> None:
        """From now on allocate no distribution. Whoever reserves also warns of the limit."""
        for_sfc = int(self._limit_mb * 1e6 // like.nbytes) if self._sfc else 0
        # A row holds two that the limit does not count, and a step is added before one is given up.
        self._pool = _Pool(like.new_empty((2 * rows + for_sfc + 1, *like.shape)))
        self._warned = True

    def add(self, slot: int, sums: Tensor) -> None:
        """Take a copy of a closed step."""
        sequence = self._sequences[slot]
        self._append(sequence, sums)
        if not self._sfc or sequence.over_limit:
            self._keep_only_csd(sequence)
        elif len(sequence.settled) > 1:
            sequence.nbytes += sums.nbytes
            self.nbytes += sums.nbytes
            if self.nbytes > self._limit_mb * 1e6:
                self._give_up_longest()

    def finish(self, slot: int, last: Tensor, joins: bool) -> tuple[Tensor, Tensor | None]:
        """[measures, S − 1, classes] CSD and SFC. With `joins`, `last` ends the step before."""
        sequence = self._sequences[slot]
        if joins and sequence.newest is not None:
            sequence.newest += last
        else:
            self._append(sequence, last)
        assert sequence.newest is not None
        steps = [*sequence.settled, _to_logits(sequence.newest)]
        with_sfc = self._sfc and not sequence.over_limit
        csd, sfc = self._compare(steps, with_sfc)
        self.forget(slot)
        empty = last.new_empty((len(MEASURES), 0, len(last)))
        whole_sfc = torch.cat([empty, *sfc], 1) if with_sfc else None
        return torch.cat([empty, *sequence.csd, *csd], 1), whole_sfc

    def forget(self, slot: int) -> None:
        if slot in self._sequences:
            sequence = self._sequences.pop(slot)
            self.nbytes -= sequence.nbytes
            self._release([s for s in (*sequence.settled, sequence.newest) if s is not None])

    def warn_once(self) -> None:
        """Called when the bookkeeping is whole again, since a warning may be raised as an error."""
        if not self._warned and any(each.over_limit for each in self._sequences.values()):
            self._warned = True
            warn_of_limit(self._limit_mb, stacklevel=5)

    def _append(self, sequence: _Sequence, sums: Tensor) -> None:
        if sequence.newest is not None:
            sequence.settled.append(_to_logits(sequence.newest))
        sequence.newest = sums.clone() if self._pool is None else self._pool.take().copy_(sums)

    def _release(self, steps: list[Tensor]) -> None:
        if self._pool is not None:
            self._pool.returned += steps

    def _give_up_longest(self) -> None:
        longest = max(self._sequences.values(), key=lambda each: len(each.settled))
        self.nbytes -= longest.nbytes
        longest.nbytes, longest.over_limit = 0, True
        self._keep_only_csd(longest)

    def _keep_only_csd(self, sequence: _Sequence) -> None:
        sequence.csd += self._compare(sequence.settled, sfc=False)[0]
        self._release(sequence.settled[:-1])
        del sequence.settled[:-1]

    def _compare(self, steps: Sequence[Tensor], sfc: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Each step but the last against the next one, and against the last, a few at a time."""
        to_next, to_last = [], []
        for start in range(0, len(steps) - 1, _STEPS_AT_ONCE):
            some = torch.stack(tuple(steps[start : start + _STEPS_AT_ONCE + 1]))
            p = some[:-1]
            to_next.append(self._divergences(p, some[1:]))
            if sfc:
                to_last.append(self._divergences(p, steps[-1].expand_as(p)))
        return to_next, to_last

    def _divergences(self, p: Tensor, q: Tensor) -> Tensor:
        return self._backend.divergences(as_rows(p), as_rows(q)).view(-1, *p.shape[:-1])
