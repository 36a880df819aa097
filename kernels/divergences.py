"""
Divergences between two rows whose partials are known: sums by slice, then a program for each row.

With a = √p and b = √q, an entry adds

    to KL(p ‖ q)   p·ln(p/q) − p + q, whose last two terms cancel the normalisers' rounding
    to Hellinger²  (a − b)² / 2
    to JS          (a − b)² · g(min(a, b) / max(a, b)), with g the rational fit of csrc/layout.h
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.partials import (
    INF,
    LANES,
    LOG2_E,
    MASKED,
    TILE,
    WORDS,
    find_row,
    load_tile,
    load_word,
    merge_slices,
)

JS_CEILING = tl.constexpr(layout.JS_CEILING)
SIDE_WORDS = tl.constexpr(layout.SAVED_SIDE_WORDS)


@triton.jit
def js_weight(s: tl.tensor) -> tl.tensor:
    above = (((70.6709383 * s + 213.485168) * s + 129.509987) * s + 17.5012306) * s + 0.346574911
    below = (((199.521639 * s + 324.851094) * s + 289.148688) * s + 48.5096636) * s + 1.0
    return above / below


@triton.jit(do_not_specialize=["tiles"])
def slice_divergences(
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
    p_partials: tl.tensor,
    q_partials: tl.tensor,
    sums: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    r, part, slices = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    mine = r.to(tl.int64) * slices * WORDS
    p_whole = merge_slices(p_partials + mine, slices, 0, LOG2_E)
    q_whole = merge_slices(q_partials + mine, slices, 0, LOG2_E)
    p_norm, q_norm = 1 / tl.sqrt(p_whole[2]), 1 / tl.sqrt(q_whole[2])
    log_ratio = tl.log(p_whole[2] / q_whole[2])
    p_row, q_row = (
        find_row(p_logits, p_picks, r, p_stride),
        find_row(q_logits, q_picks, r, q_stride),
    )

    kl = tl.zeros((LANES,), tl.float32)
    reverse_kl, js, squares, pq, pp, qq = kl, kl, kl, kl, kl, kl
    tile = part * tiles
    last = tl.minimum(tile + tiles, tl.cdiv(width, TILE))
    while tile < last:
        x = load_tile(p_row, p_step, width, tile, WIDE)
        y = load_tile(q_row, q_step, width, tile, WIDE)
        p_live, q_live = x > MASKED, y > MASKED
        dx, dy = tl.where(p_live, x - p_whole[0], 0.0), tl.where(q_live, y - q_whole[0], 0.0)
        a = tl.where(p_live, tl.exp2(dx * (LOG2_E / 2)) * p_norm, 0.0)
        b = tl.where(q_live, tl.exp2(dy * (LOG2_E / 2)) * q_norm, 0.0)
        p, q, gap = a * a, b * b, dx - dy - log_ratio
        # Whichever way the compiler fuses these, equal rows must give exactly 0.
        apart = tl.where(a == b, 0.0, a - b)
        excess = apart * (a + b)
        kl += tl.sum(tl.where(p_live & ~q_live, INF, p * gap - excess), 1)
        reverse_kl += tl.sum(tl.where(q_live & ~p_live, INF, excess - q * gap), 1)
        ratio = tl.minimum(a, b) / tl.maximum(tl.maximum(a, b), 1e-30)
        js += tl.sum(apart * apart * js_weight(ratio), 1)
        squares += tl.sum(apart * apart, 1)
        pq += tl.sum(p * q, 1)
        pp += tl.sum(p * p, 1)
        qq += tl.sum(q * q, 1)
        tile += 1

    lanes = (kl, reverse_kl, js, squares, pq, pp, qq)
    for i in tl.static_range(7):
        tl.store(sums + mine + part * WORDS + i, tl.sum(lanes[i]))


@triton.jit(do_not_specialize=["slices"])
def finish_divergences(
    slices: tl.tensor,
    p_partials: tl.tensor,
    q_partials: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    mine = r * slices * WORDS
    p_whole = merge_slices(p_partials + mine, slices, 0, LOG2_E)
    q_whole = merge_slices(q_partials + mine, slices, 0, LOG2_E)
    entropy_diff = (tl.log(q_whole[2]) - q_whole[3]) - (tl.log(p_whole[2]) - p_whole[3])
    sums += mine
    pp, qq = tl.sum(load_word(sums, slices, 0, 5, 0.0)), tl.sum(load_word(sums, slices, 0, 6, 0.0))
    measures = (
        tl.maximum(tl.sum(load_word(sums, slices, 0, 0, 0.0)), 0.0),
        tl.maximum(tl.sum(load_word(sums, slices, 0, 1, 0.0)), 0.0),
        tl.minimum(tl.sum(load_word(sums, slices, 0, 2, 0.0)), JS_CEILING),
        tl.minimum(tl.sqrt(tl.sum(load_word(sums, slices, 0, 3, 0.0)) / 2), 1.0),
        tl.minimum(tl.sum(load_word(sums, slices, 0, 4, 0.0)) / tl.sqrt(pp * qq), 1.0),
        entropy_diff,
    )
    whole = entropy_diff == entropy_diff  # NaN if either row is broken
    rows = tl.num_programs(0).to(tl.int64)
    for i in tl.static_range(6):
        tl.store(out + i * rows + r, tl.where(whole, measures[i], entropy_diff))
    if saved is not None:
        p_words = (p_whole[0], p_whole[2], pp, measures[0], measures[3], measures[4], 0.0)
        q_words = (q_whole[0], q_whole[2], qq, measures[1], measures[3], measures[4], 0.0)
        saved += r * 2 * SIDE_WORDS
        for j in tl.static_range(SIDE_WORDS):
            tl.store(saved + j, tl.where(whole, p_words[j], entropy_diff))
            tl.store(saved + SIDE_WORDS + j, tl.where(whole, q_words[j], entropy_diff))
