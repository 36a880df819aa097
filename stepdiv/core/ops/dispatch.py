"""Chooses a backend. Each is a module of this package, imported when it is first asked for."""

import functools
import importlib
from typing import Protocol, cast

import torch
from torch import Tensor

from stepdiv.core.ops.layout import LARGEST_GPU_K, PLAIN_PAIR, PairOptions, Scale
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.state import Batch, TrackerState

BACKENDS = ("cpu", "triton", "cuda", "torch")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
WITH_MEMORY = (Tensor, torch.nn.Parameter)


class Backend(Protocol):
    NAME: str
    SLICED: bool
    """Whether `advance` keeps its state by slice, and commits each token one launch late."""

    def refusal(self, device: torch.device) -> str | None:
        """Why tensors on `device` cannot be taken, if they cannot."""

    def token_stats(
        self, logits: Rows, tokens: Tensor | None, scale: Scale, k: int, saved: Tensor | None = None
    ) -> Tensor:
        """
        The [len(STATS), rows] statistics of `scale` times the logits.

        `saved` has SAVED_ROW_WORDS floats a row, for whatever this backend's backward pass needs.
        """

    def divergences(
        self, p: Rows, q: Rows, saved: Tensor | None = None, options: PairOptions = PLAIN_PAIR
    ) -> Tensor:
        """The [len(MEASURES), rows] divergences. `saved` has SAVED_SIDE_WORDS floats a side."""

    def stats_backward(
        self, logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: Scale, out: Rows
    ) -> None:
        """
        Write the gradient of a weighted sum of statistics to `out`, whose rows are contiguous.

        `tokens` is [rows, n]. `weights` is [rows, DENSE_STATS + n], the last for their logprobs.
        """

    def divergences_backward(
        self,
        p: Rows,
        q: Rows,
        saved: Tensor,
        weights: Tensor,
        p_out: Rows | None,
        q_out: Rows | None,
        options: PairOptions = PLAIN_PAIR,
    ) -> None:
        """The same for the divergences, with [rows, len(MEASURES)] weights."""

    def advance(self, state: TrackerState, batch: Batch) -> None:
        """Commit the batch's tokens to their steps, and observe its logits."""


def _try(name: str, device: torch.device, kind: type, k: int) -> Backend | str:
    """The backend, or why it cannot be used."""
    if name != "torch" and kind not in WITH_MEMORY:
        return f"it needs a plain tensor, got a {kind.__name__}"
    try:
        backend = cast(Backend, importlib.import_module(f"stepdiv.core.ops.backend_{name}"))
    except ImportError as error:
        return str(error)
    if k > LARGEST_GPU_K and backend.SLICED:
        return f"it takes a confidence_k of at most {LARGEST_GPU_K}, got {k}"
    return backend.refusal(device) or backend


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be one of {('auto', *BACKENDS)}, got {name!r}")


@functools.cache
def _choose(name: str, device: torch.device, kind: type, k: int) -> Backend:
    check_backend_name(name)
    for candidate in (*_PREFERRED.get(device.type, ()), "torch") if name == "auto" else (name,):
        backend = _try(candidate, device, kind, k)
        if not isinstance(backend, str):
            return backend
    raise RuntimeError(f'backend "{name}" cannot be used: {backend}')


def choose(name: str, logits: Tensor, k: int = 0) -> Backend:
    """The backend of that name, or with "auto" the first choice among those that take `logits`."""
    return _choose(name, logits.device, type(logits), k)


def choose_for_device(name: str, logits: Tensor, k: int = 0) -> Backend:
    """
    As `choose`, below the dispatcher, where every tensor has memory. A backward pass must get the
    forward one's backend, though a subclass may come back from autograd as a plain tensor.
    """
    return _choose(name, logits.device, Tensor, k)
