"""The summary of traces that compare two models, and where their divergence lies."""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace.bootstrap import Interval, bootstrap
from stepdiv.core.trace.departures import KL, PREFIX, SAME_TOP
from stepdiv.core.trace.display import shortened
from stepdiv.core.trace.trace import Floats, Trace, holds_digit

PERCENTILES = (50, 90, 99, 99.9, 100)
SPLITS = ("position", "token_class", "thinking")

_POSITIONS = (0, 1, 16, 64, 256, 1024, 4096, 16_384, math.inf)
_SUMMED = (KL, SAME_TOP, "logprob", PREFIX + "logprob")
_WORST = 5

Mask = NDArray[np.bool_]
Sums = Mapping[Hashable, Floats]
"""For each problem, how many tokens it has, and then their sums of `_SUMMED`."""


class Part(NamedTuple):
    """Some of the tokens: their number, their mean KL with its 95% interval, and `same_top`."""

    name: str
    tokens: int
    kl: float
    kl_interval: tuple[float, float]
    same_top: float


class Departure(NamedTuple):
    """A step and its mean KL. `trace` is its trace's place among the traces."""

    kl: float
    trace: int
    step: int
    text: str


def _severity(step: Departure) -> tuple[bool, float]:
    return (True, 0) if math.isnan(step.kl) else (False, step.kl)


def _sums(trace: Trace, where: Mask) -> Floats:
    columns = (trace.tokens[name][where].sum(dtype=np.float64) for name in _SUMMED)
    return np.array([where.sum(), *columns])


def _problem(trace: Trace, place: int) -> Hashable:
    return place if trace.group is None else ("group", trace.group)


def _mean_kl(sums: Iterable[Sequence[float] | Floats]) -> Interval:
    """A problem's tokens are drawn together, since they are far from independent."""
    counts, totals = np.array([row[:2] for row in sums if row[0]]).reshape(-1, 2).T
    if not np.isfinite(totals).all():
        return Interval(*[float(totals.sum())] * 3)
    return bootstrap(lambda rows: totals[rows].sum() / counts[rows].sum(), np.arange(len(counts)))


def _part(name: str, sums: Sums) -> Part:
    count, _, same, *_ = np.sum([*sums.values()], 0)
    kl, low, high = _mean_kl(sums.values())
    bounds = (0.0, math.inf) if math.isnan(low) and not math.isnan(kl) else (low, high)
    return Part(name, int(count), kl, bounds, float(same / count))


def _parts(trace: Trace, by: str) -> Iterator[tuple[Any, str, Mask]]:
    """Each part's place in the order, its name, and which of the tokens are in it."""
    if by == "position":
        positions = np.arange(trace.n_tokens)
        for start, stop in pairwise(_POSITIONS):
            end = " on" if stop == math.inf else f" to {stop - 1}" if stop > start + 1 else ""
            yield start, f"{start}{end}", (start <= positions) & (positions < stop)
    elif by == "token_class":
        classes = {"numbers": holds_digit(trace)}
        for name in trace.settings.get("token_classes") or ():
            classes[name] = trace.tokens[f"{name}/weight"] > 0
        yield from (((0, name), name, where) for name, where in classes.items())
        yield (1, ""), "the rest", ~np.any([*classes.values()], 0)
    elif by == "thinking":
        thinking = np.asarray(trace.steps["thinking"], bool)[trace.tokens["step"]]
        yield from ((0, "thinking", thinking), (1, "answer", ~thinking))
    else:
        value = trace.meta.get(by)
        name = value if isinstance(value, str) else json.dumps(value, default=str)
        order = (0, value, name) if isinstance(value, int | float) else (1, 0, name)
        yield order, name, np.ones(trace.n_tokens, bool)


