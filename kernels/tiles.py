"""
How the kernels find their arguments and read a row.

A row is read in tiles of [groups, LANES, RUN] entries. A lane is one thread's, so what a lane adds
up over the tiles needs no barrier. RUN entries are 16 bytes where rows are aligned, and RUN is 1
where they are not: either way a warp reads whole cache lines.

An absent argument is a null pointer, since None would be a compile of its own.
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout, state

MASKED = tl.constexpr(layout.MASKED)
PADDING = tl.constexpr(layout.PADDING)
MOST_SLICES = tl.constexpr(state.MOST_SLICES)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)

TILE = tl.constexpr(state.SLICE)
LANES = tl.constexpr(256)
IN_LANE = tl.constexpr(state.SLICE // 256)


@triton.jit
def not_a_number() -> tl.tensor:
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def load_or(pointer: tl.tensor, at: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.load(pointer + at, mask=pointer.to(tl.int64) != 0, other=other)


@triton.jit
def row_at(base: tl.tensor, offset: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """`base + offset`, which the compiler is told is aligned unless RUN is 1."""
    if RUN == 1:
        return base + offset
    # The sum is taken in integers. AMD's compiler takes a sum of pointers apart and loses the hint,
    # and from Triton 3.8 a mere cast to an integer and back is dropped, with its hint.
    address = base.to(tl.int64) + offset * (base.dtype.element_ty.primitive_bitwidth // 8)
    return tl.multiple_of(address.to(base.dtype), 16)


@triton.jit
def find_row(
    base: tl.tensor, picks: tl.tensor, r: tl.tensor, stride: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    return row_at(base, load_or(picks, r, r) * stride, RUN)


@triton.jit
def own_tiles(tiles: tl.tensor, width: tl.tensor) -> tuple:
    """This program's first tile, and the one after its last."""
    first = tl.program_id(1) * tiles
    return first, tl.minimum(first + tiles, (width + TILE - 1) // TILE)


@triton.jit
def lane_columns(lane: tl.tensor, entry: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Where in a tile a lane's IN_LANE entries are."""
    return (entry // RUN * LANES + lane) * RUN + entry % RUN


@triton.jit
def tile_columns(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    runs = tl.arange(0, IN_LANE // RUN)[:, None, None] * LANES + tl.arange(0, LANES)[None, :, None]
    return tile * TILE + (runs * RUN + tl.arange(0, RUN)[None, None, :])


@triton.jit
def load_tile(
    row: tl.tensor, step: tl.tensor, tile: tl.tensor, end: tl.tensor | None, RUN: tl.constexpr
) -> tl.tensor:
    """In float32, with -inf from column `end` on. Without `end`, the tile must lie in the row."""
    at = tile_columns(tile, RUN)
    if end is None:
        x = tl.load(row + at.to(tl.int64) * step)
    else:
        x = tl.load(row + at.to(tl.int64) * step, mask=at < end, other=-INF)
    return x.to(tl.float32)


@triton.jit
def store_tile(
    row: tl.tensor, tile: tl.tensor, x: tl.tensor, end: tl.tensor, RUN: tl.constexpr
) -> None:
    at = tile_columns(tile, RUN)
    tl.store(row + at, x, mask=at < end)


@triton.jit
def load_columns(row: tl.tensor, at: tl.tensor, step: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(row + at.to(tl.int64) * step, mask=inside, other=-INF).to(tl.float32)


@triton.jit
def load_word(
    row: tl.tensor, slices: tl.tensor, words: tl.tensor, word: tl.constexpr, other: tl.constexpr
) -> tl.tensor:
    """One of the `words` floats that each slice of a row has left."""
    which = tl.arange(0, MOST_SLICES)
    return tl.load(row + which * words + word, mask=which < slices, other=other)


@triton.jit
def lane_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def lane_max(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 2), 0)
