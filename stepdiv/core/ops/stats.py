"""Statistics of single rows of logits."""

from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops import checks, library
from stepdiv.core.ops.dispatch import choose
from stepdiv.core.ops.layout import STATS, Scale
from stepdiv.core.ops.registration import watched
from stepdiv.core.ops.results import TokenStats
from stepdiv.core.ops.rows import as_rows

_DEFAULTS = (float, int, 1.0, 0)


def _reduce(
    logits: Tensor, tokens: Any, temperature: float | Tensor, k: int, mask: Any, backend: str
) -> Tensor | tuple[Tensor, ...]:
    """The statistics in the order of STATS."""
    checks.check_logits(logits)
    if watched(logits):
        if tokens is not None:
            leading = logits.shape[:-1]
            tokens = checks.one_per_row(tokens, "tokens", leading, torch.int64).view(leading)
        number, *by_row = checks.op_options(logits, temperature, mask)
        k = checks.whole_number(k, "confidence_k")
        return library.token_stats(logits, tokens, number, k, backend, *by_row)
    scale: Scale = 1.0
    usual = (type(temperature), type(k), temperature, k) == _DEFAULTS  # spared the checks' time
    if tokens is not None or mask is not None or not usual:
        tokens, scale, k = checks.stats_options(logits, tokens, temperature, k, mask)
    stats = choose(backend, logits, k).token_stats(as_rows(logits), tokens, scale, k)
    return stats if logits.ndim == 2 else stats.view(len(STATS), *logits.shape[:-1])


def token_stats(
    logits: Tensor,
    tokens: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    confidence_k: int = 0,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> TokenStats:
    """
    Every statistic of each row of logits, from one pass over it.

    Entries at or below −65,504 are masked. A row with a NaN, a +inf or no unmasked entry gives NaN.
    Every result has a gradient. Beside it, the backward pass allocates a few floats a row, and what
    one `torch.topk` does if `max_logprob`, `margin` or `top_k_confidence` is used. The `torch`
    backend also makes float32 temporaries for 4 million entries at a time.

    Args:
        logits: [..., V] in float32, bfloat16 or float16, with any strides.
        tokens: [...] ids drawn from the rows, for `logprob`. The id −100 gives 0.
        temperature: What the logits are divided by: a number from 1e-10 to 1e10, or [...] with one
            for each row. Its axes of size 1 are broadcast, and it gets no gradient.
        confidence_k: The k of `top_k_confidence`, or 0 to leave it out. The `triton` and `cuda`
            backends take at most 256.
        mask: [...] booleans. A row where it is False is not read: its results and gradient are 0.
        backend: "auto", "cpu", "triton", "cuda" or "torch". Only "auto" falls back.

    >>> token_stats(torch.tensor([0.75, 0.25]).log()).self_certainty
    tensor(0.1438)
    """
    stats = _reduce(logits, tokens, temperature, confidence_k, mask, backend)
    absent = ("logprob",) * (tokens is None) + ("top_k_confidence",) * (not confidence_k)
    if not isinstance(stats, tuple):
        return TokenStats._from_rows(stats, absent)
    fields: list[Any] = [None if name in absent else stats[i] for i, name in enumerate(STATS)]
    return TokenStats(*fields)


def entropy(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """−Σ p ln p of each row of [..., V] logits. The options are those of `token_stats`."""
    return _reduce(logits, None, temperature, 0, mask, backend)[STATS.index("entropy")]


def self_certainty(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """KL(uniform ‖ p) of each row of [..., V] logits. The options are those of `token_stats`."""
    return _reduce(logits, None, temperature, 0, mask, backend)[STATS.index("self_certainty")]


def logprobs(
    logits: Tensor,
    ids: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """
    ln p of the [..., k] ids in each row of [..., V] logits, such as a teacher's top k.

    The id −100 gives 0. The options are those of `token_stats`.

    >>> logprobs(torch.tensor([0.5, 0.25, 0.25]).log(), torch.tensor([2, 0]))
    tensor([-1.3863, -0.6931])
    """
    checks.check_logits(logits)
    number, *by_row = checks.op_options(logits, temperature, mask)
    ids = checks.as_tensor(ids, "ids", torch.int64)
    return library.logprobs(logits, ids, number, backend, *by_row)[0]
