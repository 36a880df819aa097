"""Divergences between rows of logits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops import checks, gradients, library
from stepdiv.core.ops.dispatch import WITH_MEMORY, Backend, choose
from stepdiv.core.ops.layout import MEASURES, SAVED_SIDE_WORDS, PairOptions
from stepdiv.core.ops.pairwise import compare_all
from stepdiv.core.ops.registration import first_order, traced, watched
from stepdiv.core.ops.results import Divergences
from stepdiv.core.ops.rows import as_rows


class _WithGradients(torch.autograd.Function):
    """Eager autograd's way to the kernels. The registered op's takes longer than a row does."""

    @staticmethod
    def forward(ctx: Any, p: Tensor, q: Tensor, backend: Backend, options: PairOptions) -> Any:
        rows = as_rows(p)
        saved = rows.new_floats(rows.size, 2, SAVED_SIDE_WORDS)
        found = backend.divergences(rows, as_rows(q), saved, options)
        ctx.save_for_backward(p, q, saved)
        ctx.backend, ctx.options = backend, options
        ctx.set_materialize_grads(False)
        found = _shaped(found, p)
        asked = (options.measures >> i & 1 for i in range(len(MEASURES)))
        return tuple(torch.select_copy(found, 0, i) if x else None for i, x in enumerate(asked))

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        (p, q, saved), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
        found = gradients.of_divergences(ctx.backend, p, q, saved, upstream, wanted, ctx.options)
        return found[0] if wanted[0] else None, found[-1] if wanted[1] else None, None, None


def _shaped(measures: Tensor, logits: Tensor) -> Tensor:
    return measures if logits.ndim == 2 else measures.view(len(MEASURES), *logits.shape[:-1])


def divergences(
    p_logits: Tensor,
    q_logits: Tensor,
    *,
    measures: Iterable[str] | None = None,
    temperature: float | Tensor = 1.0,
    beta: float = 0.5,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Divergences:
    """
    Compare softmax(p_logits / temperature) with softmax(q_logits / temperature), row by row.

    Both are [..., V], and may differ in dtype and strides. The results are [...], and have
    gradients by each side that requires one. In the backward pass, a CPU thread may keep 16·V bytes
    of scratch.

    Args:
        measures: The fields of `Divergences` to compute, such as ("kl",). By default, all six.
        temperature: A number, or [...] with one for each row.
        beta: p's share of the mixture in `js`, above 0 and below 1.
        mask: [...] booleans. A row where it is False is not read: its results and gradients are 0.
        backend: As for `token_stats`.

    >>> divergences(torch.tensor([0.0, -200.0]), torch.tensor([-200.0, 0.0])).js
    tensor(0.6931)
    """
    checks.check_pair(p_logits, q_logits)
    names = None if measures is None else checks.measure_names(measures)
    absent = () if names is None else [name for name in MEASURES if name not in names]
    learning = (p_logits.requires_grad or q_logits.requires_grad) and torch.is_grad_enabled()
    plain = type(p_logits) in WITH_MEMORY and type(q_logits) in WITH_MEMORY
    if traced() or (learning and not plain):
        number, *by_row = checks.op_options(p_logits, temperature, mask)
        given = (backend, names, number, checks.mixture_weight(beta), *by_row)
        found = library.divergences(p_logits, q_logits, *given)
        fields: list[Any] = [None if x in absent else found[i] for i, x in enumerate(MEASURES)]
        return Divergences(*fields)
    options = checks.pair_options(p_logits, names, temperature, beta, mask)
    # A tensor subclass on either side has the last word on the backend.
    chosen = choose(backend, p_logits if type(q_logits) in WITH_MEMORY else q_logits)
    if learning:
        return Divergences(*_WithGradients.apply(p_logits, q_logits, chosen, options))
    stacked = chosen.divergences(as_rows(p_logits), as_rows(q_logits), None, options)
    return Divergences._from_rows(_shaped(stacked, p_logits), absent)


def pairwise_divergences(logits: Tensor, *, backend: str = "auto") -> Divergences:
    """
    Compare every row of [..., S, V] logits with every other.

    The results are [..., S, S], with row i as p and row j as q at [i, j]. The backward pass
    compares the pairs again, and allocates two float32 tensors of the logits' shape.
    """
    checks.check_row_list(logits)
    if watched(logits):
        return Divergences(*library.pairwise_divergences(logits, backend))
    return Divergences(*compare_all(choose(backend, logits), logits).unbind())
