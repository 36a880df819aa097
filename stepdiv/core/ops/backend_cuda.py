"""The hand-written kernels of csrc/cuda, on torch's current stream."""

import torch
from torch import Tensor

from stepdiv.core.ops.layout import MEASURES, PARTIAL_WORDS, PLAIN_PAIR, STATS, PairOptions, Scale
from stepdiv.core.ops.rows import Rows, address, option_fields, scale_fields
from stepdiv.core.ops.slicing import split
from stepdiv.core.ops.state import SLICE, Batch, TrackerState

try:
    import stepdiv._cuda as native
except ModuleNotFoundError as error:
    raise ImportError(
        "its extension was not built, because nvcc was not found or failed when stepdiv was "
        "installed; put nvcc on PATH or set CUDA_HOME, and reinstall with `pip install -v .`"
    ) from error

NAME = "cuda"
SLICED = True

_PAIR_WORDS = 16
"""The floats in a `PairSlice` of csrc/cuda/divergences.cuh."""


def refusal(device: torch.device) -> str | None:
    if device.type != native.device_type():
        return f"it takes CUDA tensors, got one on {device}"
    return native.problem_with(device.index or 0) or None


def _on(device: torch.device, slices: int, tiles: int) -> tuple[int, int, int, int]:
    """The fields of `Launch` in csrc/cuda/ops.h."""
    index = device.index
    if index is None:  # the kernels are being run on the host, to test them
        return 0, 0, slices, tiles
    # As Triton and torch.compile do: `torch.cuda.current_stream` costs as much as a launch.
    return index, torch._C._cuda_getCurrentRawStream(index), slices, tiles


def _over(rows: Rows) -> tuple[int, int, int, int]:
    device = rows.base.device
    return _on(device, *split(rows.size or 1, rows.width, device))


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: Scale, k: int, saved: Tensor | None = None
) -> Tensor:
    on, size = _over(logits), logits.size
    out = logits.new_floats(len(STATS), size)
    partials = logits.new_floats(size, on[2], PARTIAL_WORDS + k)
    buffers = partials.data_ptr(), out.data_ptr(), address(saved)
    native.token_stats(on, logits.addresses(), address(tokens), scale_fields(scale), k, *buffers)
    return out


def divergences(
    p: Rows, q: Rows, saved: Tensor | None = None, options: PairOptions = PLAIN_PAIR
) -> Tensor:
    on, size = _over(p), p.size
    out, partials = p.new_floats(len(MEASURES), size), p.new_floats(size, on[2], _PAIR_WORDS)
    buffers = partials.data_ptr(), out.data_ptr(), address(saved)
    native.divergences(on, p.addresses(), q.addresses(), option_fields(options), *buffers)
    return out


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: Scale, out: Rows
) -> None:
    given = saved.data_ptr(), weights.data_ptr(), tokens.data_ptr(), tokens.shape[1]
    on = _over(logits)
    native.stats_backward(on, logits.addresses(), *given, scale_fields(scale), out.addresses())


def divergences_backward(
    p: Rows,
    q: Rows,
    saved: Tensor,
    weights: Tensor,
    p_out: Rows | None,
    q_out: Rows | None,
    options: PairOptions = PLAIN_PAIR,
) -> None:
    on, sides = _over(p), (p.addresses(), q.addresses())
    totals = p.new_floats(p.size, on[2])
    given = option_fields(options), saved.data_ptr(), weights.data_ptr(), totals.data_ptr()
    for side, out in enumerate((p_out, q_out)):
        if out is not None:
            own, other = sides[side], sides[1 - side]
            native.divergences_backward(on, own, other, side, *given, out.addresses())


def advance(state: TrackerState, batch: Batch) -> None:
    on = _on(batch.records.device, state.slices, state.slice_width // SLICE)
    native.advance(on, state.addresses, batch.addresses())


def log_normalise(sums: Rows, out: Rows) -> None:
    native.log_normalise(_on(out.base.device, 1, 0), sums.addresses(), out.addresses())
