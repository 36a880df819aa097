"""Divergences between rows of logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stepdiv.core.ops import checks, library
from stepdiv.core.ops.dispatch import choose
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.pairwise import compare_all
from stepdiv.core.ops.registration import watched
from stepdiv.core.ops.rows import as_rows


@dataclass(frozen=True, slots=True, eq=False)
class Divergences:
    """
    float32 tensors that compare distributions p and q. A measure that was not asked for is None.

    Attributes:
        kl: KL(p ‖ q); inf where q masks an entry that p does not.
        reverse_kl: KL(q ‖ p).
        js: β KL(p ‖ m) + (1 − β) KL(q ‖ m) with m = β p + (1 − β) q, in [0, ln 2].
        hellinger: √(½ Σ (√p − √q)²), in [0, 1].
        cosine: The cosine similarity of the two probability vectors.
        entropy_diff: entropy(q) − entropy(p).
    """

    kl: Tensor
    reverse_kl: Tensor
    js: Tensor
    hellinger: Tensor
    cosine: Tensor
    entropy_diff: Tensor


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
    gradients by both.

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
    names = checks.measure_names(measures)
    found: Any
    if watched(q_logits if q_logits.requires_grad else p_logits) or isinstance(temperature, Tensor):
        number, *by_row = checks.op_options(p_logits, temperature, mask)
        given = (backend, names, number, checks.mixture_weight(beta), *by_row)
        found = library.divergences(p_logits, q_logits, *given)[:-1]
    else:
        options = checks.pair_options(p_logits, names, temperature, beta, mask)
        # A tensor subclass on either side has the last word on the backend.
        chosen = choose(backend, p_logits if type(q_logits) is Tensor else q_logits)
        found = chosen.divergences(as_rows(p_logits), as_rows(q_logits), None, options)
        if p_logits.ndim != 2:
            found = found.view(len(MEASURES), *p_logits.shape[:-1])
        found = found.unbind()
    if names is not None:
        found = [x if name in names else None for name, x in zip(MEASURES, found, strict=True)]
    return Divergences(*found)


def pairwise_divergences(logits: Tensor, *, backend: str = "auto") -> Divergences:
    """
    Compare every row of [..., S, V] logits with every other.

    The results are [..., S, S], with row i as p and row j as q at [i, j].
    """
    checks.check_row_list(logits)
    if watched(logits):
        return Divergences(*library.pairwise_divergences(logits, backend))
    return Divergences(*compare_all(choose(backend, logits), logits).unbind())
