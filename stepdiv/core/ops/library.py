"""
The ops as `torch.ops.stepdiv`, which autograd, the compiler and tracers can see.

Anyone may call these, so each checks its arguments before a kernel is given an address.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops import checks, gradients
from stepdiv.core.ops.dispatch import choose_for_device
from stepdiv.core.ops.gradients import Upstream
from stepdiv.core.ops.layout import MEASURES, SAVED_ROW_WORDS, SAVED_SIDE_WORDS, STATS
from stepdiv.core.ops.pairwise import compare_all
from stepdiv.core.ops.registration import define, define_composite
from stepdiv.core.ops.rows import as_rows

Tensors = tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]


def _floats(like: Tensor, shape: Sequence[int], count: int = 1) -> Tensors:
    return tuple(like.new_empty(size=shape, dtype=torch.float32) for _ in range(count))


def _apart(results: Tensor, shape: Sequence[int]) -> Tensors:
    """An op's results may not share memory."""
    copies: Any = torch.unbind_copy  # its stub says that it returns nothing
    return tuple(copies(results.view(len(results), *shape)))


def _token_stats(
    logits: Tensor,
    tokens: Tensor | None = None,
    temperature: float = 1.0,
    confidence_k: int = 0,
    backend: str = "auto",
) -> Tensors:
    checks.check_logits(logits)
    tokens, scale, k = checks.stats_options(logits, tokens, temperature, confidence_k)
    saved = logits.new_zeros((*logits.shape[:-1], SAVED_ROW_WORDS), dtype=torch.float32)
    chosen = choose_for_device(backend, logits, k)
    stats = chosen.token_stats(as_rows(logits), tokens, scale, k, saved)
    return *_apart(stats, logits.shape[:-1]), saved


def _fake_token_stats(logits: Tensor, *options: Any) -> Tensors:
    checks.check_logits(logits)
    leading = logits.shape[:-1]
    return _floats(logits, leading, len(STATS)) + _floats(logits, (*leading, SAVED_ROW_WORDS))


def _token_stats_backward(
    logits: Tensor,
    tokens: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    temperature: float,
    confidence_k: int,
    backend: str,
) -> Tensor:
    checks.check_logits(logits)
    tokens, scale, k = checks.stats_options(logits, tokens, temperature, confidence_k)
    checks.check_floats([saved], 1, (*logits.shape[:-1], SAVED_ROW_WORDS), logits.device)
    checks.check_floats(upstream, len(STATS), logits.shape[:-1], logits.device)
    chosen = choose_for_device(backend, logits, k)
    return gradients.of_stats(chosen, logits, tokens, scale, k, saved.contiguous(), upstream)


def _differentiate_token_stats(ctx: Any, *upstream: Tensor | None) -> Gradients:
    gradient = token_stats_backward(*ctx.saved_tensors, upstream[:-1], *ctx.options)
    return gradient, None, None, None, None


def _divergences(p: Tensor, q: Tensor, backend: str = "auto") -> Tensors:
    checks.check_pair(p, q)
    saved = p.new_zeros((*p.shape[:-1], 2, SAVED_SIDE_WORDS), dtype=torch.float32)
    measures = choose_for_device(backend, p).divergences(as_rows(p), as_rows(q), saved)
    return *_apart(measures, p.shape[:-1]), saved


def _fake_divergences(p: Tensor, q: Tensor, *options: Any) -> Tensors:
    checks.check_pair(p, q)
    leading = p.shape[:-1]
    return _floats(p, leading, len(MEASURES)) + _floats(p, (*leading, 2, SAVED_SIDE_WORDS))


def _divergences_backward(
    p: Tensor, q: Tensor, saved: Tensor, upstream: Upstream, wanted: Sequence[bool], backend: str
) -> list[Tensor]:
    checks.check_pair(p, q)
    checks.check_floats([saved], 1, (*p.shape[:-1], 2, SAVED_SIDE_WORDS), p.device)
    checks.check_floats(upstream, len(MEASURES), p.shape[:-1], p.device)
    chosen = choose_for_device(backend, p)
    return gradients.of_divergences(chosen, p, q, saved.contiguous(), upstream, wanted)


