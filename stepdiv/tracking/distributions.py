"""The distributions of closed steps, kept on the device, and the divergences between them."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stepdiv.ops.dispatch import Backend
from stepdiv.ops.layout import MEASURES
from stepdiv.ops.rows import as_rows

_STEPS_AT_ONCE = 8


def _to_logits(sums: Tensor) -> Tensor:
    """[classes, V] sums as ln p, in place. A class with no token in the step gives NaN."""
    return sums.div_(sums.sum(-1, keepdim=True)).clamp_(min=2.0**-126).log_()


@dataclass
class _Sequence:
    settled: list[Tensor] = field(default_factory=list)
    """ln p of the steps before the newest. Without SFC, only those that CSD still needs."""
    newest: Tensor | None = None
    """Still a sum, since a last step of symbols may yet be added to it."""
    csd: list[Tensor] = field(default_factory=list)
    """[measures, steps, classes] pieces for the steps that have left `settled`."""
    over_limit: bool = False


class StepDistributions:
    def __init__(self, backend: Backend, sfc: bool, limit_mb: float) -> None:
        self._backend, self._sfc, self._limit_mb = backend, sfc, limit_mb
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)
        self._warned = False
        self.nbytes = 0

    def add(self, slot: int, sums: Tensor) -> None:
        """Take a copy of a closed step."""
        sequence = self._sequences[slot]
        self._append(sequence, sums)
        if not self._sfc or sequence.over_limit:
            self._keep_only_csd(sequence)
        elif len(sequence.settled) > 1:
            self.nbytes += sums.nbytes
            if self.nbytes > self._limit_mb * 1e6:
                self._give_up_longest()

    def finish(self, slot: int, last: Tensor, joins: bool) -> tuple[Tensor, Tensor | None]:
        """[measures, S − 1, classes] CSD and SFC. With `joins`, `last` ends the step before."""
        sequence = self._sequences[slot]
        self.forget(slot)
        if joins and sequence.newest is not None:
            sequence.newest += last
        else:
            self._append(sequence, last)
        assert sequence.newest is not None
        steps = [*sequence.settled, _to_logits(sequence.newest)]
        with_sfc = self._sfc and not sequence.over_limit
        csd, sfc = self._compare(steps, with_sfc)
        empty = last.new_empty((len(MEASURES), 0, len(last)))
        whole_sfc = torch.cat([empty, *sfc], 1) if with_sfc else None
        return torch.cat([empty, *sequence.csd, *csd], 1), whole_sfc

    def forget(self, slot: int) -> None:
        if slot in self._sequences:
            self.nbytes -= sum(step.nbytes for step in self._sequences.pop(slot).settled[1:])

    def warn_once(self) -> None:
        """Called when the bookkeeping is whole again, since a warning may be raised as an error."""
        if not self._warned and any(each.over_limit for each in self._sequences.values()):
            self._warned = True
            warnings.warn(
                f"The steps kept for SFC passed sfc_memory_mb={self._limit_mb:g}, so the longest "
                "sequences will have NaN for SFC and trace.sfc_missing set; everything else is "
                'whole. Raise sfc_memory_mb, take longer steps (steps="paragraph"), or pass '
                "sfc=False.",
                RuntimeWarning,
                stacklevel=4,
            )

    @staticmethod
    def _append(sequence: _Sequence, sums: Tensor) -> None:
        if sequence.newest is not None:
            sequence.settled.append(_to_logits(sequence.newest))
        sequence.newest = sums.clone()

    def _give_up_longest(self) -> None:
        longest = max(self._sequences.values(), key=lambda each: len(each.settled))
        self.nbytes -= sum(step.nbytes for step in longest.settled[1:])
        longest.over_limit = True
        self._keep_only_csd(longest)

    def _keep_only_csd(self, sequence: _Sequence) -> None:
        sequence.csd += self._compare(sequence.settled, sfc=False)[0]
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
