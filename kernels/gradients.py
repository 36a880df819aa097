"""
The backward kernels, with a program for each slice of each row. stepdiv/core/ops/gradients.py has
the formulas, and csrc/layout.h the order of what the forward kernels save.
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.divergences import SIDE_WORDS
from stepdiv.kernels.partials import (
    INF,
    LANES,
    LOG2_E,
    MASKED,
    MOST_SLICES,
    PADDING,
    TILE,
    find_row,
    find_tile,
    load_columns,
    load_tile,
    not_a_number,
)
from stepdiv.kernels.stats import ROW_WORDS

DENSE = tl.constexpr(layout.DENSE_STATS)
MEASURES = tl.constexpr(len(layout.MEASURES))


@triton.jit
def store_tile(
    row: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
    x: tl.tensor,
    gradient: tl.tensor,
    weight: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    """Masked entries get 0, and so does a row with no weight, even if it is broken."""
    to, inside = find_tile(row, 1, width, tile, WIDE)
    tl.store(to, tl.where(x <= MASKED, 0.0, tl.where(weight == 0, 0.0, gradient)), mask=inside)


@triton.jit(do_not_specialize=["tiles", "count"], do_not_specialize_on_alignment=["tokens"])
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
    saved: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    row, out = find_row(logits, picks, r, stride), find_row(out, out_picks, r, out_stride)
    saved += r * ROW_WORDS
    weights += r * (DENSE + count)
    tokens += r * count
    top, n, total, mean = tl.load(saved), tl.load(saved + 1), tl.load(saved + 2), tl.load(saved + 3)
    of_p, entropy = tl.load(weights), tl.load(weights + 1)
    spread, certainty = tl.load(weights + 2), tl.load(weights + 3)
    weight = tl.abs(of_p) + tl.abs(entropy) + tl.abs(spread) + tl.abs(certainty)
    j = 0
    while j < count:
        token = tl.load(tokens + j)
        inside = (token >= 0) & (token < width)
        masked = load_columns(row, token, step, inside) <= MASKED
        spike = tl.where(
            tl.where(inside, masked, token == PADDING), 0.0, tl.load(weights + DENSE + j)
        )
        of_p -= tl.where(inside | (spike == 0), spike, not_a_number())
        weight += tl.abs(spike)
        j += 1
    of_p += certainty - spread * tl.load(saved + 4)
    share, level = tl.div_rn(1.0, total), certainty / n

    tile = tl.program_id(1) * tiles
    last = tl.minimum(tile + tiles, tl.cdiv(width, TILE))
    while tile < last:
        x = load_tile(row, step, width, tile, WIDE)
        d = tl.maximum((x - top) * scale, -200.0)  # p is 0 there, and u² must stay finite
        u = d - mean
        p = tl.exp2(d * LOG2_E) * share
        gradient = p * ((spread * u + (2 * spread - entropy)) * u + of_p) - level
        columns, _ = find_tile(0, 1, width, tile, WIDE)
        j = 0
        while j < count:
            gradient += tl.where(columns == tl.load(tokens + j), tl.load(weights + DENSE + j), 0.0)
            j += 1
        store_tile(out, width, tile, x, gradient * scale, weight, WIDE)
        tile += 1


@triton.jit
def side_slope(saved: tl.tensor, weights: tl.tensor, SIDE: tl.constexpr) -> tuple:
    """A side's maximum, normaliser, log ratio and pivot, and then the factors of its terms."""
    own, other = saved + SIDE * SIDE_WORDS, saved + (1 - SIDE) * SIDE_WORDS
    total, squares, kl = tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    hellinger, cosine = tl.load(own + 4), tl.load(weights + 4)
    log_ratio = tl.log(total / tl.load(other + 1))
    return (
        tl.load(own),
        tl.div_rn(1.0, tl.sqrt_rn(total)),
        log_ratio,
        tl.load(other) - log_ratio - tl.where(kl == INF, 0.0, kl),
        tl.where(kl == INF, 0.0, tl.load(weights + SIDE)),
        tl.where(tl.load(other + 3) == INF, 0.0, tl.load(weights + 1 - SIDE)),
        tl.load(weights + 2) / 2,
        tl.where(hellinger == 0, 0.0, tl.load(weights + 3) / (4 * hellinger)),
        cosine / tl.sqrt(squares * tl.load(other + 2)),
        cosine * tl.load(own + 5) / squares,
        tl.load(weights + 5) * (1 - 2 * SIDE),
    )


