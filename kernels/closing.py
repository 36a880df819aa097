"""
Turns the sums of closed steps into ln p, with a program for each row.

One launch reads each sum twice and writes it once, straight to its place in the pool. Steps close
seldom, so a second launch to split the rows would cost more than it saves.
"""

import triton
import triton.language as tl

from stepdiv.kernels.tiles import (
    LANES,
    TILE,
    find_row,
    lane_sum,
    load_tile,
    not_a_number,
    store_tile,
)

LEAST_PROBABILITY = tl.constexpr(2.0**-126)


@triton.jit
def log_normalise(
    sums: tl.tensor,
    picks: tl.tensor,
    out: tl.tensor,
    out_picks: tl.tensor,
    width: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    r, tiles = tl.program_id(0).to(tl.int64), (width + TILE - 1) // TILE
    row, to = find_row(sums, picks, r, width, RUN), find_row(out, out_picks, r, width, RUN)
    totals, tile = tl.zeros((LANES,), tl.float32), 0
    while tile < tiles:
        x = load_tile(row, 1, tile, width, RUN)
        totals += lane_sum(tl.where(x < 0, 0.0, x))  # the padding is -inf, and a NaN must stay
        tile += 1
    total, tile = tl.sum(totals), 0
    while tile < tiles:
        p = tl.maximum(load_tile(row, 1, tile, width, RUN) / total, LEAST_PROBABILITY)
        store_tile(to, tile, tl.where(total > 0, tl.log(p), not_a_number()), width, RUN)
        tile += 1
