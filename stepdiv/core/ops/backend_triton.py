"""Launches the Triton kernels of stepdiv.kernels."""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor

from stepdiv.core.ops.layout import MEASURES, PARTIAL_WORDS, STATS
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.slicing import split
from stepdiv.core.ops.state import SLICE, Batch, TrackerState
from stepdiv.kernels import gradients
from stepdiv.kernels.advance import advance as advance_kernel
from stepdiv.kernels.divergences import finish_divergences, slice_divergences
from stepdiv.kernels.stats import finish_stats, slice_stats

NAME = "triton"
SLICED = True

_INTERPRETED = not isinstance(slice_stats, triton.runtime.JITFunction)

_FOR_ROWS = {"num_warps": 1, "enable_fp_fusion": True}
_FOR_SLICES = _FOR_ROWS | {"num_warps": 8}
_FOR_PAIRS = _FOR_ROWS | {"num_warps": 16}
# Left to choose, the assembler spills the top-k and unaligned variants to save registers.
_ROOMY = _FOR_SLICES | {"maxnreg": 255}


def refusal(device: torch.device) -> str | None:
    if device.type == "cuda" or (device.type == "cpu" and _INTERPRETED):
        return None
    return (
        f"it takes CUDA tensors, got one on {device}; for CPU tensors, "
        "set TRITON_INTERPRET=1 before Triton is imported"
    )


def _launch(kernel: Any, grid: tuple[int, ...], on: Tensor, options: Any, *arguments: Any) -> None:
    elsewhere = on.is_cuda and on.get_device() != torch.cuda.current_device()
    with torch.cuda.device(on.device) if elsewhere else contextlib.nullcontext():
        kernel[grid](*arguments, **options)


def _room(k: int) -> int:
    """Top-k buffers come in few sizes, since each is a compile of its own."""
    return 0 if k == 0 else 32 if k <= 32 else 256


def _aligned(rows: Tensor) -> bool:
    """Whether Triton will see that it can load 16 bytes at a time."""
    stride, step = rows.stride()
    return step == 1 and (rows.data_ptr() | stride | rows.shape[1]) % 16 == 0


def _source(rows: Rows) -> tuple[Any, ...]:
    return rows.base, rows.picks, *rows.base.stride()


def _partials(rows: Rows, slices: int, tiles: int, scale: float, k: int) -> Tensor:
    out = rows.new_floats(rows.size, slices, PARTIAL_WORDS + k)
    arguments = (*_source(rows), rows.width, tiles, scale, k, out, _room(k), _aligned(rows.base))
    _launch(slice_stats, (rows.size, slices), out, _ROOMY if k else _FOR_SLICES, *arguments)
    return out


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: float, k: int, saved: Tensor | None = None
) -> Tensor:
    out = logits.new_floats(len(STATS), logits.size)
    if logits.size:
        slices, tiles = split(logits.size, logits.width, out.device)
        partials = _partials(logits, slices, tiles, scale, k)
        arguments = (*_source(logits), logits.width, slices, scale, k, partials, tokens, out)
        _launch(finish_stats, (logits.size,), out, _FOR_ROWS, *arguments, saved, _room(k))
    return out


def divergences(p: Rows, q: Rows, saved: Tensor | None = None) -> Tensor:
    out = p.new_floats(len(MEASURES), p.size)
    if p.size:
        slices, tiles = split(p.size, p.width, out.device)
        partials = [_partials(rows, slices, tiles, 1.0, 0) for rows in (p, q)]
        sums = torch.empty_like(partials[0])
        arguments = (*_source(p), *_source(q), p.width, tiles, *partials, sums)
        wide = _aligned(p.base) and _aligned(q.base)
        _launch(
            slice_divergences,
            (p.size, slices),
            out,
            _FOR_PAIRS if wide else _ROOMY,
            *arguments,
            wide,
        )
        _launch(finish_divergences, (p.size,), out, _FOR_ROWS, slices, *partials, sums, out, saved)
    return out


def _target(rows: Rows | None) -> tuple[Any, ...]:
    return (None, None, 0) if rows is None else (rows.base, rows.picks, rows.base.stride(0))


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: float, out: Rows
) -> None:
    if logits.size:
        slices, tiles = split(logits.size, logits.width, saved.device)
        arguments = (*_source(logits), *_target(out), logits.width, tiles, scale, saved, weights)
        wide = _aligned(logits.base) and _aligned(out.base)
        kernel, grid = gradients.stats_backward, (logits.size, slices)
        _launch(kernel, grid, saved, _ROOMY, *arguments, tokens, tokens.shape[1], wide)


def divergences_backward(
    p: Rows, q: Rows, saved: Tensor, weights: Tensor, p_out: Rows | None, q_out: Rows | None
) -> None:
    if p_out and q_out and (p.base.stride(1), q.base.stride(1)) != (1, 1):
        # With strides between entries, both sides at once need more registers than there are.
        divergences_backward(p, q, saved, weights, p_out, None)
        divergences_backward(p, q, saved, weights, None, q_out)
    elif p.size:
        slices, tiles = split(p.size, p.width, saved.device)
        arguments = (*_source(p), *_source(q), *_target(p_out), *_target(q_out), p.width, tiles)
        arguments += (saved, weights, p.new_floats(p.size, slices, 2))
        wide = all(_aligned(rows.base) for rows in (p, q, p_out, q_out) if rows is not None)
        kernel, grid = gradients.divergences_backward, (p.size, slices)
        for write in (False, True):
            _launch(kernel, grid, saved, _ROOMY, *arguments, write, wide)


def advance(state: TrackerState, batch: Batch) -> None:
    strides = (0, 0) if batch.logits is None else batch.logits.stride()
    arguments = (
        *(batch.logits, *strides, batch.tokens, batch.token_stride, batch.rows, batch.flags),
        *(batch.records, batch.offset, batch.launch),
        *(state.fields, state.sums, state.pending, state.partials, *state.tables),
        *(state.slots, state.depth, state.classes, state.width, state.tables.moves.shape[2]),
        *(state.slice_width // SLICE, state.k, state.scale, batch.late, _room(state.k)),
        batch.logits is None or _aligned(batch.logits),
    )
    _launch(advance_kernel, (batch.size, state.slices), batch.records, _ROOMY, *arguments)
