"""Launches the Triton kernels of stepdiv.kernels."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from stepdiv.core.ops.dispatch import CannotLaunchError
from stepdiv.core.ops.layout import MEASURES, PARTIAL_WORDS, PLAIN_PAIR, STATS, PairOptions, Scale
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.slicing import split
from stepdiv.core.ops.state import SLICE, Batch, TrackerState
from stepdiv.kernels import closing, gradients
from stepdiv.kernels.advance import advance as advance_kernel
from stepdiv.kernels.divergences import compare_pairs
from stepdiv.kernels.normalisers import KL, ONE_PASS, PAIR_WORDS, REVERSE_KL, slice_normalisers
from stepdiv.kernels.stats import finish_stats, slice_stats
from stepdiv.kernels.tiles import LANES

NAME = "triton"
SLICED = True

_INTERPRETED = not isinstance(slice_stats, triton.runtime.JITFunction)

_first_launches: dict[torch.device, str | None] = {}
"""Why the first launch on each device failed, or None if it did not."""


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def refusal(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and _INTERPRETED):
        return (
            f"it takes CUDA tensors, got one on {device}; for CPU tensors, "
            "set TRITON_INTERPRET=1 before Triton is imported"
        )
    try:
        _options(LANES.value)  # starts Triton's driver, which needs a C compiler
    except Exception as error:
        return f"its driver did not start ({_describe(error)})"
    return _first_launches.get(device)


@functools.cache
def _options(threads: int) -> dict[str, Any]:
    if _INTERPRETED:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    options = {"num_warps": max(1, threads // target.warp_size), "enable_fp_fusion": True}
    # Left to choose, NVIDIA's assembler spills some variants to save registers.
    return options | {"maxnreg": 255} if target.backend == "cuda" else options


def _run(
    kernel: Any, grid: tuple[int, ...], device: torch.device, options: Any, *arguments: Any
) -> None:
    if device.index is None or device.index == torch.cuda.current_device():
        kernel.run(*arguments, grid=grid, warmup=False, **options)
    else:
        with torch.cuda.device(device):
            kernel.run(*arguments, grid=grid, warmup=False, **options)


def _launch(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *arguments: Any,
    threads: int = LANES.value,
) -> None:
    try:
        _run(kernel, grid, device, _options(threads), *arguments)
    except Exception as error:
        if device in _first_launches and _first_launches[device] is None:
            raise
        cause = _first_launches[device] = f"its first kernel did not start ({_describe(error)})"
        raise CannotLaunchError(f'backend "triton" cannot be used: {cause}') from error
    _first_launches[device] = None


@functools.cache
def _null(device: torch.device, dtype: torch.dtype) -> Tensor:
    """What stands for an absent argument: an empty tensor's address is 0."""
    return torch.empty(0, dtype=dtype, device=device)


