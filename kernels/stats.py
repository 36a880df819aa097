"""Row statistics in two launches: a program for each slice of each row, then one for each row."""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.partials import (
    LOG2_E,
    PADDING,
    TILE,
    WORDS,
    find_row,
    merge_slices,
    reduce_slice,
    write_stats,
)

ROW_WORDS = tl.constexpr(layout.SAVED_ROW_WORDS)


@triton.jit(do_not_specialize=["tiles", "k"])
def slice_stats(
    logits: tl.tensor,
    picks: tl.tensor,
    stride: tl.int64,
    step: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    k: tl.tensor,
    partials: tl.tensor,
    K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    r, part = tl.program_id(0), tl.program_id(1)
    first = part * tiles
    last = tl.minimum(first + tiles, tl.cdiv(width, TILE))
    out = partials + (r.to(tl.int64) * tl.num_programs(1) + part) * (WORDS + k)
    row = find_row(logits, picks, r, stride)
    reduce_slice(row, step, width, first, last, scale * LOG2_E, k, out, None, K, WIDE)


@triton.jit(do_not_specialize=["slices", "k"], do_not_specialize_on_alignment=["tokens"])
def finish_stats(
    logits: tl.tensor,
    picks: tl.tensor,
    stride: tl.int64,
    step: tl.tensor,
    width: tl.tensor,
    slices: tl.tensor,
    scale: tl.tensor,
    k: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    K: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    token = tl.full((), PADDING, tl.int64)
    if tokens is not None:
        token = tl.load(tokens + r)
    row = find_row(logits, picks, r, stride)
    mine = partials + r * slices * (WORDS + k)
    rows = tl.num_programs(0).to(tl.int64)
    write_stats(mine, slices, k, scale, row, step, width, token, out + r, rows, K)
    if saved is not None:
        top, n, e, mean, spread, _ = merge_slices(mine, slices, k, scale * LOG2_E)
        words = (top, n, e, mean * scale, tl.maximum(spread / e * scale * scale, 0.0))
        for i in tl.static_range(ROW_WORDS):
            tl.store(saved + r * ROW_WORDS + i, tl.where(e == e, words[i], e))
