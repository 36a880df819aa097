"""The device memory that a tracker's kernel works on, and the arguments of one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from stepdiv.core.ops.layout import DTYPES, FIELDS, PARTIAL_WORDS, RECORD_WORDS
from stepdiv.core.ops.rows import address

SLICE = 4096
"""How many entries of a row each GPU program owns, unless that would make too many slices."""

MOST_SLICES = 64


class Tables(NamedTuple):
    """What the kernel looks up for a token."""

    kinds: Tensor
    """int32 [V]: twice the token's kind, plus 1 if it ends the sequence."""
    moves: Tensor
    """int32 [kinds, 4 flags, states]: 4 × the next state, + 2 if included, + 1 if a step opens."""
    weights: Tensor
    """float32 [classes, V]: the token's weight in each of a step's sums."""


class Batch(NamedTuple):
    """One launch. Row r writes `records[offset + r]`, with slot -1 if it commits no token."""

    size: int
    logits: Tensor | None
    tokens: Tensor | None
    rows: Tensor | None
    flags: Tensor | None
    """bool or uint8: CHOSEN and OPENS_STEP."""
    records: Tensor
    offset: int
    launch: int
    late: bool
    """Whether the tokens were drawn from the slots' previous logits, rather than from these."""

    @property
    def token_stride(self) -> int:
        return 0 if self.tokens is None else self.tokens.stride(0)

    def addresses(self) -> tuple[object, ...]:
        """The fields of `Batch` in csrc/layout.h."""
        # This runs for every token, so it calls no helper.
        size, logits, tokens, rows, flags, records, offset, launch, late = self
        source = 0, 0, size, 0, 0, 0, 0
        if logits is not None:
            stride, step = logits.stride()
            source = logits.data_ptr(), DTYPES[logits.dtype], size, logits.shape[1], stride, step, 0
        return (
            source,
            0 if tokens is None else tokens.data_ptr(),
            0 if tokens is None else tokens.stride()[0],
            0 if rows is None else rows.data_ptr(),
            0 if flags is None else flags.data_ptr(),
            records.data_ptr() + 4 * RECORD_WORDS * offset,
            launch,
            late,
        )


class TrackerState:
    """
    One slot for each sequence, and a last, spare one that no sequence may use.

    Attributes:
        fields: int32 [FIELDS, slices, slots]. Every slice of a row follows the step rule on its
            own copy, so that no GPU program reads what another is writing.
        sums: float32 [slots, depth, classes, V]. Step s adds up its weighted probabilities, times
            SUM_SCALE, in `sums[slot, s % depth]`. Its first token overwrites what was there.
        pending: [slots, V], the logits whose token is still to be committed, in their own dtype.
        partials: float32 [slots, 2, slices, PARTIAL_WORDS + k], those logits' sums by slice. A
            launch reads one of the two halves and writes the other. A CPU keeps the row's
            statistics there instead, with no k.
    """

    def __init__(self, tables: Tables, depth: int, scale: float, k: int, sliced: bool) -> None:
        self.tables, self.depth, self.scale, self.k = tables, depth, scale, k
        self.classes, self.width = tables.weights.shape
        self.slice_width = SLICE * -(-self.width // (SLICE * MOST_SLICES))
        self.slices = -(-self.width // self.slice_width) if sliced else 1
        self._partial_shape = (2, self.slices, PARTIAL_WORDS + (k if sliced else 0))
        self.slots = 0
        self.dtype: torch.dtype | None = None
        self.fields, self.sums, self.pending, self.partials = self._allocate(0)
        self.addresses: tuple[object, ...] = ()
        """The fields of `TrackerState` in csrc/layout.h."""

    def _allocate(self, slots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        floats = self.tables.weights
        # Memory made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            return (
                self.tables.kinds.new_zeros((FIELDS, self.slices, slots)),
                floats.new_empty((slots, self.depth, self.classes, self.width)),
                floats.new_empty((slots, self.width), dtype=self.dtype),
                floats.new_empty((slots, *self._partial_shape)),
            )

    def hold(self, dtype: torch.dtype) -> None:
        """Make `pending` fit such logits. It takes the first dtype, and float32 after a second."""
        if dtype is not self.dtype and self.dtype is not torch.float32:
            self.dtype = dtype if self.dtype is None else torch.float32
            with torch.inference_mode(False):
                self.pending = self.pending.to(self.dtype)
            self._locate()

    def grow(self, slots: int) -> None:
        fields, sums, pending, partials = arrays = self._allocate(slots)
        used = self.slots
        fields[..., :used], sums[:used] = self.fields, self.sums
        pending[:used], partials[:used] = self.pending, self.partials
        self.fields, self.sums, self.pending, self.partials = arrays
        self.slots = slots
        self._locate()

    def _locate(self) -> None:
        self.addresses = (
            *map(address, (self.fields, self.sums, self.pending, self.partials, *self.tables)),
            *(self.slots, self.depth, self.classes, self.width, self.tables.moves.shape[2]),
            *(self.slices, self.k, self.scale, DTYPES[self.pending.dtype]),
        )