def _optional(tensor: Tensor | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    return _null(device, dtype) if tensor is None else tensor


def _room(k: int) -> int:
    """Top-k buffers come in few sizes, since each is a compile of its own."""
    return 0 if k == 0 else 32 if k <= 32 else 256


def _run_length(*tensors: Tensor) -> int:
    """The RUN of kernels/tiles.py: how many entries of each of these a thread loads at once."""
    run = 8
    for rows in tensors:
        stride, step = rows.stride()
        if step != 1 or (rows.data_ptr() | stride | rows.shape[1]) % 16:
            return 1
        run = min(run, 16 // rows.itemsize)
    return run


def _source(rows: Rows, device: torch.device) -> tuple[Any, ...]:
    return rows.base, _optional(rows.picks, device, torch.int64), *rows.base.stride()


def _target(rows: Rows | None, device: torch.device) -> tuple[Any, ...]:
    return (None, None, 0) if rows is None else _source(rows, device)[:3]


def _scale(scale: Scale, device: torch.device) -> tuple[float, Tensor]:
    return (1.0, scale) if isinstance(scale, Tensor) else (scale, _null(device, torch.float32))


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: Scale, k: int, saved: Tensor | None = None
) -> Tensor:
    size, width, device = logits.size, logits.width, logits.base.device
    out = logits.new_floats(len(STATS), size)
    if size:
        slices, tiles = split(size, width, device)
        partials = logits.new_floats(size, slices, PARTIAL_WORDS + k)
        source = (*_source(logits, device), width)
        given: tuple[Any, ...] = (*_scale(scale, device), k, partials)
        _launch(
            slice_stats,
            (size, slices),
            device,
            *source,
            tiles,
            *given,
            _room(k),
            _run_length(logits.base),
        )
        given += (
            _optional(tokens, device, torch.int64),
            out,
            _optional(saved, device, torch.float32),
        )
        threads = LANES.value if k else 32
        _launch(finish_stats, (size,), device, *source, slices, *given, _room(k), threads=threads)
    return out


def divergences(
    p: Rows, q: Rows, saved: Tensor | None = None, options: PairOptions = PLAIN_PAIR
) -> Tensor:
    size, device, (scale, measures, beta) = p.size, p.base.device, options
    out = p.new_floats(len(MEASURES), size)
    if size:
        (slices, tiles), run = split(size, p.width, device), _run_length(p.base, q.base)
        arguments = (
            *_source(p, device),
            *_source(q, device),
            p.width,
            tiles,
            *_scale(scale, device),
        )
        arguments += (p.new_floats(size, slices, PAIR_WORDS.value),)
        gaps = 0 if measures & ~ONE_PASS.value else measures
        _launch(slice_normalisers, (size, slices), device, *arguments, gaps, run)
        arguments += (slices, beta, out, _optional(saved, device, torch.float32))
        if not gaps:
            _launch(
                compare_pairs, (size, slices), device, *arguments, 0, measures, beta == 0.5, run
            )
        _launch(compare_pairs, (size,), device, *arguments, 1, measures, beta == 0.5, run)
    return out


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: Scale, out: Rows
) -> None:
    size, device = logits.size, saved.device
    if size:
        slices, tiles = split(size, logits.width, device)
        arguments = (*_source(logits, device), *_target(out, device), logits.width, tiles)
        arguments += (*_scale(scale, device), saved, weights, tokens, tokens.shape[1])
        run = _run_length(logits.base, out.base)
        _launch(gradients.stats_backward, (size, slices), device, *arguments, run)


def divergences_backward(
    p: Rows,
    q: Rows,
    saved: Tensor,
    weights: Tensor,
    p_out: Rows | None,
    q_out: Rows | None,
    options: PairOptions = PLAIN_PAIR,
) -> None:
    size, device, (scale, measures, beta) = p.size, saved.device, options
    run = _run_length(*(rows.base for rows in (p, q, p_out, q_out) if rows is not None))
    if p_out and q_out and run == 1:
        # Read an entry at a time, both sides at once need more registers than there are.
        divergences_backward(p, q, saved, weights, p_out, None, options)
        divergences_backward(p, q, saved, weights, None, q_out, options)
    elif size:
        slices, tiles = split(size, p.width, device)
        # By a KL's second side alone, the terms are q − p, whose sum needs no pass.
        plain = (measures == KL.value and not p_out) or (measures == REVERSE_KL.value and not q_out)
        totals = _null(device, torch.float32) if plain else p.new_floats(size, slices, 2)
        arguments = (*_source(p, device), *_source(q, device))
        arguments += (*_target(p_out, device), *_target(q_out, device), p.width, tiles)
        arguments += (*_scale(scale, device), beta, 1 - beta, saved, weights, totals)
        for write in (True,) if plain else (False, True):
            kernel = gradients.divergences_backward
            _launch(kernel, (size, slices), device, *arguments, write, measures, run)


def advance(state: TrackerState, batch: Batch) -> None:
    pending, device = state.pending, batch.records.device
    # A launch with no logits must look like the others, or it would be compiled apart.
    like = pending if batch.logits is None else batch.logits
    flags = _null(device, torch.uint8) if batch.flags is None else batch.flags.view(torch.uint8)
    arguments = (
        *(_optional(batch.logits, device, pending.dtype), *like.stride()),
        *(_optional(batch.tokens, device, torch.int64), batch.token_stride),
        *(_optional(batch.rows, device, torch.int64), flags),
        *(batch.records, batch.offset, batch.launch, int(batch.late)),
        *(state.fields, state.sums, pending, state.partials, *state.tables),
        *(state.slots, state.depth, state.classes, state.width, state.tables.moves.shape[2]),
        *(state.slice_width // SLICE, state.k, state.scale),
        *(_room(state.k), _run_length(like, pending)),
    )
    _launch(advance_kernel, (batch.size, state.slices), device, *arguments)


def log_normalise(sums: Rows, out: Rows) -> None:
    device, run = out.base.device, _run_length(sums.base, out.base)
    arguments = (*_source(sums, device)[:2], *_source(out, device)[:2], sums.width, run)
    _launch(closing.log_normalise, (sums.size,), device, *arguments)
