"""The SIMD kernels of csrc/cpu, on torch's own threads."""

import ctypes

import torch
from torch import Tensor

from stepdiv.core.ops.layout import MEASURES, PLAIN_PAIR, STATS, PairOptions, Scale
from stepdiv.core.ops.rows import Rows, address, option_fields, scale_fields
from stepdiv.core.ops.state import Batch, TrackerState

try:
    import stepdiv._cpu as native
except ImportError as error:
    raise ImportError(f"its extension is not built ({error}); run `pip install .`") from error

NAME = "cpu"
SLICED = False

_NO_ROWS = (0,) * 7

# A torch that does not export its thread pool leaves the kernels on one thread.
_parallel_for = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", 0)
native.use_thread_pool(ctypes.cast(_parallel_for, ctypes.c_void_p).value or 0)


def refusal(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it takes CPU tensors, got one on {device}"


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: Scale, k: int, saved: Tensor | None = None
) -> Tensor:
    rows = logits.addresses()  # the third is their number
    out = logits.new_floats(len(STATS), rows[2])
    given = (rows, address(tokens), scale_fields(scale), k)
    native.token_stats(*given, out.data_ptr(), address(saved), torch.get_num_threads())
    return out


def divergences(
    p: Rows, q: Rows, saved: Tensor | None = None, options: PairOptions = PLAIN_PAIR
) -> Tensor:
    rows = p.addresses()
    out, given = p.new_floats(len(MEASURES), rows[2]), (rows, q.addresses(), option_fields(options))
    native.divergences(*given, out.data_ptr(), address(saved), torch.get_num_threads())
    return out


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: Scale, out: Rows
) -> None:
    given = (saved.data_ptr(), weights.data_ptr(), tokens.data_ptr(), tokens.shape[1])
    native.stats_backward(
        logits.addresses(), *given, scale_fields(scale), out.addresses(), torch.get_num_threads()
    )


def divergences_backward(
    p: Rows,
    q: Rows,
    saved: Tensor,
    weights: Tensor,
    p_out: Rows | None,
    q_out: Rows | None,
    options: PairOptions = PLAIN_PAIR,
) -> None:
    given = (p.addresses(), q.addresses(), saved.data_ptr(), weights.data_ptr())
    p_to, q_to = (_NO_ROWS if out is None else out.addresses() for out in (p_out, q_out))
    native.divergences_backward(*given, p_to, q_to, option_fields(options), torch.get_num_threads())


def advance(state: TrackerState, batch: Batch) -> None:
    native.advance(state.addresses, batch.addresses(), torch.get_num_threads())


def log_normalise(sums: Rows, out: Rows) -> None:
    native.log_normalise(sums.addresses(), out.addresses(), torch.get_num_threads())
