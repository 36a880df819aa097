"""
A slice's largest entries, found after the pass over it from the maxima of its lanes.

The k largest entries lie in the k lanes with the largest maxima, so only those are read again.
Both the lanes and the entries are picked by bisection: for a threshold that k values are above, or
else the k-th largest itself. That takes at most one round for each bit of the dtype, whatever the
order of the values and however many of them tie.
"""

import triton
import triton.language as tl

from stepdiv.kernels.tiles import IN_LANE, INF, LANES, MASKED, TILE, lane_columns, load_columns


@triton.jit
def to_key(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An integer that sorts as the float does, without the bits that DTYPE lacks."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) >> (23 - DTYPE.fp_mantissa_width)


@triton.jit
def from_key(key: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    bits = (key ^ (key >> 31)) << (23 - DTYPE.fp_mantissa_width) | key >> 31 << 31
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def bisect(
    low: tl.tensor, high: tl.tensor, middle: tl.tensor, above: tl.tensor, k: tl.tensor
) -> tuple:
    """The next low, high and middle keys, given how many values are `above` this middle."""
    high = tl.where(above <= k, middle, high)
    low = tl.where(above < k, low, middle + (above > k))
    return low, high, (low & high) + ((low ^ high) >> 1)


@triton.jit
def threshold(x: tl.tensor, top: tl.tensor, k: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The k largest of x are those above this, and as many copies of it as are then missing."""
    low, high = to_key(tl.min(x), DTYPE), to_key(top, DTYPE)
    middle = low
    while low < high:
        above = tl.sum((x > from_key(middle, DTYPE)).to(tl.int32))
        low, high, middle = bisect(low, high, middle, above, k)
    return from_key(low, DTYPE)


@triton.jit
def write_largest(
    row: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Write the k largest entries of tiles `first` to `last`, in no order. K is at least k."""
    DTYPE: tl.constexpr = row.dtype.element_ty
    # MASKED itself is no bfloat16.
    tops, top = tl.where(tops > MASKED, tops, -INF), tl.where(top > MASKED, top, -INF)
    floor = threshold(tops, top, k, DTYPE)

    # The chosen lanes' numbers pass through `out`, which closes the gaps between them.
    chosen, places = (tops > floor).to(tl.int32), tl.arange(0, K)
    tl.store(out + tl.cumsum(chosen) - 1, tl.arange(0, LANES).to(tl.float32), mask=chosen == 1)
    used = (places < tl.sum(chosen))[:, None]
    tl.debug_barrier()
    lanes = tl.load(out + places[:, None], mask=used, other=0.0).to(tl.int32)
    tl.debug_barrier()
    columns = lane_columns(lanes, tl.arange(0, IN_LANE)[None, :], RUN)
    start, end = first * TILE, last * TILE

    low, high = to_key(floor, DTYPE), to_key(top, DTYPE)
    middle, kept = low, tl.zeros((K, IN_LANE), tl.int32)
    while low < high:
        counts, offset, trial = tl.zeros_like(kept), start, from_key(middle, DTYPE)
        while offset < end:
            at = offset + columns
            counts += load_columns(row, at, step, used & (at < width)) > trial
            offset += TILE
        above = tl.sum(counts)
        kept = tl.where(above <= k, counts, kept)
        low, high, middle = bisect(low, high, middle, above, k)

    floor, by_lane = from_key(low, DTYPE), tl.sum(kept, 1)
    place = (tl.cumsum(by_lane) - by_lane)[:, None] + tl.cumsum(kept, 1) - kept
    while start < end:
        at = start + columns
        x = load_columns(row, at, step, (kept > 0) & (at < width))
        tl.store(out + place, x, mask=x > floor)
        place += x > floor
        start += TILE
    tl.store(out + places, floor, mask=(places >= tl.sum(by_lane)) & (places < k))


@triton.jit
def second_largest(
    row: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    RUN: tl.constexpr,
) -> tl.tensor:
    """It is another lane's maximum, or lies in the winning lane, which alone is read again."""
    i = tl.arange(0, LANES)
    winner = tl.max(tl.where(tops == top, i, 0))
    ties, below = (tops == top).to(tl.int32), tl.where(tops < top, tops, -INF)
    while first < last:
        tiles = first + i // IN_LANE
        at = tiles * TILE + lane_columns(winner, i % IN_LANE, RUN)
        x = load_columns(row, at, step, (at < width) & (tiles < last))
        ties += x == top
        below = tl.maximum(below, tl.where(x < top, x, -INF))
        first += LANES // IN_LANE
    # The largest entry itself has been counted twice.
    return tl.where(tl.sum(ties) > 2, top, tl.max(below))
