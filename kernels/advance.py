"""
A tracker's whole update in one launch, with a program for each slice of each row.

Adding a token's probabilities to its step needs the row's normaliser, which needs every slice.
So a launch first commits the logits that the launch before it observed, whose partials are by now
complete, and then observes the new ones. No program waits for another, and none reads what another
is writing: stepdiv/core/ops/state.py says how the memory is laid out for that.
"""

import triton
import triton.language as tl

from stepdiv.core.ops import layout
from stepdiv.kernels.partials import WORDS, merge_slices, reduce_slice, write_stats
from stepdiv.kernels.tiles import (
    LOG2_E,
    MASKED,
    PADDING,
    TILE,
    given,
    load_or,
    load_tile,
    own_tiles,
    row_at,
    store_tile,
)

STEP = tl.constexpr(layout.STEP)
RULE_STATE = tl.constexpr(layout.RULE_STATE)
TOKENS_IN_STEP = tl.constexpr(layout.TOKENS_IN_STEP)
WAITING = tl.constexpr(layout.WAITING)
TOKEN = tl.constexpr(layout.TOKEN)
FLAGS = tl.constexpr(layout.FLAGS)
CHOSEN = tl.constexpr(layout.CHOSEN)
PARITY = tl.constexpr(layout.PARITY)
NOTHING = tl.constexpr(layout.NOTHING)
ITS_TOKEN = tl.constexpr(layout.ITS_TOKEN)
NEXT_LAUNCH = tl.constexpr(layout.NEXT_LAUNCH)
ENDED = tl.constexpr(layout.ENDED)
RECORD_WORDS = tl.constexpr(layout.RECORD_WORDS)
ROOT_SUM_SCALE = tl.constexpr(layout.SUM_SCALE**0.5)


@triton.jit
def narrow(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -2147483647), 2147483647).to(tl.int32)


@triton.jit
def accumulate(
    row: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
    last: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    rate: tl.tensor,
    weight: tl.tensor,
    earlier: tl.tensor,
    sums: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    # The row of a token with no weight is not read, so it adds 0 even if it is broken.
    readable, factor = tl.where(weight > 0, width, 0), tl.where(weight > 0, weight / total, 0.0)
    while tile < last:
        x = load_tile(row, 1, tile, readable, RUN)
        # Squaring a scaled root reaches probabilities that exp2 alone would flush to 0.
        root = tl.exp2((x - top) * (rate / 2)) * ROOT_SUM_SCALE
        added = tl.where(x > MASKED, root * root, 0.0) * factor
        if earlier > 0:
            added += load_tile(sums, 1, tile, width, RUN)
        store_tile(sums, tile, added, width, RUN)
        tile += 1


@triton.jit(
    do_not_specialize=[
        *("stride", "token_stride", "offset", "launch", "late", "slots"),
        *("depth", "classes", "rule_states", "tiles", "k"),
    ],
    do_not_specialize_on_alignment=["logits", "tokens", "rows", "all_flags", "records"],
)
def advance(
    logits: tl.tensor,
    stride: tl.int64,
    column_step: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.int64,
    rows: tl.tensor,
    all_flags: tl.tensor,
    records: tl.tensor,
    offset: tl.tensor,
    launch: tl.tensor,
    late: tl.tensor,
    fields: tl.tensor,
    sums: tl.tensor,
    pending: tl.tensor,
    partials: tl.tensor,
    kinds: tl.tensor,
    moves: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    rule_states: tl.tensor,
    tiles: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    r, part, slices = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    record = records + (offset + r) * RECORD_WORDS
    slot = load_or(rows, r, r)
    if (slot < 0) | (slot >= slots - 1):
        tl.store(record, narrow(slot), mask=part == 0)
        return

    new_token = narrow(load_or(tokens, r * token_stride, PADDING))
    new_flags = load_or(all_flags, r, CHOSEN).to(tl.int32)

    mine, apart = fields + part * slots + slot, slices * slots
    step, rule_state = tl.load(mine + STEP * apart), tl.load(mine + RULE_STATE * apart)
    earlier, waiting = tl.load(mine + TOKENS_IN_STEP * apart), tl.load(mine + WAITING * apart)
    token, flags = tl.load(mine + TOKEN * apart), tl.load(mine + FLAGS * apart)
    parity = tl.load(mine + PARITY * apart)
    ready = waiting == NEXT_LAUNCH
    if late == 1:
        token, flags = tl.where(ready, token, new_token), tl.where(ready, flags, new_flags)
        ready = waiting != NOTHING

    rate = scale * LOG2_E
    row = pending + slot * width
    half = slices * (WORDS + k)
    first, last = own_tiles(tiles, width)

    if ready & (token != PADDING) & (rule_state != ENDED):
        inside = (token >= 0) & (token < width)
        kind = tl.load(kinds + token, mask=inside, other=0)
        move = tl.load(moves + (kind // 2 * 4 + flags) * rule_states + rule_state)
        rule_state = tl.where((kind & flags & 1) == 1, ENDED, move // 4)
        include = move // 2 % 2
        step += move % 2
        earlier *= 1 - move % 2

        observed = partials + (slot * 2 + parity) * half
        top, _, total, _, _, _ = merge_slices(observed, slices, k, rate)
        c = 0
        while c < classes:
            weight = tl.load(weights + c * width + token, mask=inside & (include == 1), other=0.0)
            if (weight > 0) | (earlier == 0):
                to = sums + ((slot * depth + step % depth) * classes + c) * width
                accumulate(row, width, first, last, top, total, rate, weight, earlier, to, RUN)
            c += 1
        earlier += 1

        # The token's logit is about to be overwritten, so the program that owns it reports.
        if part == tl.where(inside, token // (tiles * TILE), 0):
            head = (slot.to(tl.int32), token, step, 2 * launch + include)
            for i in tl.static_range(4):
                tl.store(record + i, head[i])
            stats = (record + 4).to(tl.pointer_type(tl.float32))
            write_stats(observed, slices, k, scale, row, 1, width, token, stats, 1, K)
    else:
        tl.store(record, -1, mask=part == 0)

    tl.debug_barrier()  # every thread has read the old fields and the old logits
    waiting = tl.full((), NOTHING, tl.int32)
    if given(logits) & (rule_state != ENDED):
        parity = 1 - parity
        out = partials + (slot * 2 + parity) * half + part * (WORDS + k)
        source = row_at(logits, r * stride, RUN)
        reduce_slice(source, column_step, width, first, last, rate, k, out, row, K, RUN)
        waiting = tl.where(late == 1, ITS_TOKEN, NEXT_LAUNCH)
    updated = (step, rule_state, earlier, waiting, new_token, new_flags, parity)
    for i in tl.static_range(7):
        tl.store(mine + i * apart, updated[i])
