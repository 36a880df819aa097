"""
The first pass over a pair of rows: each side's maximum and its Σ e, with e = 2^(rate·d) and
d = x − maximum. Pieces merge as in partials.py.

If only KL divergences are asked for, it is the only pass. It then also keeps each side's mean gap,
the mean under that side of its own d minus the other's: KL(p ‖ q) is scale·gap − ln(Σ e_p / Σ e_q).
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.tiles import (
    INF,
    LANES,
    LOG2_E,
    MASKED,
    find_row,
    lane_max,
    lane_sum,
    load_or,
    load_tile,
    load_word,
    not_a_number,
    own_tiles,
)

KL, REVERSE_KL, JS, HELLINGER, COSINE, ENTROPY_DIFF = (
    tl.constexpr(1 << i) for i in range(len(layout.MEASURES))
)
ONE_PASS = tl.constexpr(KL.value | REVERSE_KL.value)

# What a slice leaves. The first three are p's, and q's follow each. CLEAN is its first tile with a
# masked entry on either side, and SUMS are the second pass's.
TOP, TOTAL, GAP, CLEAN, SUMS, PAIR_WORDS = map(tl.constexpr, (0, 2, 4, 6, 8, 16))

PAIR_OPTIONS = {
    "do_not_specialize": ["p_stride", "q_stride", "tiles", "slices", "finish"],
    "do_not_specialize_on_alignment": [
        *("p_logits", "p_picks", "q_logits", "q_picks", "scales", "saved")
    ],
}


@triton.jit
def add_tile(
    x: tl.tensor, top: tl.tensor, total: tl.tensor, rate: tl.tensor, MASKS: tl.constexpr
) -> tuple:
    """The lanes' new top and total; the old ones' shift and share; and the tile's d and e."""
    new_top = tl.maximum(top, lane_max(x))
    shift, d = top - new_top, x - new_top[None, :, None]
    share, e = tl.exp2(shift * rate), tl.exp2(d * rate)
    if MASKS:
        d, e = tl.where(x <= MASKED, 0.0, d), tl.where(x <= MASKED, 0.0, e)
    # Here and below, an explicit fma keeps the compiler from rounding the two sides differently.
    return new_top, tl.fma(share, total, lane_sum(e)), shift, share, d, e


@triton.jit
def merge_side(top: tl.tensor, total: tl.tensor, rate: tl.tensor) -> tuple:
    """The common top and total, and each piece's shift and mass."""
    new_top = tl.max(top)
    mass = tl.fma(tl.exp2((top - new_top) * rate), total, 0.0)
    return new_top, tl.sum(mass), top - new_top, mass


@triton.jit
def merge_gap(gap: tl.tensor, own: tl.tuple, other: tl.tuple) -> tl.tensor:
    _, total, shift, mass = own
    weight = mass / tl.maximum(total, 0.5)  # Σ e is at least 1, unless everything is masked
    return tl.sum(tl.where(gap == INF, INF, weight * (gap + (shift - other[2]))))


@triton.jit
def load_side(partials: tl.tensor, slices: tl.tensor, rate: tl.tensor, SIDE: tl.constexpr) -> tuple:
    """`merge_side` over a row's slices. The total is NaN if the row is broken."""
    tops = load_word(partials, slices, PAIR_WORDS, TOP + SIDE, MASKED)
    totals = load_word(partials, slices, PAIR_WORDS, TOTAL + SIDE, 0.0)
    top, total, shift, mass = merge_side(tops, totals, rate)
    return top, tl.where(total > 0, total, not_a_number()), shift, mass


