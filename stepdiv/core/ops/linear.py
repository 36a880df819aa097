"""
Statistics and divergences straight from hidden states, with no [tokens, V] tensor.

The tokens go in chunks: a matrix product, then the kernel. The backward pass repeats both for each
chunk, and adds the chunk's share to the gradients of the hidden states and of the head.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.ops.divergence import divergences
from stepdiv.core.ops.layout import MEASURES, STATS
from stepdiv.core.ops.registration import first_order
from stepdiv.core.ops.results import Divergences, TokenStats
from stepdiv.core.ops.sharding import gathered
from stepdiv.core.ops.stats import logprobs, token_stats

_FEWEST_IN_CHUNK = 64

Reduce = Callable[..., Sequence[Tensor | None]]
"""Takes a chunk's logits under each head, and gives results with an entry for each token."""


class _Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None

    def logits(self, chunk: slice) -> Tensor:
        logits = torch.nn.functional.linear(self.hidden[chunk], self.weight, self.bias)
        if self.softcap is not None:
            return logits.float().mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.float().mul_(self.scale)

    def add_gradients(
        self, chunk: slice, logits: Tensor, by_logits: Tensor, totals: Sequence[Tensor | None]
    ) -> None:
        """Add to the gradients of `hidden`, `weight` and `bias`. The other two are overwritten."""
        if self.softcap is not None:
            by_logits *= logits.div_(self.softcap).square_().neg_().add_(1)
        if self.scale != 1:
            by_logits *= self.scale
        by_logits, states = by_logits.to(self.weight.dtype), self.hidden[chunk]
        by_hidden, by_weight, by_bias = totals
        if by_hidden is not None:
            by_hidden[chunk] = by_logits @ self.weight
        if by_bias is not None:
            by_bias += by_logits.sum(0, dtype=torch.float32)
        if by_weight is not None and states.dtype is torch.float32:
            by_weight.addmm_(by_logits.T, states)
        elif by_weight is not None:
            # A product in 16 bits cannot be added in place to float32, so it is made in parts.
            for total, part in zip(by_weight.chunk(8), by_logits.T.chunk(8), strict=True):
                total += part @ states


