"""Compiles the rules for steps, spans and thinking into lookup tables for the kernels."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.ops.layout import CHOSEN, OPENS_STEP
from stepdiv.core.tracking.rules import Rule, Span, shapes
from stepdiv.core.tracking.thinking import Event, ThinkingRule
from stepdiv.core.tracking.vocabulary import Vocabulary


class Automaton(NamedTuple):
    kinds: NDArray[np.int32]
    """[tokens]: tokens that the rules cannot tell apart share a kind. Kind 0 spells nothing."""
    moves: NDArray[np.int32]
    """As `Tables.moves`. State 0 is the start."""


class Rules:
    """A step rule, an excluded span and the thinking markers, which read each token together."""

    def __init__(self, rule: Rule, span: Span, thinking: ThinkingRule) -> None:
        self._rule, self._span, self._thinking = rule, span, thinking
        self._moves: list[Any] = [functools.cache(each.move) for each in (rule, span, thinking)]
        self.start = rule.start, span.start, thinking.start, False

    def shapes(self, vocabulary: Vocabulary) -> list[Any]:
        own = (each.shapes(vocabulary) for each in (self._span, self._thinking))
        return list(zip(shapes(self._rule, vocabulary), *own, strict=True))

    def move(self, state: Any, shape: Any, flags: int = CHOSEN) -> tuple[Any, bool, bool]:
        """The next state, whether the token is included, and whether it opens a step."""
        # `bare`: whether the step had no letter before the marker that may be under way.
        (in_rule, in_span, in_thinking, bare), rule = state, self._rule
        rule_move, span_move, thinking_move = self._moves
        include, forced = bool(flags & CHOSEN) and not in_span[0], bool(flags & OPENS_STEP)
        in_rule = rule.start if forced else in_rule
        moved, opens = rule_move(in_rule, shape[0], include)
        thought, event = thinking_move(in_thinking, shape[2])
        bare = opens or (bare if in_thinking[1] else in_rule == rule.start)
        if event is Event.CLOSES:
            moved, opens = rule.closed if include or in_rule != rule.start else in_rule, False
        elif event is Event.MAY_CLOSE and opens:  # no token can be taken back out of a step
            moved, opens = in_rule, False
        elif event is Event.OPENS and bare and rule.delimiters:
            moved = rule.start  # a marker's letters do not count
        after = moved, span_move(in_span, shape[1]), thought, bare and bool(thought[1])
        return after, include, opens or forced


def _compile(rules: Rules, vocabulary: Vocabulary) -> Automaton:
    distinct: dict[Any, int] = {("", "", ""): 0}
    kinds = [distinct.setdefault(shape, len(distinct)) for shape in rules.shapes(vocabulary)]
    states = [rules.start]
    number: dict[Any, int] = {}  # the start is never come back to, so it marks the first token
    moves = []
    for at, state in enumerate(states):  # which grows as states are reached
        for shape in distinct:
            for flags in range(4):
                after, include, opens = rules.move(state, shape, flags)
                if after not in number:
                    number[after] = len(states)
                    states.append(after)
                moves.append(4 * number[after] + 2 * include + (at > 0 and opens))
    by_kind = np.array(moves, np.int32).reshape(len(states), -1, 4).transpose(1, 2, 0)
    return Automaton(np.array(kinds, np.int32), np.ascontiguousarray(by_kind))


def automaton_of(
    rule: Rule, span: Span, thinking: ThinkingRule, vocabulary: Vocabulary
) -> Automaton:
    if (key := (rule, span, thinking)) not in vocabulary.derived:
        vocabulary.derived[key] = _compile(Rules(*key), vocabulary)
    return vocabulary.derived[key]