@triton.jit
def largest_lost(lost: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The lanes' largest x where y is masked. KL is infinite if that is not masked too."""
    return tl.maximum(lost, lane_max(tl.where(y <= MASKED, x, MASKED)))


@triton.jit
def scan_slice(
    p_row: tl.tensor,
    p_step: tl.tensor,
    q_row: tl.tensor,
    q_step: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    rate: tl.tensor,
    out: tl.tensor,
    GAPS: tl.constexpr,
    MASKS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Write the slice's words, and return the lower of its two tops."""
    tile, last = own_tiles(tiles, width)
    p_top, p_total = tl.full((LANES,), MASKED, tl.float32), tl.zeros((LANES,), tl.float32)
    q_top, p_lost, q_lost, q_total, p_gap, q_gap = p_top, p_top, p_top, p_total, p_total, p_total
    clean = tl.zeros((LANES,), tl.int32) + last
    while tile < last:
        x = load_tile(p_row, p_step, tile, width, RUN)
        y = load_tile(q_row, q_step, tile, width, RUN)
        p_before, q_before = p_total, q_total
        p_top, p_total, p_shift, p_share, dx, ex = add_tile(x, p_top, p_total, rate, MASKS)
        q_top, q_total, q_shift, q_share, dy, ey = add_tile(y, q_top, q_total, rate, MASKS)
        if KL & GAPS:
            p_gap = p_share * p_gap + p_share * p_before * (p_shift - q_shift)
            p_gap, p_lost = p_gap + lane_sum(ex * (dx - dy)), largest_lost(p_lost, x, y)
        if REVERSE_KL & GAPS:
            q_gap = q_share * q_gap + q_share * q_before * (q_shift - p_shift)
            q_gap, q_lost = q_gap + lane_sum(ey * (dy - dx)), largest_lost(q_lost, y, x)
        if GAPS == 0:
            lowest = tl.min(tl.min(tl.minimum(x, y), 2), 0)
            clean = tl.where(lowest <= MASKED, tl.minimum(clean, tile), clean)
        tile += 1

    p, q = merge_side(p_top, p_total, rate), merge_side(q_top, q_total, rate)
    words = (p[0], q[0], p[1], q[1])
    for i in tl.static_range(GAP):
        tl.store(out + i, words[i])
    if KL & GAPS:
        p_gap = tl.where(p_lost > MASKED, INF, p_gap / tl.maximum(p_total, 0.5))
        tl.store(out + GAP, merge_gap(p_gap, p, q))
    if REVERSE_KL & GAPS:
        q_gap = tl.where(q_lost > MASKED, INF, q_gap / tl.maximum(q_total, 0.5))
        tl.store(out + GAP + 1, merge_gap(q_gap, q, p))
    if GAPS == 0:
        tl.store(out + CLEAN, tl.min(clean).to(tl.float32))
    return tl.minimum(p[0], q[0])


@triton.jit(**PAIR_OPTIONS)
def slice_normalisers(
    p_logits: tl.tensor,
    p_picks: tl.tensor,
    p_stride: tl.int64,
    p_step: tl.tensor,
    q_logits: tl.tensor,
    q_picks: tl.tensor,
    q_stride: tl.int64,
    q_step: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    GAPS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """GAPS has the bits of the KL divergences if this is the only pass, and is otherwise 0."""
    r = tl.program_id(0).to(tl.int64)
    rate = load_or(scales, r, scale) * LOG2_E
    if rate == 0:
        return
    p_row = find_row(p_logits, p_picks, r, p_stride, RUN)
    q_row = find_row(q_logits, q_picks, r, q_stride, RUN)
    out = partials + (r * tl.num_programs(1) + tl.program_id(1)) * PAIR_WORDS
    top = scan_slice(p_row, p_step, q_row, q_step, width, tiles, rate, out, GAPS, GAPS != 0, RUN)
    if GAPS == 0:  # noqa: SIM102 (the outer test is made at compile time)
        # A masked entry's e underflows to 0 by itself, except at a temperature of some hundreds.
        if (top - MASKED) * rate < 150:
            scan_slice(p_row, p_step, q_row, q_step, width, tiles, rate, out, GAPS, True, RUN)
