"""What the k largest log-probabilities of each position say, with nothing renormalised."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace.trace import Columns, Floats
from stepdiv.hosts.alignment import UNKNOWN
from stepdiv.hosts.reply_choice import Choice, as_bytes
from stepdiv.hosts.sparse_divergences import Distributions, between_rows

_STAND_IN = -9999.0
_ROUNDING = 0.02
"""How far above 1 a server's probabilities may add up, as they do in half precision."""


def _possible(logprobs: Floats) -> Floats:
    """NaN for a stand-in, and for what is above 0."""
    return np.where((logprobs > _STAND_IN) & (logprobs <= _ROUNDING), logprobs.clip(max=0), np.nan)


def drawn_logprobs(choice: Choice) -> Floats:
    """NaN where the server gave none, or one that cannot be true."""
    try:
        given = np.array(choice.logprobs, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a log-probability is not a number") from None
    if given.ndim != 1:
        raise ValueError("each token must have one log-probability")
    if (given > _ROUNDING).sum() >= max(1, (given < 0).sum()):
        raise ValueError(
            f"a log-probability is {np.nanmax(given):g}, and none can be above 0; these may be "
            "probabilities, logits or losses"
        )
    if choice.drafted or choice.tops.names:
        # llama.cpp does not score a token that it takes from a draft model, and writes 0 for it.
        given[(given == 0) & (np.diff(choice.tops.bounds) == 0)] = np.nan
    return _possible(given)


def at_sources(values: NDArray[np.generic], sources: Sequence[int], unknown: float) -> Floats:
    """A column of the reply's tokens as one of the trace's."""
    taken: Floats = values[np.asarray(sources, np.intp)].astype(np.float64, copy=False)
    taken[np.equal(sources, UNKNOWN)] = unknown
    return taken


def _padded(choice: Choice, sources: Sequence[int]) -> tuple[Floats, NDArray[np.int32]]:
    """The lists' log-probabilities and names, a row a token, with one column to spare."""
    tops, bounds = choice.tops, np.asarray(choice.tops.bounds)
    starts, sizes = bounds[sources], np.diff(bounds)[sources] * np.not_equal(sources, UNKNOWN)
    shape = len(sources), sizes.max() + 1
    logprobs, names = np.full(shape, np.nan), np.full(shape, UNKNOWN, np.int32)
    filled = np.arange(shape[1]) < sizes[:, None]
    places = (starts[:, None] + np.arange(shape[1]))[filled]
    logprobs[filled] = _possible(np.asarray(tops.logprobs)[places])
    names[filled] = np.asarray(tops.names)[places]
    return logprobs, names


def _k_of(sizes: NDArray[np.int64], ends_in_drawn: NDArray[np.bool_]) -> int:
    """vLLM adds the drawn token to a list that lacks it, so a list that ends in it proves less."""
    sure = sizes[(sizes == 1) | ~ends_in_drawn].max(initial=0)
    return int(sure or sizes[sizes > 0].min())


class TopK:
    """
    Attributes:
        k: How many tokens a position names.
        logprobs: [T, k], the largest first, and NaN where a list is short or cannot be true.
        names: [T, k] numbers, one for each token that is named anywhere.
    """

    def __init__(self, choice: Choice, sources: Sequence[int], drawn: Floats) -> None:
        """`sources` and `drawn` have a row for each token of the trace."""
        logprobs, names = _padded(choice, sources)
        sizes, least = (names != UNKNOWN).sum(1), np.fmin.reduce(logprobs, 1)
        self.k = k = _k_of(sizes, drawn == least)
        masses = np.nansum(np.exp(logprobs), 1)
        if 2 * (masses > 1 + _ROUNDING).sum() > (sizes > 0).sum():
            raise ValueError(f"the top probabilities of one token add up to {masses.max():.3f}")
        # Some servers list only the others. A token may be spelled otherwise in its own list.
        numbers, unlisted = choice.tops.numbers, dict[bytes, int]()
        for row in np.flatnonzero((drawn > least) & ~(logprobs == drawn[:, None]).any(1)):
            token = as_bytes(choice.tokens[sources[row]])
            if (name := numbers.get(token)) is None:
                name = unlisted.setdefault(token, len(numbers) + len(unlisted))
            if name not in names[row]:
                logprobs[row, -1], names[row, -1] = drawn[row], name
        order = np.argsort(-logprobs, 1, kind="stable")[:, :k]
        self.logprobs = np.take_along_axis(logprobs, order, 1)
        self.names = np.take_along_axis(names, order, 1)
        self._width = len(numbers) + len(unlisted) + 1
        self.logprobs[masses > 1 + _ROUNDING] = np.nan
        self._p = np.nan_to_num(np.exp(self.logprobs), copy=False)
        # With the drawn token a list may add up to more than 1, and is then no distribution.
        self._is_distribution = ~np.isnan(self.logprobs[:, 0]) & (self._p.sum(1) <= 1 + _ROUNDING)
        ousted = choice.drawn_first & (sizes == k) & (drawn == self.logprobs[:, -1])
        self._kth_unknown = ousted & (self._p[:, -1] < 1 - self._p.sum(1))

    def columns(self) -> Columns:
        p = self._p
        mass = np.minimum(p.sum(1), 1)
        rest = 1 - mass
        entropy = -np.nansum(p * self.logprobs, 1) - rest * np.log(np.where(rest > 0, rest, 1))
        named = (p > 0).sum(1)
        # A short list gives the k largest only where it is all of the distribution.
        whole = (named == self.k) | (np.isnan(self.logprobs[:, -1]) & (rest < 1e-6))
        confidence = np.where(whole, -np.nansum(self.logprobs, 1) / named.clip(1), np.nan)
        columns = {"margin": p[:, 0] - p[:, 1]} if self.k > 1 else {}
        columns |= {"top_k_mass": mass, "top_k_entropy": entropy}
        columns = {name: np.where(self._is_distribution, x, np.nan) for name, x in columns.items()}
        columns = {"max_logprob": self.logprobs[:, 0], "top_k_confidence": confidence} | columns
        need_kth = {1: ["max_logprob"], 2: ["margin"]}.get(self.k, [])
        for name in ("top_k_confidence", "top_k_mass", *need_kth):
            columns[name] = np.where(self._kth_unknown, np.nan, columns[name])
        return {name: values.astype(np.float32) for name, values in columns.items()}

    def between_steps(
        self, step: NDArray[np.int64], weights: NDArray[np.generic], prefix: str
    ) -> tuple[Columns, Columns]:
        """CSD and SFC of the steps' mean distributions, over the named tokens and the rest."""
        counted, size = weights * self._is_distribution, int(step[-1]) + 1
        masses = np.column_stack([self._p, (1 - self._p.sum(1)).clip(0)])
        masses *= counted[:, None]
        names = np.column_stack([self.names, np.full(len(step), self._width - 1, np.int32)])
        steps = Distributions.summed(step, names, masses, (size, self._width))
        pairs = (np.arange(1, size), np.full(size - 1, size - 1))
        csd, sfc = (
            {f"{prefix}top_k/{name}": values for name, values in between_rows(steps, q).items()}
            for q in pairs
        )
        return csd, sfc
