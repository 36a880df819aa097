"""
Row statistics in pieces that merge: a lane of a tile, a slice of a row, the row.

A piece with maximum `top` keeps, over its unmasked entries x, with d = x − top and e = 2^(rate·d):

    n, Σ e, mean = Σ e·d / Σ e, spread = Σ e·(d − mean)², Σ d

To merge pieces, shift each to the common maximum and weight it by 2^(rate·shift). The spreads add
as variances do, around the merged mean, so nothing cancels. A NaN or +inf makes Σ d NaN.
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout, state

MASKED = tl.constexpr(layout.MASKED)
PADDING = tl.constexpr(layout.PADDING)
WORDS = tl.constexpr(layout.PARTIAL_WORDS)
MOST_SLICES = tl.constexpr(state.MOST_SLICES)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
SHRINK = tl.constexpr(2.0**-32)  # Σ d is kept times this, so that it cannot overflow

# Each lane keeps its own maximum and sums, so the loop over tiles needs no barrier.
RUN = tl.constexpr(8)
TILE = tl.constexpr(state.SLICE)
LANES = tl.constexpr(state.SLICE // 8)


@triton.jit
def column(lane: tl.tensor, entry: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """
    Where in a tile a lane's entries are. Either way a lane is one thread's, and a warp reads
    whole cache lines: 16 bytes a thread where rows are aligned, and one entry where they are not.
    """
    return lane * RUN + entry if WIDE else lane + entry * LANES


@triton.jit
def find_tile(
    row: tl.tensor, step: tl.tensor, width: tl.tensor, tile: tl.tensor, WIDE: tl.constexpr
) -> tuple:
    """The addresses of a tile's [LANES, RUN] entries, and which of them are inside the row."""
    at = column(tl.arange(0, LANES)[:, None], tl.arange(0, RUN)[None, :], WIDE)
    at += tile * TILE
    return row + at.to(tl.int64) * step, at < width


