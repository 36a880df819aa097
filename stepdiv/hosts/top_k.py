"""What the k largest log-probabilities of each position say, with nothing renormalised."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepdiv.core.ops.divergence import divergences
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.trace.trace import Columns
from stepdiv.hosts.replies import Top

_STAND_IN = -9999.0
_ROUNDING = 0.02
"""How far above 1 a server's probabilities may add up, as they do in half precision."""


def as_logprobs(values: Any) -> NDArray[np.float64]:
    """NaN where the server gave none, or a stand-in."""
    try:
        found = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise ValueError("a log-probability is not a number") from None
    if found.ndim != 1:
        raise ValueError("each token must have one log-probability")
    if (found > _ROUNDING).any():
        raise ValueError(
            f"a log-probability is {np.nanmax(found):g}, and none can be above 0; these may be "
            "probabilities, logits or losses"
        )
    return np.where(found > _STAND_IN, np.minimum(found, 0), np.nan)


def _k_of(tops: Sequence[Top], drawn: NDArray[np.float64]) -> int:
    """vLLM adds the drawn token to a list that lacks it, so a list that ends in it proves less."""
    sure = [
        len(top)
        for top, x in zip(tops, drawn, strict=True)
        if not top[1:] or x != min(y or 0 for _, y in top)
    ]
    return max(sure) if any(sure) else min(filter(None, map(len, tops)), default=0)


class TopK:
    """
    Attributes:
        k: How many tokens a position names.
        logprobs: [T, k], the largest first, and NaN where a list is short.
        names: [T, k] numbers, one for each token that is named anywhere.
    """

    def __init__(self, tops: Sequence[Top], drawn: NDArray[np.float64], drawn_first: bool) -> None:
        """With `drawn_first`, a list holds the drawn token even if that ousts the kth."""
        self.k = k = _k_of(tops, drawn)
        numbers: dict[Any, int] = {}
        values, self.names = np.full((len(drawn), k), np.nan), np.zeros((len(drawn), k), np.int64)
        for t, top in enumerate(tops):
            best = sorted(top, key=lambda pair: math.inf if pair[1] is None else -pair[1])[:k]
            values[t, : len(best)] = [x for _, x in best]
            self.names[t, : len(best)] = [
                numbers.setdefault(name, len(numbers)) for name, _ in best
            ]
        self.logprobs = as_logprobs(values.ravel()).reshape(values.shape)
        self._p, self._width = np.nan_to_num(np.exp(self.logprobs)), len(numbers) + 1
        if (most := self._p.sum(1).max(initial=0)) > 1 + _ROUNDING:
            raise ValueError(f"the top probabilities of one token add up to {most:.3f}")
        ousted = (
            drawn_first & (np.fromiter(map(len, tops), int) == k) & (drawn == self.logprobs[:, -1])
        )
        self._kth_unknown = ousted & (self._p[:, -1] < 1 - self._p.sum(1))

    def columns(self) -> Columns:
        p, known = self._p, ~np.isnan(self.logprobs[:, 0])
        mass = np.minimum(p.sum(1), 1)
        rest = 1 - mass
        entropy = -np.nansum(p * self.logprobs, 1) - rest * np.log(np.where(rest > 0, rest, 1))
        named = (p > 0).sum(1)
        # A short list gives the k largest only where it is all of the distribution.
        whole = (named == self.k) | (np.isnan(self.logprobs[:, -1]) & (rest < 1e-6))
        columns = {
            "max_logprob": self.logprobs[:, 0],
            **({"margin": p[:, 0] - p[:, 1]} if self.k > 1 else {}),
            "top_k_confidence": np.where(
                whole, -np.nansum(self.logprobs, 1) / named.clip(1), np.nan
            ),
            "top_k_mass": mass,
            "top_k_entropy": entropy,
        }
        for name in (
            "top_k_confidence",
            "top_k_mass",
            *{1: ["max_logprob"], 2: ["margin"]}.get(self.k, ()),
        ):
            columns[name] = np.where(self._kth_unknown, np.nan, columns[name])
        return {name: np.where(known, x, np.nan).astype(np.float32) for name, x in columns.items()}

    def between_steps(
        self, step: NDArray[np.int64], weights: NDArray[Any], prefix: str
    ) -> tuple[Columns, Columns]:
        """CSD and SFC of the steps' mean distributions, over the named tokens and the rest."""
        weights, size = weights * ~np.isnan(self.logprobs[:, 0]), step[-1] + 1
        sums = np.zeros((size, self._width), np.float32)
        np.add.at(sums, (step[:, None], self.names), self._p * weights[:, None])
        sums[:, -1] = np.bincount(step, (1 - self._p.sum(1)).clip(0) * weights)
        with np.errstate(invalid="ignore"):
            logs = torch.from_numpy(np.log(np.maximum(sums / sums.sum(1)[:, None], 2.0**-126)))
        before = logs[:-1]
        pairs = (divergences(before, q) for q in (logs[1:], logs[-1:].expand_as(before)))
        csd, sfc = (
            {f"{prefix}top_k/{x}": getattr(each, x).numpy() for x in MEASURES} for each in pairs
        )
        return csd, sfc
