"""The SIMD kernels of csrc/cpu, on torch's own threads."""

import ctypes

import torch
from torch import Tensor

from stepdiv.ops.layout import MEASURES, STATS
from stepdiv.ops.rows import Rows, address
from stepdiv.ops.state import Batch, TrackerState

try:
    import stepdiv._cpu as native
except ImportError as error:
    raise ImportError(f"its extension is not built ({error}); run `pip install .`") from error

NAME = "cpu"
SLICED = False

_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
native.use_thread_pool(ctypes.cast(_parallel_for, ctypes.c_void_p).value or 0)


def refusal(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it takes CPU tensors, got one on {device}"


def token_stats(logits: Rows, tokens: Tensor | None, scale: float, k: int) -> Tensor:
    out = logits.new_floats(len(STATS), logits.size)
    threads = torch.get_num_threads()
    native.token_stats(logits.addresses(), address(tokens), scale, k, out.data_ptr(), threads)
    return out


def divergences(p: Rows, q: Rows) -> Tensor:
    out = p.new_floats(len(MEASURES), p.size)
    native.divergences(p.addresses(), q.addresses(), out.data_ptr(), torch.get_num_threads())
    return out


def advance(state: TrackerState, batch: Batch) -> None:
    native.advance(state.addresses, batch.addresses(), torch.get_num_threads())