@triton.jit
def load_tile(
    row: tl.tensor, step: tl.tensor, width: tl.tensor, tile: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    entries, inside = find_tile(row, step, width, tile, WIDE)
    return tl.load(entries, mask=inside, other=-INF).to(tl.float32)


@triton.jit
def load_columns(row: tl.tensor, at: tl.tensor, step: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(row + at.to(tl.int64) * step, mask=inside, other=-INF).to(tl.float32)


@triton.jit
def find_row(base: tl.tensor, picks: tl.tensor, r: tl.tensor, stride: tl.tensor) -> tl.tensor:
    r = r.to(tl.int64)
    if picks is not None:
        r = tl.load(picks + r)
    return base + r * stride


@triton.jit
def not_a_number() -> tl.tensor:
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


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
def no_largest(k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Room for the k largest values. The K − k places beyond them are never the smallest."""
    return tl.where(tl.arange(0, K) < k, -INF, INF)


@triton.jit
def keep_largest(kept: tl.tensor, x: tl.tensor, K: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, K)
    x = tl.where(x > MASKED, x, -INF)
    high, low = tl.max(x), tl.min(kept)
    while high > low:
        copies = tl.sum((x == high).to(tl.int32))
        while (copies > 0) & (high > low):
            kept = tl.where(places == tl.min(tl.where(kept == low, places, K)), high, kept)
            low = tl.min(kept)
            copies -= 1
        x = tl.where(x == high, -INF, x)
        high = tl.max(x)
    return kept


@triton.jit
def second_largest(
    row: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """It is another lane's maximum, or lies in the winning lane, which alone is read again."""
    lane = tl.max(tl.where(tops == top, tl.arange(0, LANES), 0))
    ties = tl.sum((tops == top).to(tl.int32)) - 1
    below = tl.max(tl.where(tops < top, tops, -INF))
    while first < last:
        tiles = first + tl.arange(0, 64)[:, None]
        at = tiles * TILE + column(lane, tl.arange(0, RUN)[None, :], WIDE)
        x = load_columns(row, at, step, (at < width) & (tiles < last))
        ties += tl.sum((x == top).to(tl.int32))
        below = tl.maximum(below, tl.max(tl.where(x < top, x, -INF)))
        first += 64
    return tl.where(ties > 1, top, below)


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
    WIDE: tl.constexpr,
) -> None:
    """Write the partial of tiles `first` to `last` to `out`, and the tiles to `copy` if given."""
    top = tl.full((LANES,), MASKED, tl.float32)
    n = tl.zeros((LANES,), tl.float32)
    e, ed, edd, d = n, n, n, n
    if K > 0:
        kept = no_largest(k, K)
    tile = first
    while tile < last:
        x = load_tile(row, step, width, tile, WIDE)
        if copy is not None:
            to, inside = find_tile(copy, 1, width, tile, WIDE)
            tl.store(to, x, mask=inside)
        new_top = tl.maximum(top, tl.max(x, 1))
        shift = top - new_top
        share = tl.exp2(shift * rate)
        moved = share * shift
        masked = x <= MASKED
        dx = tl.where(masked, 0.0, x - new_top[:, None])
        ex = tl.where(masked, 0.0, tl.exp2(dx * rate))
        exd = ex * dx
        edd = share * edd + 2 * moved * ed + moved * shift * e + tl.sum(exd * dx, 1)
        ed = share * ed + moved * e + tl.sum(exd, 1)
        e = share * e + tl.sum(ex, 1)
        d += n * SHRINK * shift + tl.sum(dx * SHRINK, 1)
        n += tl.sum(tl.where(masked, 0.0, 1.0), 1)
        top = new_top
        if K > 0:
            kept = keep_largest(kept, x, K)
        tile += 1

    mean = ed / tl.maximum(e, 0.5)
    whole = merge(top, n, e, mean, edd - mean * ed, d, rate)
    for i in tl.static_range(6):
        tl.store(out + i, whole[i])
    tl.store(out + 6, second_largest(row, step, width, first, last, top, whole[0], WIDE))
    if K > 0:
        tl.store(out + WORDS + tl.arange(0, K), kept, mask=tl.arange(0, K) < k)


@triton.jit
def load_word(
    partials: tl.tensor, slices: tl.tensor, k: tl.tensor, word: tl.constexpr, other: tl.constexpr
) -> tl.tensor:
    which = tl.arange(0, MOST_SLICES)
    return tl.load(partials + which * (WORDS + k) + word, mask=which < slices, other=other)


@triton.jit
def merge_slices(partials: tl.tensor, slices: tl.tensor, k: tl.tensor, rate: tl.tensor) -> tuple:
    """A row's top, n, Σ e, mean, spread and Σ d. Σ e is NaN if the row is broken."""
    top, n, e, mean, spread, d = merge(
        load_word(partials, slices, k, 0, MASKED),
        load_word(partials, slices, k, 1, 0.0),
        load_word(partials, slices, k, 2, 0.0),
        load_word(partials, slices, k, 3, 0.0),
        load_word(partials, slices, k, 4, 0.0),
        load_word(partials, slices, k, 5, 0.0),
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
) -> None:
    """Finish a row from its partials, in the order of layout.STATS."""
    rate = scale * LOG2_E
    top, n, e, mean, spread, d = merge_slices(partials, slices, k, rate)
    log_sum = tl.log(e)

    tops = load_word(partials, slices, k, 0, MASKED)
    seconds = tl.maximum(
        load_word(partials, slices, k, 6, MASKED), tl.where(tops < top, tops, -INF)
    )
    second = tl.where(tl.sum((tops == top).to(tl.int32)) > 1, top, tl.max(seconds))
    runner_up = tl.where(second > MASKED, tl.exp2((second - top) * rate), 0.0)

    inside = (token >= 0) & (token < width)
    x = load_columns(row, token, step, inside)
    logprob = tl.where(x > MASKED, (x - top) * scale - log_sum, -INF)
    logprob = tl.where(inside, logprob, tl.where(token == PADDING, 0.0, not_a_number()))

    top_mean = 0.0
    if K > 0:
        kept = no_largest(k, K)
        done = 0
        while done < slices * k:
            i = done + tl.arange(0, 1024)
            at = i // k * (WORDS + k) + WORDS + i % k
            kept = keep_largest(kept, tl.load(partials + at, mask=i < slices * k, other=-INF), K)
            done += 1024
        real = (tl.arange(0, K) < k) & (kept > MASKED)
        top_mean = tl.sum(tl.where(real, (kept - top) / tl.minimum(n, k.to(tl.float32)), 0.0))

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