class Comparison:
    """
    What `compare` found. Make one from any traces that it made, or from `scan` of their run.

    Means are over the tokens that are not excluded. They are NaN if either model's logits were
    broken at any of those, and the KL is infinite where q masks a token that p does not.

    Attributes:
        traces: `score`'s traces of the first model, with the columns that begin "compare/".
        kl: The mean of KL(p ‖ q), in nats.
        kl_interval: Its 95% bootstrap interval over texts, of which those of one `group` count as
            one. With fewer than five, nothing bounds it, and it is (0, inf).
        kl_percentiles: Of the tokens' KL, at 50, 90, 99, 99.9 and 100.
        same_top: The share of tokens where the likeliest token is the same.
        perplexity: The first model's, and `other_perplexity` is the other's.
        tokens: How many tokens were compared, and `broken` is how many of them are NaN.
        worst_steps: The five steps of the highest mean KL, after any that are broken.
    """

    def __init__(self, traces: Iterable[Trace]) -> None:
        self.traces = list(traces) if isinstance(traces, Iterator) else traces
        self._sums: dict[Hashable, Floats] = defaultdict(lambda: np.zeros(1 + len(_SUMMED)))
        self.worst_steps: list[Departure] = []
        columns = []
        for place, trace in enumerate(self.traces):
            if KL not in trace.tokens:
                raise ValueError(f"trace {place} has no column {KL!r}: compare did not make it")
            self._sums[_problem(trace, place)] += _sums(trace, included := trace.tokens["included"])
            columns.append(trace.tokens[KL][included])
            steps = enumerate(zip(trace.steps[KL].tolist(), trace.steps["text"], strict=True))
            counts = np.bincount(trace.tokens["step"], included)
            known = [Departure(kl, place, i, text) for i, (kl, text) in steps if counts[i]]
            self.worst_steps = heapq.nlargest(_WORST, self.worst_steps + known, key=_severity)
        self._texts, values = len(columns), np.concatenate([np.zeros(0, np.float32), *columns])
        if not len(values):
            raise ValueError("there is nothing to compare: the responses have no tokens")
        _, self.tokens, self.kl, self.kl_interval, self.same_top = _part("", self._sums)
        with np.errstate(over="ignore"):
            perplexities = np.exp(-np.sum([*self._sums.values()], 0)[-2:] / self.tokens)
        self.perplexity, self.other_perplexity = perplexities.tolist()
        self.broken = int(np.isnan(values).sum())
        method: Any = "higher" if np.isinf(values).any() else "linear"
        percentiles = np.percentile(values, PERCENTILES, method=method).tolist()
        self.kl_percentiles = dict(zip(PERCENTILES, percentiles, strict=True))

    def split(self, by: str) -> list[Part]:
        """
        The KL of each part of the tokens.

        `by` is "position" (in the response), "token_class" (numbers, any other classes that were
        tracked, and the rest), "thinking" (against the answer), or the name of a meta column.
        """
        sums: dict[tuple[Any, str], dict[Hashable, Any]] = defaultdict(lambda: defaultdict(int))
        columns: set[str] = set()
        for place, trace in enumerate(self.traces):
            columns.update(trace.meta)
            for order, name, where in _parts(trace, by):
                if (where := where & trace.tokens["included"]).any():
                    sums[order, name][_problem(trace, place)] += _sums(trace, where)
        if by not in (*SPLITS, *columns):
            raise ValueError(f"by must be one of {[*SPLITS, *sorted(columns)]}, got {by!r}")
        return [_part(name, sums[order, name]) for order, name in sorted(sums)]

    def minus(self, other: "Comparison") -> Interval:
        """This KL less that of another comparison of the same texts, with its paired interval."""
        ours, theirs = self._sums, other._sums
        if {k: x[0] for k, x in ours.items()} != {k: x[0] for k, x in theirs.items()}:
            raise ValueError("the two comparisons are not of the same texts")
        with np.errstate(invalid="ignore"):
            return _mean_kl((row[0], row[1] - theirs[key][1]) for key, row in ours.items())

    def summary(self) -> dict[str, Any]:
        """The figures by name."""
        names = ("kl", "kl_interval", "kl_percentiles", "same_top", "perplexity")
        return {x: getattr(self, x) for x in (*names, "other_perplexity", "tokens", "broken")}

    def __repr__(self) -> str:
        percentiles = ", ".join(f"{at:g}%: {kl:.4g}" for at, kl in self.kl_percentiles.items())
        broken = f"; the logits of {self.broken:,} are broken" if self.broken else ""
        lines = [
            f"Compared {self.tokens:,} tokens of {self._texts:,} texts{broken}",
            f"mean KL         {self.kl:.4g} ({interval_in_words(*self.kl_interval)})",
            f"percentiles     {percentiles}",
            f"same top token  {self.same_top:.1%}",
            f"perplexity      {self.perplexity:.4g}; the other's {self.other_perplexity:.4g}",
            "steps that differ most:",
        ]
        for kl, trace, step, text in self.worst_steps:
            lines.append(f"  KL {kl:<8.4g} text {trace}, step {step}: {shortened(text, 60)}")
        return "\n".join(lines)


def interval_in_words(low: float, high: float) -> str:
    unbounded = math.isnan(low) or (low == 0 and high == math.inf)
    return "no interval" if unbounded else f"{low:.3g} to {high:.3g}"
