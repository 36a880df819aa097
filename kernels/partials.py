"""
Row statistics in pieces that merge: a lane of a tile, a slice of a row, the row.

A piece with maximum `top` keeps, over its unmasked entries x, with d = x − top and e = 2^(rate·d):

    n, Σ e, mean = Σ e·d / Σ e, spread = Σ e·(d − mean)², Σ d

To merge pieces, shift each to the common maximum and weight it by 2^(rate·shift). The spreads add
as variances do, around the merged mean, so nothing cancels. A NaN or +inf makes Σ d NaN.
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.largest import second_largest, threshold, write_largest
from stepdiv.kernels.tiles import (
    INF,
    LANES,
    LOG2_E,
    MASKED,
    MOST_SLICES,
    PADDING,
    lane_max,
    lane_sum,
    load_columns,
    load_tile,
    load_word,
    not_a_number,
    store_tile,
)

WORDS = tl.constexpr(layout.PARTIAL_WORDS)
SHRINK = tl.constexpr(2.0**-32)  # Σ d is kept times this, so that it cannot overflow


@triton.jit
def merge(
    top: tl.tensor,
    n: tl.tensor,
    e: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    d: tl.tensor,
    rate: tl.tensor,
) -> tuple:
    new_top = tl.max(top)
    shift = top - new_top
    share = tl.exp2(shift * rate)
    mass = share * e
    new_e = tl.sum(mass)
    # Σ e is at least 1, unless everything is masked.
    new_mean = tl.sum(mass * (mean + shift)) / tl.maximum(new_e, 0.5)
    off = mean + shift - new_mean
    new_spread = tl.sum(share * spread + mass * off * off)
    return new_top, tl.sum(n), new_e, new_mean, new_spread, tl.sum(d + n * SHRINK * shift)


@triton.jit
def reduce_slice(
    row: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    rate: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Write the partial of tiles `first` to `last` to `out`, and the tiles to `copy` if given."""
    top = tl.full((LANES,), MASKED, tl.float32)
    n = tl.zeros((LANES,), tl.float32)
    e, ed, edd, d = n, n, n, n
    tile = first
    while tile < last:
        x = load_tile(row, step, tile, width, RUN)
        if copy is not None:
            store_tile(copy, tile, x, width, RUN)
        new_top = tl.maximum(top, lane_max(x))
        shift = top - new_top
        share = tl.exp2(shift * rate)
        moved = share * shift
        masked = x <= MASKED
        live, dx = tl.where(masked, 0.0, 1.0), tl.where(masked, 0.0, x - new_top[None, :, None])
        ex = tl.exp2(dx * rate)
        exd = ex * dx
        edd = share * edd + 2 * moved * ed + moved * shift * e + lane_sum(exd * dx)
        ed = share * ed + moved * e + lane_sum(exd)
        e = share * e + lane_sum(ex * live)
        d += n * SHRINK * shift + lane_sum(dx * SHRINK)
        n += lane_sum(live)
        top = new_top
        tile += 1

    mean = ed / tl.maximum(e, 0.5)
    whole = merge(top, n, e, mean, edd - mean * ed, d, rate)
    for i in tl.static_range(6):
        tl.store(out + i, whole[i])
    tl.store(out + 6, second_largest(row, step, width, first, last, top, whole[0], RUN))
    if K > 0:
        write_largest(row, step, width, first, last, top, whole[0], k, out + WORDS, K, RUN)


@triton.jit
def merge_slices(partials: tl.tensor, slices: tl.tensor, k: tl.tensor, rate: tl.tensor) -> tuple:
    """A row's top, n, Σ e, mean, spread and Σ d. Σ e is NaN if the row is broken."""
    top, n, e, mean, spread, d = merge(
        load_word(partials, slices, WORDS + k, 0, MASKED),
        load_word(partials, slices, WORDS + k, 1, 0.0),
        load_word(partials, slices, WORDS + k, 2, 0.0),
        load_word(partials, slices, WORDS + k, 3, 0.0),
        load_word(partials, slices, WORDS + k, 4, 0.0),
        load_word(partials, slices, WORDS + k, 5, 0.0),
        rate,
    )
    return top, n, tl.where((n > 0) & (d == d), e, not_a_number()), mean, spread, d


@triton.jit
def write_stats(
    partials: tl.tensor,
    slices: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    token: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    K: tl.constexpr,
) -> tuple:
    """Finish a row in the order of layout.STATS, and return what its backward pass needs."""
    rate = scale * LOG2_E
    top, n, e, mean, spread, d = merge_slices(partials, slices, k, rate)
    log_sum = tl.log(e)

    tops = load_word(partials, slices, WORDS + k, 0, MASKED)
    seconds = tl.maximum(
        load_word(partials, slices, WORDS + k, 6, MASKED), tl.where(tops < top, tops, -INF)
    )
    second = tl.where(tl.sum((tops == top).to(tl.int32)) > 1, top, tl.max(seconds))
    runner_up = tl.where(second > MASKED, tl.exp2((second - top) * rate), 0.0)

    inside = (token >= 0) & (token < width)
    x = load_columns(row, token, step, inside)
    logprob = tl.where(x > MASKED, (x - top) * scale - log_sum, -INF)
    logprob = tl.where(inside, logprob, tl.where(token == PADDING, 0.0, not_a_number()))

    top_mean = 0.0
    if K > 0:
        which, places = tl.arange(0, MOST_SLICES)[:, None], tl.arange(0, K)[None, :]
        at = which * (WORDS + k) + WORDS + places
        largest = tl.load(partials + at, mask=(which < slices) & (places < k), other=-INF)
        floor = tl.maximum(threshold(largest, top, k, row.dtype.element_ty), MASKED)
        # What is missing above the floor lies on it.
        count = tl.minimum(n, k.to(tl.float32))
        missing, each = count - tl.sum((largest > floor).to(tl.int32)), 1 / count
        top_mean = tl.sum(tl.where(largest > floor, (largest - top) * each, 0.0))
        top_mean += missing * each * (floor - top)

    stats = (
        top * scale + log_sum,
        log_sum - mean * scale,
        tl.maximum(spread / e * scale * scale, 0.0),
        tl.maximum(log_sum - d / n * scale / SHRINK - tl.log(n), 0.0),
        0.0 - log_sum,
        (1 - runner_up) / e,
        logprob,
        log_sum - top_mean * scale,
    )
    for j in tl.static_range(8):
        tl.store(out + j * out_stride, tl.where(e == e, stats[j], e))
    return top, n, e, mean * scale, stats[2]
