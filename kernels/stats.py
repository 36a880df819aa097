"""Row statistics in two launches: a program for each slice of each row, then one for each row."""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.partials import WORDS, reduce_slice, write_stats
from stepdiv.kernels.tiles import LOG2_E, PADDING, find_row, given, load_or, own_tiles

ROW_WORDS = tl.constexpr(layout.SAVED_ROW_WORDS)
STATS = tl.constexpr(len(layout.STATS))


@triton.jit(
    do_not_specialize=["stride", "tiles", "k"],
    do_not_specialize_on_alignment=["logits", "picks", "scales"],
)
def slice_stats(
    logits: tl.tensor,
    picks: tl.tensor,
    stride: tl.int64,
    step: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    partials: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    scale = load_or(scales, r, scale)
    if scale != 0:
        first, last = own_tiles(tiles, width)
        out = partials + (r * tl.num_programs(1) + tl.program_id(1)) * (WORDS + k)
        row = find_row(logits, picks, r, stride, RUN)
        reduce_slice(row, step, width, first, last, scale * LOG2_E, k, out, None, K, RUN)


@triton.jit(
    do_not_specialize=["stride", "step", "width", "slices", "k"],
    do_not_specialize_on_alignment=["logits", "picks", "scales", "tokens", "saved"],
)
def finish_stats(
    logits: tl.tensor,
    picks: tl.tensor,
    stride: tl.int64,
    step: tl.tensor,
    width: tl.tensor,
    slices: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    K: tl.constexpr,
) -> None:
    r, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    scale = load_or(scales, r, scale)
    if scale == 0:
        tl.store(out + tl.arange(0, STATS) * rows + r, 0.0)
        return
    row, token = find_row(logits, picks, r, stride, 1), load_or(tokens, r, PADDING)
    mine = partials + r * slices * (WORDS + k)
    words = write_stats(mine, slices, k, scale, row, step, width, token, out + r, rows, K)
    if given(saved):
        total = words[2]
        for i in tl.static_range(ROW_WORDS):
            tl.store(saved + r * ROW_WORDS + i, tl.where(total == total, words[i], total))
