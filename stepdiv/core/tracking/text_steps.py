"""The tracker's step rules, for tokens that come as text with no tokenizer."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.answers.markers import Thinking
from stepdiv.core.tracking.rules import Counted, Rule, has_letter


@functools.lru_cache(16)
def _mover(rule: Rule) -> Any:
    seen = 1 if isinstance(rule, Counted) else None

    @functools.lru_cache(200_000)
    def move(state: Any, piece: str) -> Any:
        return rule.move(state, "".join(map(rule.simplify, piece))[:seen], True)

    return move


class StepStarts:
    """
    Finds the tokens that start a step, among tokens that come in parts.

    Attributes:
        size: The place of the next token. The first, at `first`, is in a step already.
    """

    def __init__(self, rule: Rule, first: int = 0) -> None:
        self._rule, self._state, self.size = rule, rule.start, first
        self._starts: list[int] = []
        self._last_letter = -1

    def add(
        self, pieces: Sequence[str], spelled: Sequence[str], markers: list[tuple[int, int, str]]
    ) -> None:
        """`pieces` are a `Vocabulary`'s, and the `markers` of a `Thinking` lie in `spelled`."""
        pieces, closing, move = list(pieces), set[int](), _mover(self._rule)
        ends = np.array([*accumulate(map(len, spelled))] if markers else ())
        for start, end, role in markers:
            last = int(ends.searchsorted(end))
            for at in range(min(int(ends.searchsorted(start, "right")), last), last + 1):
                if role == "closing":
                    closing.add(at)
                elif pieces[at].strip() and len(spelled[at].strip()) <= end - start:
                    pieces[at] = "§"  # a marker's letters do not count
        state: Any = self._state
        for at, piece in enumerate(pieces):
            state, opens = (self._rule.closed, False) if at in closing else move(state, piece)
            if opens:
                self._starts.append(self.size + at)
        lettered = (self.size + at for at in reversed(range(len(pieces))) if has_letter(pieces[at]))
        self._last_letter = next(lettered, self._last_letter)
        self._state, self.size = state, self.size + len(pieces)

    def take_sure(self) -> list[int]:
        """The new starts, but for that of a step with no letter, which may join the one before."""
        sure = len(self._starts) - (self._starts[-1:] > [self._last_letter])
        taken, self._starts = self._starts[:sure], self._starts[sure:]
        return taken


def steps_of(
    rule: Rule, pieces: Sequence[str], spelled: Sequence[str], thinking: Thinking
) -> NDArray[np.int64]:
    """Each token's step."""
    starts, opened = StepStarts(rule), np.zeros(len(pieces), np.int64)
    starts.add(pieces, spelled, thinking.markers)
    opened[starts.take_sure()] = 1
    return opened.cumsum()