def _chunks(heads: Sequence[_Head]) -> list[slice]:
    """A chunk's logits take a third of the weight's memory, so wide models get large products."""
    size = max(_FEWEST_IN_CHUNK, max(head.weight.shape[1] for head in heads) // 3 // 16 * 16)
    return [slice(start, start + size) for start in range(0, max(len(heads[0].hidden), 1), size)]


class _InChunks(torch.autograd.Function):
    """`reduce` first takes a chunk's place among the tokens. Then come the fields of each head."""

    @staticmethod
    def forward(ctx: Any, reduce: Reduce, *fields: Any) -> tuple[Tensor | None, ...]:
        heads = [_Head(*fields[i : i + 5]) for i in range(0, len(fields), 5)]
        ctx.save_for_backward(*(tensor for head in heads for tensor in head[:3]))
        ctx.reduce, ctx.numbers = reduce, [head[3:] for head in heads]
        ctx.set_materialize_grads(False)
        parts = [reduce(chunk, *(head.logits(chunk) for head in heads)) for chunk in _chunks(heads)]
        return tuple(None if x[0] is None else torch.cat(x) for x in zip(*parts, strict=True))

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        heads = [_Head(*kept[3 * i : 3 * i + 3], *rest) for i, rest in enumerate(ctx.numbers)]
        fields: list[Any] = [field for head in heads for field in head]
        totals = [
            torch.zeros_like(field, dtype=torch.float32) if wanted else None
            for field, wanted in zip(fields, ctx.needs_input_grad[1:], strict=True)
        ]
        by_head = [totals[i : i + 3] for i in range(0, len(totals), 5)]
        with _without_autocast(kept[0]):
            for chunk in _chunks(heads):
                _differentiate_chunk(ctx.reduce, chunk, heads, upstream, by_head)
        return None, *totals  # autograd rounds each to its input's dtype


def _differentiate_chunk(
    reduce: Reduce,
    chunk: slice,
    heads: Sequence[_Head],
    upstream: Sequence[Tensor | None],
    totals: Sequence[Sequence[Tensor | None]],
) -> None:
    logits = [head.logits(chunk) for head in heads]
    learning = [i for i, own in enumerate(totals) if any(total is not None for total in own)]
    leaves = [logits[i].requires_grad_() for i in learning]
    with torch.enable_grad():
        pairs = zip(reduce(chunk, *logits), upstream, strict=True)
    results, weights = zip(*((x, by[chunk]) for x, by in pairs if by is not None), strict=True)
    for i, by_logits in zip(learning, torch.autograd.grad(results, leaves, weights), strict=True):
        heads[i].add_gradients(chunk, logits[i].detach(), by_logits, totals[i])


def _without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _head(
    side: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: Any
) -> _Head:
    """Checked, and in the dtype that `torch.nn.Linear` would compute in."""
    weight, bias = gathered(weight), gathered(bias)
    checks.check_head(side, hidden, weight, bias)
    for name, number in (("scale", scale), ("softcap", 1 if softcap is None else softcap)):
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            raise ValueError(f"{side}{name} must be a positive, finite number, got {number!r}")
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    if hidden.dtype != weight.dtype:
        raise TypeError(
            f"{side}hidden and {side}weight must have the same dtype outside autocast, "
            f"got {hidden.dtype} and {weight.dtype}"
        )
    return _Head(hidden, weight, None if bias is None else bias.to(weight.dtype), scale, softcap)


def _run(
    op: Reduce,
    heads: Sequence[_Head],
    temperature: float | Tensor,
    mask: Tensor | None,
    **by_row: Tensor,
) -> list[Any]:
    """What `op` gives for the heads' logits. `by_row` are its arguments with an entry a token."""
    if torch.compiler.is_compiling():  # the backward pass calls autograd, which cannot be traced
        return torch.compiler.disable(_run)(op, heads, temperature, mask, **by_row)
    like, leading = heads[0].hidden, heads[0].hidden.shape[:-1]
    number, temperatures, mask = checks.op_options(like, temperature, mask)
    if temperatures is not None:
        by_row["temperature"] = checks.row_temperatures(temperatures, leading)
    if mask is not None:
        by_row["mask"] = checks.moved(mask.flatten(), like.device)
    by_row = {name: values.clone() for name, values in by_row.items()}  # for the backward pass

    def reduce(chunk: slice, *logits: Tensor) -> Sequence[Tensor | None]:
        options = {"temperature": number} | {name: x[chunk] for name, x in by_row.items()}
        return op(*logits, **options)

    fields: list[Any] = []
    for head in heads:
        states = head.hidden.reshape(leading.numel(), head.hidden.shape[-1])
        # A NaN in a masked row would reach the weight's gradient, even times 0.
        fields += [states if mask is None else states.where(by_row["mask"][:, None], 0), *head[1:]]
    with _without_autocast(like):
        results = _InChunks.apply(reduce, *fields)
    return [None if x is None else x.view(leading + x.shape[1:]) for x in results]


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    confidence_k: int = 0,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> TokenStats:
    """
    `token_stats` of the logits `(hidden @ weight.T + bias) * scale`, which are never held whole.

    `hidden`, `weight` and `bias` get gradients. The other options are those of `token_stats`.

    The logits are computed in the weight's dtype or autocast's, for a third as many positions at a
    time as the hidden size, or at least 64, and masked positions are not left out of the product.
    The backward pass repeats it, and sums the gradient of a 16-bit weight in float32.

    Args:
        hidden: [..., H], the input of the model's head.
        weight: [V, H], such as `model.lm_head.weight`. A DTensor is gathered, so every rank
            must make the call; its gradient is the mean of theirs. For another rule, pass
            `weight.full_tensor(grad_placements=...)`. No other argument but `bias` may be one.
        tokens: [...] ids, for `logprob`.
        bias: [V].
        scale: What the head's output is multiplied by, such as Cohere's `logit_scale`.
        softcap: If given, the logits are then `softcap * tanh(logits / softcap)`, as in Gemma 2.
    """
    head = _head("", hidden, weight, bias, scale, softcap)
    by_row = {}
    if tokens is not None:
        by_row["tokens"] = checks.one_per_row(tokens, "tokens", hidden.shape[:-1], torch.int64)

    def op(logits: Tensor, **options: Any) -> list[Tensor | None]:
        stats = token_stats(logits, confidence_k=confidence_k, backend=backend, **options)
        return [getattr(stats, name) for name in STATS]

    return TokenStats(*_run(op, [head], temperature, mask, **by_row))


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """
    `logprobs` of the [..., k] ids, from [..., H] hidden states and a [V, H] weight.

    The logits are never held whole. The id −100 gives 0, and an id may be repeated. The options
    and the gradients are those of `linear_token_stats`.

    >>> linear_logprobs(torch.ones(1), torch.tensor([[3.0], [1.0]]).log(), torch.tensor([1, 0]))
    tensor([-1.3863, -0.2877])
    """
    head = _head("", hidden, weight, bias, scale, softcap)
    ids = checks.ids_by_row(hidden, checks.as_tensor(ids, "ids", torch.int64))

    def op(logits: Tensor, **options: Any) -> list[Tensor]:
        return [logprobs(logits, backend=backend, **options)]

    return _run(op, [head], temperature, mask, ids=ids)[0]


def linear_divergences(
    p_hidden: Tensor,
    p_weight: Tensor,
    q_hidden: Tensor,
    q_weight: Tensor,
    *,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    p_scale: float = 1.0,
    q_scale: float = 1.0,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    measures: Iterable[str] | None = None,
    temperature: float | Tensor = 1.0,
    beta: float = 0.5,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Divergences:
    """
    `divergences` between the logits of two heads, which are never held whole.

    Each side's arguments are those of `linear_token_stats`, and the other options are those of
    `divergences`. The sides share their leading shape and V, and may differ in H and dtype.
    """
    p = _head("p_", p_hidden, p_weight, p_bias, p_scale, p_softcap)
    q = _head("q_", q_hidden, q_weight, q_bias, q_scale, q_softcap)
    p_shape, q_shape = ([*side.hidden.shape[:-1], len(side.weight)] for side in (p, q))
    if p_shape != q_shape:
        raise ValueError(
            f"the two sides' logits must have the same shape, and would have {p_shape} and "
            f"{q_shape}; if the vocabularies differ in padding, slice the wider weight"
        )
    names = checks.measure_names(measures)

    def op(*logits: Tensor, **options: Any) -> list[Tensor | None]:
        compared = divergences(*logits, measures=names, beta=beta, backend=backend, **options)
        return [getattr(compared, name) for name in MEASURES]

    return Divergences(*_run(op, [p, q], temperature, mask))
