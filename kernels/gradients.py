"""
The backward kernels, with a program for each slice of each row. stepdiv/core/ops/gradients.py has
the formulas, and csrc/layout.h the order of what the forward kernels save.

Masked entries get 0. A row with no weight or a scale of 0 is not read, and so is masked throughout.
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.divergences import LOWEST, SIDE_WORDS, divide
from stepdiv.kernels.normalisers import COSINE, ENTROPY_DIFF, HELLINGER, JS, KL, REVERSE_KL
from stepdiv.kernels.stats import ROW_WORDS
from stepdiv.kernels.tiles import (
    INF,
    LANES,
    LOG2_E,
    MASKED,
    PADDING,
    TILE,
    find_row,
    given,
    lane_sum,
    load_columns,
    load_or,
    load_tile,
    load_word,
    not_a_number,
    own_tiles,
    store_tile,
)

DENSE = tl.constexpr(layout.DENSE_STATS)
WEIGHTS = tl.constexpr(len(layout.MEASURES))
TOKENS_AT_ONCE = tl.constexpr(64)


@triton.jit
def load_tokens(tokens: tl.tensor, weights: tl.tensor, start: tl.tensor, count: tl.tensor) -> tuple:
    """Some of a row's tokens: their places in the list, their ids and their weights."""
    j = start + tl.arange(0, TOKENS_AT_ONCE)
    ids = tl.load(tokens + j, mask=j < count, other=PADDING)
    return j, ids, tl.load(weights + DENSE + j, mask=j < count, other=0.0)


@triton.jit
def dense_gradient(x: tl.tensor, scale: tl.tensor, slope: tl.tuple) -> tl.tensor:
    top, mean, share, of_square, of_u, of_p, level = slope
    d = tl.maximum((x - top) * scale, -200.0)  # p is 0 there, and u² must stay finite
    u = d - mean
    return tl.exp2(d * LOG2_E) * share * ((of_square * u + of_u) * u + of_p) - level


