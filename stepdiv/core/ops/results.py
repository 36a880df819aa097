"""What the ops return."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor


class _Fields:
    """
    A backend writes a result's fields as the rows of one tensor. Making a view of each would take
    as long as the rest of a small call, so a field's view is made when it is first read.
    """

    __slots__ = ("_rows",)

    @classmethod
    def _from_rows(cls, stacked: Tensor, absent: Container[str]) -> Self:
        made = object.__new__(cls)
        object.__setattr__(made, "_rows", (stacked, absent))
        return made

    if not TYPE_CHECKING:  # or any name would pass for a field

        def __getattr__(self, name: str) -> Tensor | None:
            if name not in self.__match_args__:
                raise AttributeError(f"{type(self).__name__} has no field {name!r}")
            stacked, absent = self._rows
            view = None if name in absent else stacked[self.__match_args__.index(name)]
            object.__setattr__(self, name, view)
            return view


@dataclass(frozen=True, slots=True, eq=False)
class TokenStats(_Fields):
    """
    float32 tensors with the logits' leading shape. With z = logits / temperature, p = softmax(z):

    Attributes:
        logsumexp: ln Σ exp z.
        entropy: −Σ p ln p.
        varentropy: Σ p (ln p + entropy)².
        self_certainty: KL(uniform ‖ p), over the unmasked entries.
        max_logprob: ln of the largest p.
        margin: The largest p minus the second largest.
        logprob: ln p of each token; None if no tokens were given.
        top_k_confidence: Minus the mean of the k largest ln p; None if `confidence_k` was 0.
    """

    logsumexp: Tensor
    entropy: Tensor
    varentropy: Tensor
    self_certainty: Tensor
    max_logprob: Tensor
    margin: Tensor
    logprob: Tensor | None
    top_k_confidence: Tensor | None


@dataclass(frozen=True, slots=True, eq=False)
class Divergences(_Fields):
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
