"""Compiles a step rule and a span rule into the lookup tables that the kernels follow."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.ops.layout import CHOSEN, OPENS_STEP
from stepdiv.core.tracking.rules import Rule, Span, shapes
from stepdiv.core.tracking.vocabulary import Vocabulary


class Automaton(NamedTuple):
    kinds: NDArray[np.int32]
    """[tokens]: tokens that the rules cannot tell apart share a kind. Kind 0 spells nothing."""
    moves: NDArray[np.int32]
    """As `Tables.moves`. State 0 is the start."""


def _compile(rule: Rule, span: Span, vocabulary: Vocabulary) -> Automaton:
    distinct: dict[Any, int] = {("", ""): 0}
    pairs = zip(shapes(rule, vocabulary), span.shapes(vocabulary), strict=True)
    kinds = [distinct.setdefault(pair, len(distinct)) for pair in pairs]
    rule_move, span_move = functools.cache(rule.move), functools.cache(span.move)
    states: list[tuple[Any, Any]] = [(rule.start, span.start)]
    number: dict[Any, int] = {}  # the start is never come back to, so it marks the first token
    moves = []
    for state, (in_rule, in_span) in enumerate(states):  # which grows as states are reached
        for rule_shape, span_shape in distinct:
            for flags in range(4):
                include, forced = bool(flags & CHOSEN) and not in_span[0], bool(flags & OPENS_STEP)
                moved, opens = rule_move(rule.start if forced else in_rule, rule_shape, include)
                after = moved, span_move(in_span, span_shape)
                if after not in number:
                    number[after] = len(states)
                    states.append(after)
                moves.append(4 * number[after] + 2 * include + (state > 0 and (opens or forced)))
    by_kind = np.array(moves, np.int32).reshape(len(states), -1, 4).transpose(1, 2, 0)
    return Automaton(np.array(kinds, np.int32), np.ascontiguousarray(by_kind))


def automaton_of(rule: Rule, span: Span, vocabulary: Vocabulary) -> Automaton:
    if (rule, span) not in vocabulary.derived:
        vocabulary.derived[rule, span] = _compile(rule, span, vocabulary)
    return vocabulary.derived[rule, span]
