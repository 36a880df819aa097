"""
Divergences between rows whose normalisers are known: sums by slice, then a program for each row.

Both sides are scaled to add up to the smaller of their two Σ e, which leaves near rows almost as
they are. With a = √p and b = √q, an entry adds

    to KL(p ‖ q)   p·ln(p/q) − p + q, whose last two terms cancel the normalisers' rounding
    to Hellinger²  (a − b)² / 2
    to JS          (a − b)² · g(w) if β is ½, with w = ab / (ab + (a − b)²) in [0, 1]

g is a minimax ratio of two cubics, within 7e-6 of its value. The form needs no logarithm and
cancels nothing, so it keeps its relative accuracy as p nears q.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from stepdiv.core.ops import layout
from stepdiv.kernels.normalisers import (
    CLEAN,
    COSINE,
    GAP,
    KL,
    ONE_PASS,
    PAIR_OPTIONS,
    PAIR_WORDS,
    REVERSE_KL,
    SUMS,
    largest_lost,
    load_side,
    merge_gap,
)
from stepdiv.kernels.tiles import (
    INF,
    LANES,
    LOG2_E,
    MASKED,
    find_row,
    given,
    lane_sum,
    load_or,
    load_tile,
    load_word,
    own_tiles,
)

JS_CEILING = tl.constexpr(layout.JS_CEILING)
SIDE_WORDS = tl.constexpr(layout.SAVED_SIDE_WORDS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LN_4 = tl.constexpr(1.3862943611198906)  # ln p is this times log2 √p
LOWEST = tl.constexpr(-1e38)  # stands for the logarithm of 0, which times 0 must be 0

# g is JS_LEVEL + JS_SLOPE · js_ratio.
JS_LEVEL, JS_SLOPE = tl.constexpr(0.559737821), tl.constexpr(-0.0863651868)


@triton.jit
def divide(above: tl.tensor, below: tl.tensor) -> tl.tensor:
    """By a reciprocal, without the scaling that `/` does for a divisor beyond 2^±126."""
    return above / below if INTERPRETED else libdevice.fast_dividef(above, below)


@triton.jit
def js_ratio(w: tl.tensor) -> tl.tensor:
    above = (w + 0.265882414) * w + 0.007388873
    return divide(above, ((w + 0.720333548) * w + 0.117381874) * w + 0.002993695)


@triton.jit
def skewed_js(p: tl.tensor, q: tl.tensor, gap: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """An entry's share of JS at any β, from the mixture over the larger side."""
    share, distance = tl.where(gap > 0, 1 - beta, beta), tl.abs(gap)
    mixture = tl.maximum(1 - share * (1 - tl.exp2(-2 * distance)), 1e-30)
    smaller = share * tl.minimum(p, q) * distance * LN_4
    return -tl.maximum(p, q) * mixture * tl.log(mixture) - smaller


