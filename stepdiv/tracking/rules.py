"""
Where steps begin. A rule is an automaton over tokens, which `compile_rule` turns into the lookup
tables that the kernels follow on the device.
"""

import enum
import functools
import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepdiv.tracking.vocabulary import CLOSE_THINKING, OPEN_THINKING, Vocabulary

Steps = str | int | Sequence[str]

_NAMED = {"line": ("\n",), "paragraph": ("\n\n",), "sentence": ("\n", ". ", "? ", "! ")}

# Stand-ins, which no pattern holds: its bytes are ASCII or surrogate escapes.
_SPACE, _LETTER, _SYMBOL, _CONTINUATION = "\u2003", "é", "§", "…"


class _State(enum.Enum):
    """A rule's other states are the part of a delimiter seen so far, or a count of tokens."""

    BARE = "the step has no letter or digit yet"
    CLOSED = "the next visible token starts a step"


class _Tag(enum.Enum):
    ENDS_THINKING = enum.auto()
    DELIMITER = enum.auto()


def _continues_character(character: str) -> bool:
    return "\udc80" <= character <= "\udcbf"


def _is_letter(character: str) -> bool:
    # Of a split character, one token shows only the first byte. That counts as a letter, unless it
    # is 0xE2, which starts the punctuation, arrows and mathematical signs of U+2000 to U+2FFF.
    return character.isalnum() or ("\udcc2" <= character <= "\udcf4" and character != "\udce2")


def has_letter(piece: str) -> bool:
    return piece not in (OPEN_THINKING, CLOSE_THINKING) and any(map(_is_letter, piece))


def _bytewise(text: str) -> str:
    """Delimiters are matched byte by byte, since tokens may split their characters."""
    return text.encode(errors="surrogateescape").decode("ascii", "surrogateescape")


@dataclass(frozen=True)
class Delimited:
    name: str | None
    delimiters: tuple[str, ...]
    start = _State.BARE

    @property
    def setting(self) -> Any:
        return self.name or list(self.delimiters)

    @functools.cached_property
    def _patterns(self) -> tuple[str, ...]:
        return tuple(map(_bytewise, self.delimiters))

    def simplify(self, character: str) -> str:
        """One stand-in for all the characters that this rule cannot tell apart."""
        if any(character in delimiter for delimiter in (*self.delimiters, *self._patterns)):
            return _bytewise(character)
        if character.isspace():
            return {"paragraph": "", "sentence": " "}.get(self.name or "", _SPACE)
        if _continues_character(character):
            return _CONTINUATION
        return _LETTER if _is_letter(character) else _SYMBOL

    def move(self, state: Hashable, token: str | _Tag, include: bool) -> tuple[Hashable, bool]:
        if isinstance(token, _Tag):
            counts = state is not _State.BARE or (include and token is _Tag.ENDS_THINKING)
            return (_State.CLOSED if counts else state), False
        # The space that ends a sentence is usually the start of the next one's first token.
        if self.name == "sentence" and state in (".", "?", "!") and token[:1].isspace():
            state = _State.CLOSED
        visible = bool(token.strip()) and not (token[0] == _CONTINUATION or _continues_character(token[0]))
        opens = state is _State.CLOSED and include and visible
        if opens:
            state = _State.BARE
        for character in token:
            if isinstance(state, str):
                state = self._match(state + character)
            elif state is _State.BARE and include and _is_letter(character):
                state = ""
        return state, opens

    def _match(self, seen: str) -> Hashable:
        if seen.endswith(self._patterns):
            return _State.CLOSED
        while not any(pattern.startswith(seen) for pattern in self._patterns):
            seen = seen[1:]
        return seen


@dataclass(frozen=True)
class Counted:
    setting: int
    start = 0
    delimiters = ()

    def simplify(self, character: str) -> str:
        return "a"

    def move(self, state: Any, token: str | _Tag, include: bool) -> tuple[Hashable, bool]:
        if isinstance(token, _Tag):
            return (self.setting if include or state else state), False
        if not include:
            return state, False
        if state < self.setting:
            return state + 1, False
        return (1, True) if token else (state, False)


Rule = Delimited | Counted


def parse_rule(steps: Steps) -> Rule:
    if isinstance(steps, str):
        if steps in _NAMED:
            return Delimited(steps, _NAMED[steps])
    elif isinstance(steps, numbers.Integral):
        if not isinstance(steps, bool) and 1 <= steps <= 65_536:
            return Counted(int(steps))
    elif isinstance(steps, Sequence) and steps and all(isinstance(s, str) and s for s in steps):
        return Delimited(None, tuple(steps))
    raise ValueError(
        'steps must be "line", "paragraph", "sentence", a number of tokens from 1 to 65536, '
        f'or a list of delimiter strings such as [";"]; got {steps!r}'
    )


class CompiledRule(NamedTuple):
    kinds: NDArray[np.int32]
    """[tokens]: tokens that the rule cannot tell apart share a kind. Kind 0 spells nothing."""
    moves: NDArray[np.int32]
    """[kinds, excluded or included, states]: twice the next state, plus 1 if a step opens."""


def _shapes(rule: Rule, vocabulary: Vocabulary) -> list[str | _Tag]:
    """Each token reduced to what the rule can see of it. A few thousand distinct ones remain."""
    table = {ord(c): rule.simplify(c) for c in set("".join(vocabulary.pieces))}
    # To a count, tokens differ only in whether they spell anything.
    seen = 1 if isinstance(rule, Counted) else None
    shapes: list[str | _Tag] = [piece.translate(table)[:seen] for piece in vocabulary.pieces]
    for name, token in vocabulary.names.items():
        if name == CLOSE_THINKING:
            shapes[token] = _Tag.ENDS_THINKING
        elif name in rule.delimiters and not shapes[token]:
            shapes[token] = _Tag.DELIMITER
        elif name == OPEN_THINKING and shapes[token]:
            shapes[token] = _SYMBOL  # markup: visible, but no letter
    return shapes


def _compile(rule: Rule, vocabulary: Vocabulary) -> CompiledRule:
    distinct: dict[str | _Tag, int] = {"": 0}
    shapes = [distinct.setdefault(shape, len(distinct)) for shape in _shapes(rule, vocabulary)]
    states: list[Hashable] = [rule.start]
    number = {states[0]: 0}
    moves = []
    for state in states:  # which grows as states are reached
        for shape in distinct:
            for include in (False, True):
                after, opens = rule.move(state, shape, include)
                if after not in number:
                    number[after] = len(states)
                    states.append(after)
                moves.append(2 * number[after] + opens)
    by_shape = np.array(moves, np.int32).reshape(len(states), -1, 2).transpose(1, 2, 0)
    return CompiledRule(np.array(shapes, np.int32), np.ascontiguousarray(by_shape))


def compile_rule(rule: Rule, vocabulary: Vocabulary) -> CompiledRule:
    if rule not in vocabulary.derived:
        vocabulary.derived[rule] = _compile(rule, vocabulary)
    return vocabulary.derived[rule]