@triton.jit
def side_terms(
    x: tl.tensor, y: tl.tensor, a: tl.tensor, b: tl.tensor, slope: tl.tuple, other_top: tl.tensor
) -> tl.tensor:
    """x and a are the side's own logits and √p, and y and b the other's."""
    top, _, log_ratio, pivot, kl, reverse_kl, js, hellinger, cross, square, entropy = slope
    d, p = tl.maximum(x, MASKED) - top, a * a
    # Whichever way the compiler fuses these, equal entries must give exactly 0.
    apart = tl.where(a == b, 0.0, a - b)
    ratio = tl.minimum(a, b) / tl.maximum(tl.maximum(a, b), 1e-30)
    gap = tl.where(a < b, d - (y - other_top) - log_ratio, 0.0)
    terms = p * kl * (d - (tl.maximum(y, MASKED) - pivot)) + apart * reverse_kl * (a + b)
    terms += p * js * (gap - tl.log(0.5 + 0.5 * ratio * ratio)) + p * entropy * d
    return terms + p * (cross * b * b - square * p) + hellinger * a * apart


@triton.jit
def sum_slices(totals: tl.tensor, slices: tl.tensor) -> tl.tensor:
    which = tl.arange(0, MOST_SLICES)
    return tl.sum(tl.load(totals + 2 * which, mask=which < slices, other=0.0))


@triton.jit(do_not_specialize=["tiles"])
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
    saved: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    WRITE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Launched twice: to sum the terms by slice into `totals`, and then to WRITE the gradients."""
    r, part, slices = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    p_row = find_row(p_logits, p_picks, r, p_stride)
    q_row = find_row(q_logits, q_picks, r, q_stride)
    saved += r * 2 * SIDE_WORDS
    weights += r * MEASURES
    totals += r * slices * 2
    p_slope, q_slope = side_slope(saved, weights, 0), side_slope(saved, weights, 1)
    weight = tl.abs(tl.load(weights))
    for i in tl.static_range(1, MEASURES):
        weight += tl.abs(tl.load(weights + i))
    if WRITE:
        p_total, q_total = sum_slices(totals, slices), sum_slices(totals + 1, slices)
    else:
        p_total, q_total = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)

    tile = part * tiles
    last = tl.minimum(tile + tiles, tl.cdiv(width, TILE))
    while tile < last:
        x = load_tile(p_row, p_step, width, tile, WIDE)
        y = load_tile(q_row, q_step, width, tile, WIDE)
        a = tl.where(x > MASKED, tl.exp2((x - p_slope[0]) * (LOG2_E / 2)) * p_slope[1], 0.0)
        b = tl.where(y > MASKED, tl.exp2((y - q_slope[0]) * (LOG2_E / 2)) * q_slope[1], 0.0)
        if p_out is not None:
            terms = side_terms(x, y, a, b, p_slope, q_slope[0])
            if WRITE:
                p_to = find_row(p_out, p_out_picks, r, p_out_stride)
                store_tile(p_to, width, tile, x, terms - a * a * p_total, weight, WIDE)
            else:
                p_total += tl.sum(terms, 1)
        if q_out is not None:
            terms = side_terms(y, x, b, a, q_slope, p_slope[0])
            if WRITE:
                q_to = find_row(q_out, q_out_picks, r, q_out_stride)
                store_tile(q_to, width, tile, y, terms - b * b * q_total, weight, WIDE)
            else:
                q_total += tl.sum(terms, 1)
        tile += 1

    if not WRITE:
        tl.store(totals + 2 * part, tl.sum(p_total))
        tl.store(totals + 2 * part + 1, tl.sum(q_total))