@triton.jit
def sum_slice(
    p_row: tl.tensor,
    p_step: tl.tensor,
    q_row: tl.tensor,
    q_step: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    rate: tl.tensor,
    beta: tl.tensor,
    p_top: tl.tensor,
    q_top: tl.tensor,
    log_ratio: tl.tensor,
    out: tl.tensor,
    NEEDED: tl.constexpr,
    EVEN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Write the sums whose bits are in NEEDED. The compiler drops the work for the others."""
    p_offset, q_offset = tl.minimum(-log_ratio / LN_4, 0.0), tl.minimum(log_ratio / LN_4, 0.0)
    tile, last = own_tiles(tiles, width)
    overflows = (tl.maximum(p_top, q_top) - MASKED) * rate > -LOWEST
    clean = tl.where(overflows, tile, tl.load(out + CLEAN).to(tl.int32))

    kl, p_lost = tl.zeros((LANES,), tl.float32), tl.full((LANES,), MASKED, tl.float32)
    reverse_kl, excess, js, squares, pq, pp, qq, pu, qv = kl, kl, kl, kl, kl, kl, kl, kl, kl
    q_lost = p_lost
    # The tiles before the first masked entry or the row's end take a loop with no guards.
    for GUARDED in tl.static_range(2):
        while tile < (last if GUARDED else clean):
            x = load_tile(p_row, p_step, tile, width if GUARDED else None, RUN)
            y = load_tile(q_row, q_step, tile, width if GUARDED else None, RUN)
            u, v = tl.fma(x - p_top, rate / 2, p_offset), tl.fma(y - q_top, rate / 2, q_offset)
            if GUARDED:
                p_lost, q_lost = largest_lost(p_lost, x, y), largest_lost(q_lost, y, x)
                u = tl.where(x <= MASKED, LOWEST, tl.maximum(u, LOWEST))
                v = tl.where(y <= MASKED, LOWEST, tl.maximum(v, LOWEST))
            a, b = tl.exp2(u), tl.exp2(v)
            p, q, gap, apart = a * a, b * b, u - v, a - b
            square = apart * apart
            kl, reverse_kl = kl + lane_sum(p * gap), reverse_kl - lane_sum(q * gap)
            excess, squares = excess + lane_sum(a * apart), squares + lane_sum(square)
            if EVEN:
                ab = a * b + 1e-37  # so that w is not 0/0
                js += lane_sum(square * js_ratio(divide(ab, ab + square)))
            else:
                js += lane_sum(skewed_js(p, q, gap, beta))
            pq, pp, qq = pq + lane_sum(p * q), pp + lane_sum(p * p), qq + lane_sum(q * q)
            pu, qv = pu + lane_sum(p * u), qv + lane_sum(q * v)
            tile += 1

    excess = 2 * excess - squares  # Σ p − q
    lanes = (
        tl.where(p_lost > MASKED, INF, kl * LN_4 - excess),
        tl.where(q_lost > MASKED, INF, reverse_kl * LN_4 + excess),
        squares * JS_LEVEL + js * JS_SLOPE if EVEN else js,
        squares / 2,
        pq,
        (pu - qv) * LN_4,
        pp,
        qq,
    )
    for i in tl.static_range(8):
        if NEEDED >> i & 1:
            tl.store(out + SUMS + i, tl.sum(lanes[i]))


@triton.jit
def load_sum(
    partials: tl.tensor, slices: tl.tensor, NEEDED: tl.constexpr, WHICH: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((), tl.float32)
    if NEEDED >> WHICH & 1:
        total = tl.sum(load_word(partials, slices, PAIR_WORDS, SUMS + WHICH, 0.0))
    return total


@triton.jit(**PAIR_OPTIONS)
def compare_pairs(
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
    slices: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    finish: tl.tensor,
    MEASURES: tl.constexpr,
    EVEN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Launched to sum the slices, and then to `finish` the rows. One kernel is one compile."""
    SUMMED: tl.constexpr = 0 if (ONE_PASS | MEASURES) == ONE_PASS else MEASURES
    NEEDED: tl.constexpr = SUMMED | (0b11000000 if COSINE & SUMMED else 0)
    r, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    scale = load_or(scales, r, scale)
    if scale == 0:
        each = tl.arange(0, 8)
        tl.store(out + each * rows + r, 0.0, mask=each < 6 * finish)
        return
    partials += r * slices * PAIR_WORDS
    rate = scale * LOG2_E
    p, q = load_side(partials, slices, rate, 0), load_side(partials, slices, rate, 1)
    # Approximate division would not give exactly 1 for equal rows.
    log_ratio = tl.log(tl.div_rn(p[1], q[1]))
    if SUMMED:  # noqa: SIM102 (the outer test is made at compile time)
        if finish == 0:
            p_row = find_row(p_logits, p_picks, r, p_stride, RUN)
            q_row = find_row(q_logits, q_picks, r, q_stride, RUN)
            mine = partials + tl.program_id(1) * PAIR_WORDS
            sum_slice(
                p_row,
                p_step,
                q_row,
                q_step,
                width,
                tiles,
                rate,
                beta,
                p[0],
                q[0],
                log_ratio,
                mine,
                NEEDED,
                EVEN,
                RUN,
            )
            return

    unit = 1 / tl.minimum(p[1], q[1])
    kl = load_sum(partials, slices, NEEDED, 0) * unit
    reverse_kl = load_sum(partials, slices, NEEDED, 1) * unit
    if KL & MEASURES & ~SUMMED:
        kl = merge_gap(load_word(partials, slices, PAIR_WORDS, GAP, 0.0), p, q) * scale - log_ratio
    if REVERSE_KL & MEASURES & ~SUMMED:
        gaps = load_word(partials, slices, PAIR_WORDS, GAP + 1, 0.0)
        reverse_kl = merge_gap(gaps, q, p) * scale + log_ratio
    pp, qq = load_sum(partials, slices, NEEDED, 6), load_sum(partials, slices, NEEDED, 7)
    measures = (
        tl.maximum(kl, 0.0),
        tl.maximum(reverse_kl, 0.0),
        tl.minimum(tl.maximum(load_sum(partials, slices, NEEDED, 2) * unit, 0.0), JS_CEILING),
        tl.minimum(tl.sqrt(load_sum(partials, slices, NEEDED, 3) * unit), 1.0),
        tl.minimum(load_sum(partials, slices, NEEDED, 4) / tl.sqrt(pp * qq), 1.0),
        load_sum(partials, slices, NEEDED, 5) * unit,
    )
    whole = log_ratio == log_ratio  # NaN if either row is broken
    for i in tl.static_range(6):
        tl.store(out + i * rows + r, tl.where(whole, measures[i], log_ratio))
    if given(saved):
        p_words = (p[0], p[1], pp * unit * unit, measures[0], measures[3], measures[4])
        q_words = (q[0], q[1], qq * unit * unit, measures[1], measures[3], measures[4])
        for j in tl.static_range(6):
            to = saved + r * 2 * SIDE_WORDS + j
            tl.store(to, tl.where(whole, p_words[j], log_ratio))
            tl.store(to + SIDE_WORDS, tl.where(whole, q_words[j], log_ratio))
