"""Chooses a backend. Each is a module of this package, imported when it is first asked for."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from stepdiv.core.ops.layout import LARGEST_GPU_K, PLAIN_PAIR, PairOptions, Scale
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.state import Batch, TrackerState

BACKENDS = ("cpu", "triton", "cuda", "torch")
WITH_MEMORY = (Tensor, torch.nn.Parameter)

# What "auto" tries before "torch", for much work and for little.
_PREFERRED = {"cpu": (("cpu",), ("cpu",)), "cuda": (("triton", "cuda"), ("cuda", "triton"))}

_FEW_ENTRIES = 2**24
"""Up to this many logits, a call's time goes on launching, which "cuda" does sooner."""

_warned: set[str] = set()

# MKL picks a function's kernel at its first call. If several threads make that call, one may get a
# kernel of low accuracy (pytorch#188792), so each function's first call is on one element.
torch.ones(1, dtype=torch.float32, device="cpu").exp().log().sqrt()


class CannotLaunchError(RuntimeError):
    """A backend's first kernel on a device did not start. From then on, it refuses that device."""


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

    def log_normalise(self, sums: Rows, out: Rows) -> None:
        """
        Write ln p to `out`, where p is each row over its total, and at least 2⁻¹²⁶.

        Both are contiguous float32. A total of 0, as of a class with no token, gives NaN.
        """


class _OnTrial:
    """
    A backend that compiles as it goes, which gives way to another if its first kernel fails.

    That kernel has written nothing, and no earlier forward pass awaits this backend's backward one.
    """

    def __init__(self, backend: Backend, choose_again: Callable[[], Backend]) -> None:
        self._backend, self._choose_again = backend, choose_again

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._backend, name)
        return functools.partial(self._call, name) if callable(found) else found

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self._backend, name)(*arguments)
        except CannotLaunchError:
            _choose.cache_clear()
        self._backend = self._choose_again()
        return getattr(self._backend, name)(*arguments)


def _misfit(name: str, kind: type, k: int) -> str | None:
    """Why the backend cannot take this call, however well it is installed."""
    if name != "torch" and kind not in WITH_MEMORY:
        return f"it needs a plain tensor, got a {kind.__name__}"
    if name in ("triton", "cuda") and k > LARGEST_GPU_K:
        return f"it takes a confidence_k of at most {LARGEST_GPU_K}, got {k}"
    return None


def _try(name: str, device: torch.device, kind: type, k: int) -> Backend | str:
    """The backend, or why it cannot be used."""
    if misfit := _misfit(name, kind, k):
        return misfit
    try:
        backend = cast(Backend, importlib.import_module(f"stepdiv.core.ops.backend_{name}"))
    except ImportError as error:
        return str(error)
    return backend.refusal(device) or backend


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be one of {('auto', *BACKENDS)}, got {name!r}")


def _warn_once(device: torch.device, chosen: str, refusals: dict[str, str]) -> None:
    # Most installations have no "cuda" extension, and Triton serves them well.
    if refusals and chosen != "triton" and device.type not in _warned:
        _warned.add(device.type)
        causes = " ".join(f'"{name}" cannot be used: {why}.' for name, why in refusals.items())
        message = f'stepdiv falls back to the backend "{chosen}" on {device.type}. {causes}'
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _first_that_works(device: torch.device, kind: type, k: int, little: bool) -> Backend:
    preferred = _PREFERRED[device.type][little] if device.type in _PREFERRED else ()
    refusals = {}
    for name in (*preferred, "torch"):
        backend = _try(name, device, kind, k)
        if not isinstance(backend, str):
            break
        if not _misfit(name, kind, k):
            refusals[name] = backend
    _warn_once(device, name, refusals)
    if name == "triton":
        again = functools.partial(_choose, "auto", device, kind, k, little)
        return cast(Backend, _OnTrial(cast(Backend, backend), again))
    return cast(Backend, backend)


@functools.cache
def _choose(name: str, device: torch.device, kind: type, k: int, little: bool) -> Backend:
    check_backend_name(name)
    if name == "auto":
        return _first_that_works(device, kind, k, little)
    backend = _try(name, device, kind, k)
    if isinstance(backend, str):
        raise RuntimeError(f'backend "{name}" cannot be used: {backend}')
    return backend


def choose(name: str, logits: Tensor, k: int = 0) -> Backend:
    """The backend of that name, or with "auto" the first choice among those that take `logits`."""
    return _choose(name, logits.device, type(logits), k, logits.numel() <= _FEW_ENTRIES)


def choose_for_device(name: str, logits: Tensor, k: int = 0) -> Backend:
    """
    As `choose`, below the dispatcher, where every tensor has memory. A backward pass must get the
    forward one's backend, though a subclass may come back from autograd as a plain tensor.
    """
    return _choose(name, logits.device, Tensor, k, logits.numel() <= _FEW_ENTRIES)


def choose_for_tracker(name: str, logits: Tensor, k: int) -> Backend:
    """As `choose`. A tracker launches at every token, so launching counts at any batch."""
    return _choose(name, logits.device, type(logits), k, True)
