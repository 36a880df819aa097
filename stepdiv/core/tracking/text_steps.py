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


def steps_of(
    rule: Rule, pieces: Sequence[str], spelled: Sequence[str], thinking: Thinking
) -> NDArray[np.int64]:
    """Each token's step. `pieces` are a `Vocabulary`'s, and `thinking` lies in `spelled`."""
    pieces, closing, move = list(pieces), set[int](), _mover(rule)
    ends = np.array([*accumulate(map(len, spelled))] if thinking.markers else ())
    for start, end, role in thinking.markers:
        last = int(ends.searchsorted(end))
        for at in range(min(int(ends.searchsorted(start, "right")), last), last + 1):
            if role == "closing":
                closing.add(at)
            elif pieces[at].strip() and len(spelled[at].strip()) <= end - start:
                pieces[at] = "§"  # a marker's letters do not count
    state, starts = rule.start, []
    for at, piece in enumerate(pieces):
        state, opens = (rule.closed, False) if at in closing else move(state, piece)
        if opens:
            starts.append(at)
    if starts and not any(map(has_letter, pieces[starts[-1] :])):
        starts.pop()
    opened = np.zeros(len(pieces), np.int64)
    opened[starts] = 1
    return opened.cumsum()
