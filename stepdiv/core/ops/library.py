"""
The ops as `torch.ops.stepdiv`, which autograd, the compiler and tracers can see.

Anyone may call these, so each checks its arguments before a kernel is given an address.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops import checks, gradients
from stepdiv.core.ops.dispatch import choose_for_device
from stepdiv.core.ops.gradients import Upstream
from stepdiv.core.ops.layout import (
    MASKED,
    MEASURES,
    PADDING,
    SAVED_ROW_WORDS,
    SAVED_SIDE_WORDS,
    STATS,
)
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


def _temperature(number: float, by_row: Tensor | None) -> float | Tensor:
    if by_row is not None and number != 1:
        raise ValueError("give temperature or row_temperatures, not both")
    return number if by_row is None else by_row


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.save_for_backward(output[-1], *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)


def _kept(ctx: Any) -> list[Any]:
    """The forward pass's first two arguments, what it saved, and its other arguments."""
    saved, *tensors = ctx.saved_tensors
    inputs = [
        x if tensor is None else tensor for tensor, x in zip(tensors, ctx.others, strict=True)
    ]
    return [inputs[:2], saved, inputs[2:]]


def _token_stats(
    logits: Tensor,
    tokens: Tensor | None = None,
    temperature: float = 1.0,
    confidence_k: int = 0,
    backend: str = "auto",
    row_temperatures: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensors:
    checks.check_logits(logits)
    either = _temperature(temperature, row_temperatures)
    tokens, scale, k = checks.stats_options(logits, tokens, either, confidence_k, mask)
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
    row_temperatures: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    checks.check_logits(logits)
    either = _temperature(temperature, row_temperatures)
    tokens, scale, k = checks.stats_options(logits, tokens, either, confidence_k, mask)
    checks.check_floats([saved], 1, (*logits.shape[:-1], SAVED_ROW_WORDS), logits.device)
    checks.check_floats(upstream, len(STATS), logits.shape[:-1], logits.device)
    chosen = choose_for_device(backend, logits, k)
    return gradients.of_stats(chosen, logits, tokens, scale, k, saved.contiguous(), upstream)


def _differentiate_token_stats(ctx: Any, *upstream: Tensor | None) -> Gradients:
    given, saved, options = _kept(ctx)
    return (
        token_stats_backward(*given, saved, upstream[:-1], *options),
        None,
        *[None] * len(options),
    )


def _logprobs(
    logits: Tensor,
    ids: Tensor,
    temperature: float = 1.0,
    backend: str = "auto",
    row_temperatures: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensors:
    checks.check_logits(logits)
    scale = checks.row_scales(logits, _temperature(temperature, row_temperatures), mask)
    at = checks.token_ids(logits, checks.ids_by_row(logits, ids), scale)
    saved = logits.new_zeros((*logits.shape[:-1], SAVED_ROW_WORDS), dtype=torch.float32)
    stats = choose_for_device(backend, logits).token_stats(as_rows(logits), None, scale, 0, saved)
    inside = at.clamp(0, logits.shape[-1] - 1)
    x = logits.gather(-1, inside.view(ids.shape)).float().view(at.shape)
    # From the largest logit and its logprob, since x − logsumexp loses digits if both are large.
    top, top_logprob = saved.view(-1, SAVED_ROW_WORDS)[:, :1], stats[STATS.index("max_logprob")]
    shifted = (x - top) * (scale[:, None] if isinstance(scale, Tensor) else scale)
    shifted = shifted.masked_fill(x <= MASKED, -math.inf).where(at == inside, math.nan)
    values = shifted.masked_fill(at == PADDING, 0) + top_logprob[:, None] * (at != PADDING)
    return values.view(ids.shape), saved


def _fake_logprobs(logits: Tensor, ids: Tensor, *options: Any) -> Tensors:
    checks.check_logits(logits)
    return _floats(logits, ids.shape) + _floats(logits, (*logits.shape[:-1], SAVED_ROW_WORDS))


def _logprobs_backward(
    logits: Tensor,
    ids: Tensor,
    saved: Tensor,
    upstream: Tensor,
    temperature: float,
    backend: str,
    row_temperatures: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    checks.check_logits(logits)
    scale = checks.row_scales(logits, _temperature(temperature, row_temperatures), mask)
    at = checks.token_ids(logits, checks.ids_by_row(logits, ids), scale)
    checks.check_floats([saved], 1, (*logits.shape[:-1], SAVED_ROW_WORDS), logits.device)
    checks.check_floats([upstream], 1, ids.shape, logits.device)
    chosen = choose_for_device(backend, logits)
    return gradients.of_logprobs(chosen, logits, at, scale, saved.contiguous(), upstream)


def _differentiate_logprobs(ctx: Any, upstream: Tensor | None, _: None) -> Gradients:
    given, saved, options = _kept(ctx)
    gradient = None if upstream is None else logprobs_backward(*given, saved, upstream, *options)
    return gradient, None, *[None] * len(options)


def _divergences(
    p: Tensor,
    q: Tensor,
    backend: str = "auto",
    measures: Sequence[str] | None = None,
    temperature: float = 1.0,
    beta: float = 0.5,
    row_temperatures: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensors:
    checks.check_pair(p, q)
    either = _temperature(temperature, row_temperatures)
    options = checks.pair_options(p, measures, either, beta, mask)
    saved = p.new_zeros((*p.shape[:-1], 2, SAVED_SIDE_WORDS), dtype=torch.float32)
    found = choose_for_device(backend, p).divergences(as_rows(p), as_rows(q), saved, options)
    return *_asked_for(_apart(found, p.shape[:-1]), measures), saved


def _asked_for(results: Tensors, measures: Sequence[str] | None) -> Tensors:
    """An op cannot return None, so the others are empty."""
    if measures is None:
        return results
    named = zip(MEASURES, results, strict=True)
    return tuple(x if name in measures else x.new_empty(0) for name, x in named)


def _fake_divergences(
    p: Tensor, q: Tensor, backend: str = "auto", measures: Any = None, *options: Any
) -> Tensors:
    checks.check_pair(p, q)
    leading = p.shape[:-1]
    results = _asked_for(_floats(p, leading, len(MEASURES)), measures)
    return results + _floats(p, (*leading, 2, SAVED_SIDE_WORDS))


def _divergences_backward(
    p: Tensor,
    q: Tensor,
    saved: Tensor,
    upstream: Upstream,
    wanted: Sequence[bool],
    backend: str,
    measures: Sequence[str] | None = None,
    temperature: float = 1.0,
    beta: float = 0.5,
    row_temperatures: Tensor | None = None,
    mask: Tensor | None = None,
) -> list[Tensor]:
    checks.check_pair(p, q)
    either = _temperature(temperature, row_temperatures)
    options = checks.pair_options(p, measures, either, beta, mask)
    upstream = [x if options.measures >> i & 1 else None for i, x in enumerate(upstream)]
    checks.check_floats([saved], 1, (*p.shape[:-1], 2, SAVED_SIDE_WORDS), p.device)
    checks.check_floats(upstream, len(MEASURES), p.shape[:-1], p.device)
    chosen = choose_for_device(backend, p)
    return gradients.of_divergences(chosen, p, q, saved.contiguous(), upstream, wanted, options)


def _fake_divergences_backward(
    p: Tensor, q: Tensor, saved: Tensor, upstream: Upstream, wanted: Sequence[bool], *options: Any
) -> list[Tensor]:
    return [gradients.empty_gradient(x) for x, want in zip((p, q), wanted, strict=True) if want]


def _differentiate_divergences(ctx: Any, *upstream: Tensor | None) -> Gradients:
    (given, saved, options), wanted = _kept(ctx), ctx.needs_input_grad[:2]
    found = iter(divergences_backward(*given, saved, upstream[:-1], wanted, *options))
    return *(next(found) if want else None for want in wanted), *[None] * len(options)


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
_BY_ROW = "Tensor? row_temperatures=None, Tensor? mask=None"
_OF_PAIRS = f"str[]? measures=None, float temperature=1.0, float beta=0.5, {_BY_ROW}"

token_stats = define(
    "token_stats(Tensor logits, Tensor? tokens=None, float temperature=1.0, int confidence_k=0, "
    f"{_BACKEND}, {_BY_ROW}) -> {_returns(*STATS, 'saved')}",
    _token_stats,
    _fake_token_stats,
    _differentiate_token_stats,
    _keep_inputs,
)
logprobs = define(
    f"logprobs(Tensor logits, Tensor ids, float temperature=1.0, {_BACKEND}, {_BY_ROW}) -> "
    + _returns("logprobs", "saved"),
    _logprobs,
    _fake_logprobs,
    _differentiate_logprobs,
    _keep_inputs,
)
divergences = define(
    f"divergences(Tensor p_logits, Tensor q_logits, {_BACKEND}, {_OF_PAIRS}) -> "
    + _returns(*MEASURES, "saved"),
    _divergences,
    _fake_divergences,
    _differentiate_divergences,
    _keep_inputs,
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
    f"float temperature, int confidence_k, str backend, {_BY_ROW}) -> Tensor",
    _token_stats_backward,
    lambda logits, *rest: gradients.empty_gradient(logits),
)
logprobs_backward = define(
    "_logprobs_backward(Tensor logits, Tensor ids, Tensor saved, Tensor upstream, "
    f"float temperature, str backend, {_BY_ROW}) -> Tensor",
    _logprobs_backward,
    lambda logits, *rest: gradients.empty_gradient(logits),
)
divergences_backward = define(
    "_divergences_backward(Tensor p_logits, Tensor q_logits, Tensor saved, Tensor?[] upstream, "
    f"bool[2] wanted, str backend, {_OF_PAIRS}) -> Tensor[]",
    _divergences_backward,
    _fake_divergences_backward,
)
pairwise_divergences_backward = define(
    "_pairwise_divergences_backward(Tensor logits, Tensor?[] upstream, str backend) -> Tensor",
    _pairwise_backward,
    lambda logits, *rest: logits.new_empty(logits.shape),
)
