"""Launches the Triton kernels of stepdiv.kernels."""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor

from stepdiv.kernels.advance import advance as advance_kernel
from stepdiv.kernels.divergences import finish_divergences, slice_divergences
from stepdiv.kernels.stats import finish_stats, slice_stats
from stepdiv.ops.layout import MEASURES, PARTIAL_WORDS, STATS
from stepdiv.ops.rows import Rows
from stepdiv.ops.slicing import split
from stepdiv.ops.state import SLICE, Batch, TrackerState

NAME = "triton"
SLICED = True

_INTERPRETED = not isinstance(slice_stats, triton.runtime.JITFunction)


def refusal(device: torch.device) -> str | None:
    if device.type == "cuda" or (device.type == "cpu" and _INTERPRETED):
        return None
    return (
        f"it takes CUDA tensors, got one on {device}; for CPU tensors, "
        "set TRITON_INTERPRET=1 before Triton is imported"
    )


def _launch(kernel: Any, grid: tuple[int, ...], on: Tensor, warps: int, *arguments: Any) -> None:
    elsewhere = on.is_cuda and on.get_device() != torch.cuda.current_device()
    with torch.cuda.device(on.device) if elsewhere else contextlib.nullcontext():
        kernel[grid](*arguments, num_warps=warps)


def _room(k: int) -> int:
    """Top-k buffers come in few sizes, since each is a compile of its own."""
    return 0 if k == 0 else 32 if k <= 32 else 256


def _source(rows: Rows) -> tuple[Any, ...]:
    return rows.base, rows.picks, *rows.base.stride()


def _floats(rows: Rows, *shape: int) -> Tensor:
    return rows.base.new_empty(shape, dtype=torch.float32)


def _partials(rows: Rows, slices: int, tiles: int, scale: float, k: int) -> Tensor:
    out = _floats(rows, rows.size, slices, PARTIAL_WORDS + k)
    arguments = (*_source(rows), rows.width, tiles, scale, k, out, _room(k))
    _launch(slice_stats, (rows.size, slices), out, 8, *arguments)
    return out


def token_stats(logits: Rows, tokens: Tensor | None, scale: float, k: int) -> Tensor:
    out = _floats(logits, len(STATS), logits.size)
    if logits.size:
        slices, tiles = split(logits.size, logits.width, out.device)
        partials = _partials(logits, slices, tiles, scale, k)
        arguments = (*_source(logits), logits.width, slices, scale, k, partials, tokens, out)
        _launch(finish_stats, (logits.size,), out, 1, *arguments, _room(k))
    return out


def divergences(p: Rows, q: Rows) -> Tensor:
    out = _floats(p, len(MEASURES), p.size)
    if p.size:
        slices, tiles = split(p.size, p.width, out.device)
        partials = [_partials(rows, slices, tiles, 1.0, 0) for rows in (p, q)]
        sums = torch.empty_like(partials[0])
        arguments = (*_source(p), *_source(q), p.width, tiles, *partials, sums)
        _launch(slice_divergences, (p.size, slices), out, 16, *arguments)
        _launch(finish_divergences, (p.size,), out, 1, slices, *partials, sums, out)
    return out


def advance(state: TrackerState, batch: Batch) -> None:
    strides = (0, 0) if batch.logits is None else batch.logits.stride()
    arguments = (
        *(batch.logits, *strides, batch.tokens, batch.token_stride, batch.rows, batch.include),
        *(batch.records, batch.offset, batch.launch),
        *(state.fields, state.sums, state.pending, state.partials, *state.tables),
        *(state.slots, state.depth, state.classes, state.width, state.tables.moves.shape[2]),
        *(state.slice_width // SLICE, state.k, state.scale, batch.late, _room(state.k)),
    )
    _launch(advance_kernel, (batch.size, state.slices), batch.records, 8, *arguments)
