"""The hand-written kernels of csrc/cuda, on torch's current stream."""

import torch
from torch import Tensor

from stepdiv.core.ops import backend_torch
from stepdiv.core.ops.layout import MEASURES, PARTIAL_WORDS, STATS
from stepdiv.core.ops.rows import Rows, address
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

# There are no backward kernels in csrc/cuda. These two need nothing saved.
stats_backward = backend_torch.stats_backward
divergences_backward = backend_torch.divergences_backward


def refusal(device: torch.device) -> str | None:
    if device.type != native.device_type():
        return f"it takes CUDA tensors, got one on {device}"
    return native.problem_with(device.index or 0) or None


def _on(device: torch.device, slices: int, tiles: int) -> tuple[int, int, int, int]:
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return device.index or 0, stream, slices, tiles


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: float, k: int, saved: Tensor | None = None
) -> Tensor:
    out = logits.new_floats(len(STATS), logits.size)
    if logits.size:
        # Selecting the top k reads a slice again and again, so slices are then kept small.
        slices, tiles = split(1 if k else logits.size, logits.width, out.device)
        partials = logits.new_floats(logits.size, slices, PARTIAL_WORDS + k)
        on, buffers = _on(out.device, slices, tiles), (partials.data_ptr(), out.data_ptr())
        native.token_stats(on, logits.addresses(), address(tokens), scale, k, *buffers)
    return out


def divergences(p: Rows, q: Rows, saved: Tensor | None = None) -> Tensor:
    out = p.new_floats(len(MEASURES), p.size)
    if p.size:
        slices, tiles = split(p.size, p.width, out.device)
        partials = p.new_floats(3, p.size, slices, PARTIAL_WORDS)
        on = _on(out.device, slices, tiles)
        native.divergences(on, p.addresses(), q.addresses(), partials.data_ptr(), out.data_ptr())
    return out


def advance(state: TrackerState, batch: Batch) -> None:
    on = _on(batch.records.device, state.slices, state.slice_width // SLICE)
    native.advance(on, state.addresses, batch.addresses())