@triton.jit(
    do_not_specialize=["stride", "out_stride", "tiles", "count"],
    do_not_specialize_on_alignment=[
        *("logits", "picks", "out", "out_picks", "scales", "saved", "weights", "tokens")
    ],
)
def stats_backward(
    logits: tl.tensor,
    picks: tl.tensor,
    stride: tl.int64,
    step: tl.tensor,
    out: tl.tensor,
    out_picks: tl.tensor,
    out_stride: tl.int64,
    width: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    saved: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    row, out = find_row(logits, picks, r, stride, RUN), find_row(out, out_picks, r, out_stride, RUN)
    scale = load_or(scales, r, scale)
    saved += r * ROW_WORDS
    weights += r * (DENSE + count)
    tokens += r * count

    spikes = tl.zeros((TOKENS_AT_ONCE,), tl.float32)
    sizes, start, readable = spikes, 0, tl.where(scale == 0, 0, width)
    while start < count:
        _, ids, spike = load_tokens(tokens, weights, start, count)
        inside = (ids >= 0) & (ids < width)
        masked = load_columns(row, ids, step, inside & (ids < readable)) <= MASKED
        spike = tl.where(tl.where(inside, masked, ids == PADDING), 0.0, spike)
        spikes += tl.where(inside | (spike == 0), spike, not_a_number())
        sizes += tl.abs(spike)
        start += TOKENS_AT_ONCE
    logsumexp, entropy = tl.load(weights), tl.load(weights + 1)
    spread, certainty = tl.load(weights + 2), tl.load(weights + 3)
    size = tl.abs(logsumexp) + tl.abs(entropy) + tl.abs(spread) + tl.abs(certainty) + tl.sum(sizes)
    readable = tl.where(size == 0, 0, readable)
    slope = (
        tl.load(saved),
        tl.load(saved + 3),
        tl.div_rn(1.0, tl.load(saved + 2)),
        spread,
        2 * spread - entropy,
        logsumexp - tl.sum(spikes) + certainty - spread * tl.load(saved + 4),
        certainty / tl.load(saved + 1),
    )

    first, last = own_tiles(tiles, width)
    tile = first
    while tile < last:
        x = load_tile(row, step, tile, readable, RUN)
        gradient = tl.where(x <= MASKED, 0.0, dense_gradient(x, scale, slope) * scale)
        store_tile(out, tile, gradient, width, RUN)
        tile += 1

    # The tokens' own entries are written again, each by its first place in the list.
    tl.debug_barrier()
    start = 0
    while start < count:
        places, own, own_weights = load_tokens(tokens, weights, start, count)
        mine = (own >= first * TILE) & (own < tl.minimum(last * TILE, readable))
        if tl.max(mine.to(tl.int32)) == 1:
            total, earliest, other = tl.zeros_like(own_weights), places, 0
            while other < count:
                j, others, their_weights = load_tokens(tokens, weights, other, count)
                same = own[:, None] == others[None, :]
                total += tl.sum(tl.where(same, their_weights[None, :], 0.0), 1)
                earliest = tl.minimum(earliest, tl.min(tl.where(same, j[None, :], count), 1))
                other += TOKENS_AT_ONCE
            logit = load_columns(row, own, step, mine & (earliest == places))
            whole = (dense_gradient(logit, scale, slope) + total) * scale
            tl.store(out + own, whole, mask=logit > MASKED)
        start += TOKENS_AT_ONCE


@triton.jit
def side_slope(saved: tl.tensor, weights: tl.tensor, scale: tl.tensor, SIDE: tl.constexpr) -> tuple:
    """A side's maximum, normaliser, log ratio and pivot, and then the factors of its terms."""
    own, other = saved + SIDE * SIDE_WORDS, saved + (1 - SIDE) * SIDE_WORDS
    total, squares, kl = tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    of_kl, hellinger, cosine = tl.load(weights + SIDE), tl.load(own + 4), tl.load(weights + 4)
    log_ratio = tl.log(total / tl.load(other + 1))
    return (
        tl.load(own),
        tl.div_rn(1.0, tl.sqrt_rn(total)),
        log_ratio,
        tl.load(other) - (log_ratio + tl.where(kl == INF, 0.0, kl)) / scale,
        tl.where((kl == INF) & (of_kl != 0), not_a_number(), of_kl),
        tl.load(weights + 1 - SIDE),
        tl.load(weights + 2),
        tl.where(hellinger == 0, 0.0, tl.load(weights + 3) / (4 * hellinger)),
        cosine / tl.sqrt(squares * tl.load(other + 2)),
        cosine * tl.load(own + 5) / squares,
        tl.load(weights + 5) * (1 - 2 * SIDE),
    )


@triton.jit
def side_terms(
    x: tl.tensor,
    y: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    slope: tl.tuple,
    other_top: tl.tensor,
    share: tl.tensor,
    other_share: tl.tensor,
    MEASURES: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """x, a and `share` are the side's own logits, √p and share of the mixture."""
    top, _, log_ratio, pivot, kl, reverse_kl, js, hellinger, cross, square, entropy = slope
    d, p = tl.maximum((x - top) * scale, LOWEST), a * a
    # Whichever way the compiler fuses these, equal entries must give exactly 0.
    apart = tl.where(a == b, 0.0, a - b)
    terms = 0.0
    if (REVERSE_KL if SIDE else KL) & MEASURES:
        terms += p * kl * (d - tl.maximum((y - pivot) * scale, LOWEST))
    if (KL if SIDE else REVERSE_KL) & MEASURES:
        terms += apart * reverse_kl * (a + b)
    if JS & MEASURES:
        ratio = divide(tl.minimum(a, b), tl.maximum(tl.maximum(a, b), 1e-30))
        gap = tl.where(a < b, d - (y - other_top) * scale - log_ratio, 0.0)
        larger, smaller = tl.where(a < b, other_share, share), tl.where(a < b, share, other_share)
        mixture = tl.maximum(larger + smaller * ratio * ratio, 1e-37)  # over the larger side
        terms += p * (js * share) * (gap - tl.log(mixture))
    if HELLINGER & MEASURES:
        terms += hellinger * a * apart
    if COSINE & MEASURES:
        terms += p * (cross * b * b - square * p)
    if ENTROPY_DIFF & MEASURES:
        terms += p * entropy * d
    return terms


@triton.jit(
    do_not_specialize=["p_stride", "q_stride", "p_out_stride", "q_out_stride", "tiles"],
    do_not_specialize_on_alignment=[
        *("p_logits", "p_picks", "q_logits", "q_picks", "p_out", "p_out_picks"),
        *("q_out", "q_out_picks", "scales", "saved", "weights"),
    ],
)
def divergences_backward(
    p_logits: tl.tensor,
    p_picks: tl.tensor,
    p_stride: tl.int64,
    p_step: tl.tensor,
    q_logits: tl.tensor,
    q_picks: tl.tensor,
    q_stride: tl.int64,
    q_step: tl.tensor,
    p_out: tl.tensor,
    p_out_picks: tl.tensor,
    p_out_stride: tl.int64,
    q_out: tl.tensor,
    q_out_picks: tl.tensor,
    q_out_stride: tl.int64,
    width: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    p_share: tl.tensor,
    q_share: tl.tensor,
    saved: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    WRITE: tl.constexpr,
    MEASURES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """
    Launched to sum the terms by slice into `totals`, and then to WRITE the gradients. Without
    `totals`, the terms are taken to sum to 0.
    """
    r, part, slices = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    p_row = find_row(p_logits, p_picks, r, p_stride, RUN)
    q_row = find_row(q_logits, q_picks, r, q_stride, RUN)
    scale, summed = load_or(scales, r, scale), tl.where(given(totals), slices, 0)
    saved += r * 2 * SIDE_WORDS
    weights += r * WEIGHTS
    totals += r * slices * 2
    p_slope, q_slope = side_slope(saved, weights, scale, 0), side_slope(saved, weights, scale, 1)
    size = tl.abs(tl.load(weights))
    for i in tl.static_range(1, WEIGHTS):
        size += tl.abs(tl.load(weights + i))
    readable, rate = tl.where((size == 0) | (scale == 0), 0, width), scale * (LOG2_E / 2)
    if WRITE:
        p_total = tl.sum(load_word(totals, summed, 2, 0, 0.0))
        q_total = tl.sum(load_word(totals, summed, 2, 1, 0.0))
    else:
        p_total, q_total = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)

    tile, last = own_tiles(tiles, width)
    while tile < last:
        x = load_tile(p_row, p_step, tile, readable, RUN)
        y = load_tile(q_row, q_step, tile, readable, RUN)
        a = tl.where(x <= MASKED, 0.0, tl.exp2((x - p_slope[0]) * rate) * p_slope[1])
        b = tl.where(y <= MASKED, 0.0, tl.exp2((y - q_slope[0]) * rate) * q_slope[1])
        if p_out is not None:
            t = side_terms(x, y, a, b, scale, p_slope, q_slope[0], p_share, q_share, MEASURES, 0)
            if WRITE:
                t = tl.where(x <= MASKED, 0.0, (t - a * a * p_total) * scale)
                store_tile(find_row(p_out, p_out_picks, r, p_out_stride, RUN), tile, t, width, RUN)
            else:
                p_total += lane_sum(t)
        if q_out is not None:
            t = side_terms(y, x, b, a, scale, q_slope, p_slope[0], q_share, p_share, MEASURES, 1)
            if WRITE:
                t = tl.where(y <= MASKED, 0.0, (t - b * b * q_total) * scale)
                store_tile(find_row(q_out, q_out_picks, r, q_out_stride, RUN), tile, t, width, RUN)
            else:
                q_total += lane_sum(t)
        tile += 1

    if not WRITE:
        tl.store(totals + 2 * part, tl.sum(p_total))
        tl.store(totals + 2 * part + 1, tl.sum(q_total))
