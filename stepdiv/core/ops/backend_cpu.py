"""The SIMD kernels of csrc/cpu, on torch's own threads."""

import ctypes

import torch
from torch import Tensor

from stepdiv.core.ops import backend_torch
from stepdiv.core.ops.layout import MEASURES, PLAIN_PAIR, STATS, PairOptions, Scale
from stepdiv.core.ops.rows import Rows, address
from stepdiv.core.ops.state import Batch, TrackerState

try:
    import stepdiv._cpu as native
except ImportError as error:
    raise ImportError(f"its extension is not built ({error}); run `pip install .`") from error

NAME = "cpu"
SLICED = False

_NO_ROWS = (0,) * 7

_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
native.use_thread_pool(ctypes.cast(_parallel_for, ctypes.c_void_p).value or 0)


def refusal(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it takes CPU tensors, got one on {device}"


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: Scale, k: int, saved: Tensor | None = None
) -> Tensor:
    if isinstance(scale, Tensor):
        return backend_torch.token_stats(logits, tokens, scale, k, saved)
    rows = logits.addresses()  # the third is their number
    out, threads = logits.new_floats(len(STATS), rows[2]), torch.get_num_threads()
    if saved is None:
        native.token_stats(rows, address(tokens), scale, k, out.data_ptr(), threads)
    else:
        native.token_stats(rows, address(tokens), scale, k, out.data_ptr(), threads, address(saved))
    return out


def divergences(
    p: Rows, q: Rows, saved: Tensor | None = None, options: PairOptions = PLAIN_PAIR
) -> Tensor:
    if isinstance(options.scale, Tensor) or options != PLAIN_PAIR:
        return backend_torch.divergences(p, q, saved, options)
    rows = p.addresses()
    out, threads = p.new_floats(len(MEASURES), rows[2]), torch.get_num_threads()
    if saved is None:
        native.divergences(rows, q.addresses(), out.data_ptr(), threads)
    else:
        native.divergences(rows, q.addresses(), out.data_ptr(), threads, address(saved))
    return out


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: Scale, out: Rows
) -> None:
    if isinstance(scale, Tensor):
        return backend_torch.stats_backward(logits, saved, weights, tokens, scale, out)
    given = (saved.data_ptr(), weights.data_ptr(), tokens.data_ptr(), tokens.shape[1], scale)
    native.stats_backward(logits.addresses(), *given, out.addresses(), torch.get_num_threads())


def divergences_backward(
    p: Rows,
    q: Rows,
    saved: Tensor,
    weights: Tensor,
    p_out: Rows | None,
    q_out: Rows | None,
    options: PairOptions = PLAIN_PAIR,
) -> None:
    if isinstance(options.scale, Tensor) or options != PLAIN_PAIR:
        return backend_torch.divergences_backward(p, q, saved, weights, p_out, q_out, options)
    given = (p.addresses(), q.addresses(), saved.data_ptr(), weights.data_ptr())
    p_to, q_to = (_NO_ROWS if out is None else out.addresses() for out in (p_out, q_out))
    native.divergences_backward(*given, p_to, q_to, torch.get_num_threads())


def advance(state: TrackerState, batch: Batch) -> None:
    native.advance(state.addresses, batch.addresses(), torch.get_num_threads())
