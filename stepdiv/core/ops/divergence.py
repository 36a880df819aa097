"""Divergences between rows of logits."""

from dataclasses import dataclass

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
    float32 tensors that compare distributions p and q.

    Attributes:
        kl: KL(p ‖ q); inf where q masks an entry that p does not.
        reverse_kl: KL(q ‖ p).
        js: ½ KL(p ‖ m) + ½ KL(q ‖ m) with m = (p + q)/2, in [0, ln 2].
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


def divergences(p_logits: Tensor, q_logits: Tensor, *, backend: str = "auto") -> Divergences:
    """
    Compare softmax(p_logits) with softmax(q_logits), row by row.

    Both are [..., V], and may differ in dtype and strides. The results are [...], and have
    gradients by both.

    >>> divergences(torch.tensor([0.0, -200.0]), torch.tensor([-200.0, 0.0])).js
    tensor(0.6931)
    """
    checks.check_pair(p_logits, q_logits)
    if watched(q_logits if q_logits.requires_grad else p_logits):
        return Divergences(*library.divergences(p_logits, q_logits, backend)[:-1])
    # A tensor subclass on either side has the last word on the backend.
    chosen = choose(backend, p_logits if type(q_logits) is Tensor else q_logits)
    measures = chosen.divergences(as_rows(p_logits), as_rows(q_logits))
    if p_logits.ndim != 2:
        measures = measures.view(len(MEASURES), *p_logits.shape[:-1])
    return Divergences(*measures.unbind())


def pairwise_divergences(logits: Tensor, *, backend: str = "auto") -> Divergences:
    """
    Compare every row of [..., S, V] logits with every other.

    The results are [..., S, S], with row i as p and row j as q at [i, j].
    """
    checks.check_row_list(logits)
    if watched(logits):
        return Divergences(*library.pairwise_divergences(logits, backend))
    return Divergences(*compare_all(choose(backend, logits), logits).unbind())
