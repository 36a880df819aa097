"""Many traces' columns end to end, so that a summary of all of them is a few numpy calls."""

import functools
import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.answers import answer_span
from stepdiv.core.trace.signals import step_column
from stepdiv.core.trace.trace import Floats, Trace, has_logits

Mask = NDArray[np.bool_]
Features = dict[str, Floats]

_OPTION = re.compile(r"[A-J](?<![\w'’-].)(?:(?=[.):]|\s*$| (?:is|and|or)\b)|(?<=ption .)\b)", re.M)


def _mean(values: Floats, starts: Any, counts: Any) -> Floats:
    return np.add.reduceat(values, starts) / counts


def _std(values: Floats, starts: Any, counts: Any) -> Floats:
    return np.sqrt(
        _mean((values - _mean(values, starts, counts).repeat(counts)) ** 2, starts, counts)
    )


# Sums and maxima of uncertainty span orders of magnitude, so they enter as logarithms.
_SUMMARIES: dict[str, Callable[[Floats, Any, Any], Any]] = {
    "mean": _mean,
    "max": lambda x, starts, _: np.maximum.reduceat(x, starts),
    "min": lambda x, starts, _: np.minimum.reduceat(x, starts),
    "std": _std,
    "first": lambda x, starts, _: x[starts],
    "last": lambda x, starts, counts: x[starts + counts - 1],
    "log_sum": lambda x, starts, _: np.log(0.02 + np.add.reduceat(abs(x), starts)),
    "log_max": lambda x, starts, _: np.log(0.02 + np.maximum.reduceat(abs(x), starts)),
    "mean_log": lambda x, starts, counts: _mean(np.log(0.001 + abs(x)), starts, counts),
}


class LacksColumn(KeyError):
    """Its arguments are the trace's place in the batch, and the column."""


class TraceBatch:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces, self.has_logits = traces, has_logits(traces[0])
        self._tokens: dict[str, Any] = {}

    def parts(self, read: Callable[[Trace], Any]) -> list[Any]:
        found: list[Any] = []
        try:
            found.extend(map(read, self.traces))
        except KeyError as column:
            raise LacksColumn(len(found), column) from None
        return found

    def tokens(self, name: str) -> Any:
        if name not in self._tokens:
            self._tokens[name] = np.concatenate(self.parts(lambda trace: trace.tokens[name]))
        return self._tokens[name]

    @functools.cached_property
    def owner(self) -> NDArray[np.intp]:
        """Each token's trace."""
        return np.arange(len(self.traces)).repeat(self.parts(lambda t: len(t.tokens["included"])))

    def count(self, among: Any = True) -> NDArray[Any]:
        """Of each trace's included tokens."""
        return np.bincount(self.owner, self.tokens("included") & among, len(self.traces))

    def _summarise(self, name: str, values: Any, owner: Any, ways: Sequence[str]) -> Features:
        known = np.isfinite(values)
        counts = np.bincount(owner[known], minlength=len(self.traces))
        some, values = counts[counts > 0], values[known].astype(np.float64)
        found = {f"{name}_{way}": np.full(len(counts), np.nan) for way in ways}
        for way in ways if len(some) else ():
            found[f"{name}_{way}"][counts > 0] = _SUMMARIES[way](values, some.cumsum() - some, some)
        return found

    def of_parts(self, name: str, read: Callable[[Trace], Any], *ways: str) -> Features:
        """Summaries of each trace's finite values. They are NaN for a trace that has none."""
        parts = self.parts(read)
        owner = np.arange(len(parts)).repeat([*map(len, parts)])
        return self._summarise(name, np.concatenate(parts), owner, ways)

    def of_steps(self, name: str, column: str, *ways: str) -> Features:
        table, key = (
            column.split("/", 1) if column.startswith(("csd/", "sfc/")) else ("steps", column)
        )

        def read(trace: Trace) -> Any:
            return ({} if table == "sfc" and trace.sfc_missing else getattr(trace, table))[key]

        return self.of_parts(name, read, *ways)

    def of_own_column(self, name: str, column: str, *ways: str) -> Features:
        """As `of_steps`, for a column that the user may have made, and that is checked."""
        return self.of_parts(name, lambda trace: step_column(trace, column), *ways)

    def of_tokens(self, among: Any, prefix: str = "", **ways: tuple[str, ...]) -> Features:
        """Without logits, a column that needs them is left out."""
        chosen, found = self.tokens("included") & among, Features()
        for name, own in ways.items():
            if self.has_logits or name in self.traces[0].tokens:
                found |= self._summarise(
                    prefix + name, self.tokens(name)[chosen], self.owner[chosen], own
                )
        return found

    @functools.cached_property
    def texts(self) -> list[str]:
        return self.parts(lambda trace: "".join(trace.tokens["text"]))

    @functools.cached_property
    def _places(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each trace and each token ends, with all the texts end to end."""
        texts = chain.from_iterable(self.parts(lambda trace: trace.tokens["text"]))
        return np.cumsum([0, *map(len, self.texts)]), np.fromiter(
            map(len, texts), np.int64
        ).cumsum()

    def within(self, spans: Sequence[tuple[int, int, int]]) -> Mask:
        """The tokens that overlap these spans: each a trace's place, a start and an end."""
        firsts, ends = self._places
        which, start, end = np.array(spans, np.int64).reshape(-1, 3).T
        first, last = (ends.searchsorted(firsts[which] + at, "right") for at in (start, end - 1))
        edges = np.bincount(first, None, len(ends) + 1) - np.bincount(last + 1, None, len(ends) + 1)
        return edges.cumsum()[:-1] > 0

    @functools.cached_property
    def digits(self) -> Mask:
        codes = np.frombuffer("".join(self.texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        others = [code for code in np.unique(codes[codes > 127]).tolist() if chr(code).isdecimal()]
        at = np.flatnonzero((codes - np.uint32(48) < 10) | np.isin(codes, others))
        return np.bincount(self._places[1].searchsorted(at, "right"), minlength=len(self.owner)) > 0

    @functools.cached_property
    def answer(self) -> Mask:
        """The tokens of the answer that a response states."""
        spans = []
        for i, (trace, whole) in enumerate(zip(self.traces, self.texts, strict=True)):
            text = trace.answer_text if trace.text == whole else whole
            if span := answer_span(text):
                before = len(whole) - len(text)
                spans.append((i, before + span[0], before + span[1]))
        return self.within(spans)

    @functools.cached_property
    def options(self) -> Mask:
        """The tokens that name an option by its letter."""
        found = ((i, _OPTION.finditer(text)) for i, text in enumerate(self.texts))
        return self.within([(i, *match.span()) for i, matches in found for match in matches])