def _fake_divergences_backward(
    p: Tensor, q: Tensor, saved: Tensor, upstream: Upstream, wanted: Sequence[bool], backend: str
) -> list[Tensor]:
    return [gradients.empty_gradient(x) for x, want in zip((p, q), wanted, strict=True) if want]


def _differentiate_divergences(ctx: Any, *upstream: Tensor | None) -> Gradients:
    wanted = ctx.needs_input_grad[:2]
    found = iter(divergences_backward(*ctx.saved_tensors, upstream[:-1], wanted, *ctx.options))
    return *(next(found) if want else None for want in wanted), None


def _keep_two_and_saved(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.save_for_backward(*inputs[:2], output[-1])
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[2:]


def _pairwise(logits: Tensor, backend: str = "auto") -> Tensors:
    checks.check_row_list(logits)
    measures = compare_all(choose_for_device(backend, logits), logits)
    return _apart(measures, measures.shape[1:])


def _fake_pairwise(logits: Tensor, *options: Any) -> Tensors:
    checks.check_row_list(logits)
    return _floats(logits, (*logits.shape[:-1], logits.shape[-2]), len(MEASURES))


def _pairwise_backward(logits: Tensor, upstream: Upstream, backend: str) -> Tensor:
    checks.check_row_list(logits)
    shape = (*logits.shape[:-1], logits.shape[-2])
    checks.check_floats(upstream, len(MEASURES), shape, logits.device)
    return gradients.of_pairwise(choose_for_device(backend, logits), logits, upstream)


def _differentiate_pairwise(ctx: Any, *upstream: Tensor | None) -> Gradients:
    return pairwise_divergences_backward(*ctx.saved_tensors, upstream, ctx.backend), None


def _keep_logits(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    logits, ctx.backend = inputs
    ctx.save_for_backward(logits)


def _define_statistic(name: str) -> None:
    def one(logits: Tensor, temperature: float = 1.0, backend: str = "auto") -> Tensor:
        return torch.ops.stepdiv.token_stats(logits, None, temperature, 0, backend)[
            STATS.index(name)
        ]

    define_composite(f"{name}(Tensor logits, float temperature=1.0, {_BACKEND}) -> Tensor", one)


def _returns(*names: str) -> str:
    return f"({', '.join(f'Tensor {name}' for name in names)})"


_BACKEND = "str backend='auto'"

token_stats = define(
    "token_stats(Tensor logits, Tensor? tokens=None, float temperature=1.0, int confidence_k=0, "
    f"{_BACKEND}) -> {_returns(*STATS, 'saved')}",
    _token_stats,
    _fake_token_stats,
    _differentiate_token_stats,
    _keep_two_and_saved,
)
divergences = define(
    f"divergences(Tensor p_logits, Tensor q_logits, {_BACKEND}) -> {_returns(*MEASURES, 'saved')}",
    _divergences,
    _fake_divergences,
    _differentiate_divergences,
    _keep_two_and_saved,
)
pairwise_divergences = define(
    f"pairwise_divergences(Tensor logits, {_BACKEND}) -> {_returns(*MEASURES)}",
    _pairwise,
    _fake_pairwise,
    _differentiate_pairwise,
    _keep_logits,
)
_define_statistic("entropy")
_define_statistic("self_certainty")
token_stats_backward = define(
    "_token_stats_backward(Tensor logits, Tensor? tokens, Tensor saved, Tensor?[] upstream, "
    "float temperature, int confidence_k, str backend) -> Tensor",
    _token_stats_backward,
    lambda logits, *rest: gradients.empty_gradient(logits),
)
divergences_backward = define(
    "_divergences_backward(Tensor p_logits, Tensor q_logits, Tensor saved, Tensor?[] upstream, "
    "bool[2] wanted, str backend) -> Tensor[]",
    _divergences_backward,
    _fake_divergences_backward,
)
pairwise_divergences_backward = define(
    "_pairwise_divergences_backward(Tensor logits, Tensor?[] upstream, str backend) -> Tensor",
    _pairwise_backward,
    lambda logits, *rest: logits.new_empty(logits.shape),
)
