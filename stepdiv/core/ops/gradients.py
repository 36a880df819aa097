"""
From the gradients of an op's results to those of its logits, on any backend.

With u = ln p + entropy, the derivatives by z = logits / temperature are

    logsumexp   p               varentropy       p·(u² + 2u − varentropy)
    entropy     −p·u            self_certainty   p − 1/n
    logprob     [i = token] − p

`max_logprob`, `margin` and `top_k_confidence` are functions of the logprobs of the largest entries,
so the kernels get those entries as further tokens.

A divergence's derivative by p's logits is t − p·Σt, where t is

    kl          p·(ln(p/q) − kl)        hellinger      √p·(√p − √q) / (4·hellinger)
    reverse_kl  p − q                   cosine         p·(q/(|p|·|q|) − cosine·p/|p|²)
    js          β·p·ln(p/m)             entropy_diff   p·(z − max z)

Where KL(p ‖ q) is infinite and has weight, the gradient by p's logits is NaN. That by q's logits
keeps its limit, q − p.

The kernels sum t afresh, even where Σt is known. That cancels the rounding of the saved numbers,
which a large KL or a small Hellinger distance would magnify past the tolerance. The CPU kernel
writes with the known Σt as it sums, and starts again only if the two differ.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepdiv.core.ops.dispatch import Backend
from stepdiv.core.ops.layout import (
    DENSE_STATS,
    MASKED,
    PADDING,
    SAVED_SIDE_WORDS,
    STATS,
    PairOptions,
    Scale,
)
from stepdiv.core.ops.pairwise import exchanged
from stepdiv.core.ops.rows import Rows, as_rows

Upstream = Sequence[Tensor | None]
"""The gradient of each result, or None where it was not used."""


def empty_gradient(logits: Tensor) -> Tensor:
    """Laid out as the logits are, so that autograd need not copy it, if rows stay contiguous."""
    if logits.stride(-1) == 1 and 0 not in logits.stride():
        out = torch.empty_like(logits)
        if out.stride(-1) == 1:
            return out
    return logits.new_empty(logits.shape)


def _weights(upstream: Upstream, logits: Tensor) -> Tensor:
    """[rows, len(upstream)] in float32."""
    zeros = logits.new_zeros(logits.shape[:-1], dtype=torch.float32)
    stacked = torch.stack([zeros if each is None else each for each in upstream], -1)
    return stacked.view(-1, len(upstream))


def _by_rank(
    backend: Backend, logits: Tensor, scale: Scale, k: int, upstream: Upstream
) -> tuple[Tensor, Tensor]:
    """Each row's largest entries, and the weights on their logprobs that `upstream` amounts to."""
    of_max, of_margin, of_confidence = _weights(upstream, logits)[:, :, None].unbind(1)
    count = min(max(k, 2), logits.shape[-1])
    values, ids = (each.reshape(-1, count) for each in logits.topk(count))
    rank = torch.arange(count, device=logits.device)
    counted = (rank < max(k, 1)) & ~(values <= MASKED)
    weights = of_max * (rank == 0) - of_confidence * counted / counted.sum(1, True).clamp(min=1)
    if upstream[1] is not None:
        top = backend.token_stats(as_rows(logits), None, scale, 0)[STATS.index("max_logprob")]
        by_row = scale[:, None] if isinstance(scale, Tensor) else scale
        p = ((values.float() - values[:, :1]) * by_row + top[:, None]).exp()
        # In a broken row, a weight of 0 must stay 0.
        weights += of_margin * p.nan_to_num(1) * (1 - 2 * rank) * (rank < 2)
    return ids, weights


def of_stats(
    backend: Backend,
    logits: Tensor,
    tokens: Tensor | None,
    scale: Scale,
    k: int,
    saved: Tensor,
    upstream: Upstream,
) -> Tensor:
    of_max, of_margin, of_logprob, of_confidence = upstream[DENSE_STATS:]
    weights = _weights([*upstream[:DENSE_STATS], of_logprob], logits)
    if tokens is None:
        tokens = weights.new_full((len(weights),), PADDING, dtype=torch.int64)
    tokens = tokens[:, None]
    ranked = (of_max, of_margin, of_confidence)
    if any(each is not None for each in ranked):
        ids, more = _by_rank(backend, logits, scale, k, ranked)
        tokens, weights = torch.cat([tokens, ids], 1), torch.cat([weights, more], 1)
    out = empty_gradient(logits)
    backend.stats_backward(as_rows(logits), saved, weights, tokens, scale, as_rows(out))
    return out


def of_logprobs(
    backend: Backend, logits: Tensor, ids: Tensor, scale: Scale, saved: Tensor, upstream: Tensor
) -> Tensor:
    """`ids` is [rows, k]."""
    weights = torch.nn.functional.pad(upstream.reshape(ids.shape), (DENSE_STATS, 0)).contiguous()
    out = empty_gradient(logits)
    backend.stats_backward(as_rows(logits), saved, weights, ids, scale, as_rows(out))
    return out


def of_divergences(
    backend: Backend,
    p: Tensor,
    q: Tensor,
    saved: Tensor,
    upstream: Upstream,
    wanted: Sequence[bool],
    options: PairOptions,
) -> list[Tensor]:
    """The gradients of those of p and q that are `wanted`."""
    outs = [empty_gradient(x) if want else None for x, want in zip((p, q), wanted, strict=True)]
    p_out, q_out = (None if out is None else as_rows(out) for out in outs)
    weights = _weights(upstream, p)
    backend.divergences_backward(as_rows(p), as_rows(q), saved, weights, p_out, q_out, options)
    return [out for out in outs if out is not None]


def of_pairwise(backend: Backend, logits: Tensor, upstream: Upstream) -> Tensor:
    """One column of the matrix at a time, so that memory grows with S and not with S²."""
    size = logits.shape[-2]
    zeros = logits.new_zeros((*logits.shape[:-1], size), dtype=torch.float32)
    own = torch.stack([zeros if each is None else each for each in upstream])
    both = own + exchanged(own).mT  # row i is also the q of [j, i]
    p, total = as_rows(logits), zeros.new_zeros(logits.shape)
    part, saved = Rows(p.new_floats(p.size, p.width)), p.new_floats(p.size, 2, SAVED_SIDE_WORDS)
    for j in range(size):
        q = as_rows(logits[..., j : j + 1, :].expand_as(logits))
        backend.divergences(p, q, saved)
        backend.divergences_backward(
            p, q, saved, _weights(both[..., j].unbind(), logits), part, None
        )
        total += part.base.view_as(total)
    return total.to(logits.dtype)
