"""Where steps begin, and which spans are left out: each rule as an automaton over tokens."""

import enum
import functools
import numbers
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from stepdiv.core.tracking.vocabulary import Vocabulary

Steps = str | int | Sequence[str]

_NAMED = {
    "line": ("\n",),
    "paragraph": ("\n\n",),
    "sentence": ("\n", ". ", "? ", "! ", "。", "？", "！"),
}
_VERSIONS = {"sentence": 2}
"""A named rule's version rises when its steps change, so that what was fitted before can tell."""

# Stand-ins, which no pattern holds: its bytes are ASCII or surrogate escapes.
_SPACE, _LETTER, _DIGIT, _SYMBOL, _CONTINUATION = "\u2003", "é", "٣", "§", "…"
_RUNS = re.compile(f"([{_SPACE}{_LETTER}{_DIGIT}{_SYMBOL}{_CONTINUATION}])\\1+")

# What literal text seldom holds: \d, \. or a written-out \n; .* or ]+; (?, [a-z], {2,}, ^ or a|b.
_LIKE_A_PATTERN = re.compile(
    r"\\[dswnDSW](?![a-z])|\\[.*+?]|[.\])][*+]|\(\?|\[[^]]*\w-\w[^]]*\]|\{\d+,\d*\}|^\^.|\w\|\w"
)


class _State(enum.Enum):
    """A rule's other states are the part of a delimiter seen so far, or a count of tokens."""

    __hash__ = object.__hash__  # an enum's own is written in Python, and runs for every token

    BARE = "the step has no letter or digit yet"
    NUMBER = "it has only digits, which a point would make a list number"
    CLOSED = "the next visible token starts a step"


class _Tag(enum.Enum):
    DELIMITER = enum.auto()


def _continues_character(character: str) -> bool:
    return "\udc80" <= character <= "\udcbf"


def starts_character(piece: str) -> bool:
    return bool(piece) and not _continues_character(piece[0])


def _is_letter(character: str) -> bool:
    # Of a split character, one token shows only the first byte. That counts as a letter, unless it
    # is 0xE2, which starts the punctuation, arrows and mathematical signs of U+2000 to U+2FFF.
    return character.isalnum() or ("\udcc2" <= character <= "\udcf4" and character != "\udce2")


def has_letter(piece: str) -> bool:
    return any(map(_is_letter, piece))


def bytewise(text: str) -> str:
    """Delimiters are matched byte by byte, since tokens may split their characters."""
    return text.encode(errors="surrogateescape").decode("ascii", "surrogateescape")


def unfinished(seen: str, patterns: tuple[str, ...]) -> str | None:
    """The longest end of `seen` that begins a pattern, or None if it ends with a whole one."""
    if seen.endswith(patterns):
        return None
    while not any(pattern.startswith(seen) for pattern in patterns):
        seen = seen[1:]
    return seen


@dataclass(frozen=True)
class Delimited:
    name: str | None
    delimiters: tuple[str, ...]
    start, closed = _State.BARE, _State.CLOSED

    @property
    def setting(self) -> Any:
        return self.name or list(self.delimiters)

    @functools.cached_property
    def _patterns(self) -> tuple[str, ...]:
        return tuple(map(bytewise, self.delimiters))

    def simplify(self, character: str) -> str:
        """One stand-in for all the characters that this rule cannot tell apart."""
        if any(character in delimiter for delimiter in (*self.delimiters, *self._patterns)):
            return bytewise(character)
        if character.isspace():
            return {"paragraph": "", "sentence": " "}.get(self.name or "", _SPACE)
        if _continues_character(character):
            return _CONTINUATION
        if self.name == "sentence" and "0" <= character <= "9":
            return _DIGIT
        return _LETTER if _is_letter(character) else _SYMBOL

    def move(self, state: Hashable, token: str | _Tag, include: bool) -> tuple[Hashable, bool]:
        if isinstance(token, _Tag):
            return (state if state is _State.BARE else _State.CLOSED), False
        # The space that ends a sentence is usually the start of the next one's first token.
        if self.name == "sentence" and state in (".", "?", "!") and token[:1].isspace():
            state = _State.CLOSED
        visible = bool(token.strip()) and not (
            token[0] == _CONTINUATION or _continues_character(token[0])
        )
        opens = state is _State.CLOSED and include and visible
        if opens:
            state = _State.BARE
        for character in token:
            if state is _State.NUMBER and character != _DIGIT:
                state = ""
                if character == ".":
                    continue
            if isinstance(state, str):
                rest = unfinished(state + character, self._patterns)
                state = _State.CLOSED if rest is None else rest
            elif state is _State.BARE and include and _is_letter(character):
                state = _State.NUMBER if character == _DIGIT else ""
        return state, opens


@dataclass(frozen=True)
class Counted:
    setting: int
    start = 0
    delimiters = ()

    @property
    def closed(self) -> int:
        return self.setting

    def simplify(self, character: str) -> str:
        return "a"

    def move(self, state: Any, token: str | _Tag, include: bool) -> tuple[Hashable, bool]:
        if not include:
            return state, False
        if state < self.setting:
            return state + 1, False
        return (1, True) if token else (state, False)


@dataclass(frozen=True)
class Given:
    """Steps open only where the caller of `Tracker.update` or `commit` says."""

    setting = "given"
    start = closed = 0
    delimiters = ()

    def simplify(self, character: str) -> str:
        return ""

    def move(self, state: Any, token: str | _Tag, include: bool) -> tuple[Hashable, bool]:
        return state, False


Rule = Delimited | Counted | Given


@dataclass(frozen=True)
class Span:
    """Leaves out the tokens after an opening marker, through the end of the closing one."""

    markers: tuple[str, ...]
    start = (False, "")

    def shapes(self, vocabulary: Vocabulary) -> list[str]:
        if not self.markers:
            return [""] * len(vocabulary.pieces)
        texts = vocabulary.with_special_tokens()  # which markers often are
        others = re.compile(f"[^{re.escape(bytewise(''.join(self.markers)))}]+")
        return [others.sub(_SYMBOL, bytewise(text)) for text in texts]

    def move(self, state: tuple[bool, str], token: str) -> tuple[bool, str]:
        inside, seen = state
        for character in token:
            rest = unfinished(seen + character, (bytewise(self.markers[inside]),))
            inside, seen = (not inside, "") if rest is None else (inside, rest)
        return inside, seen


def parse_span(exclude: Sequence[str] | None) -> Span:
    if exclude is None:
        return Span(())
    if isinstance(exclude, str) or [bool(m and isinstance(m, str)) for m in exclude] != [True] * 2:
        raise ValueError(
            f'exclude must be opening and closing markers, such as ("<<", ">>"); got {exclude!r}'
        )
    return Span(tuple(exclude))


def parse_rule(steps: Steps) -> Rule:
    listed = steps if isinstance(steps, list | tuple) else [steps]
    if any(callable(each) or isinstance(each, re.Pattern) for each in listed):
        raise ValueError(
            "steps are found token by token as a model generates, so a function or a regular "
            "expression cannot find them. Pass a list of literal delimiters, or generate first and "
            "give one function or compiled pattern to stepdiv.score"
        )
    if isinstance(steps, str):
        if steps in _NAMED:
            return Delimited(steps, _NAMED[steps])
    elif isinstance(steps, numbers.Integral):
        if not isinstance(steps, bool) and 1 <= int(steps) <= 65_536:
            return Counted(int(steps))
    elif isinstance(steps, Sequence) and steps and all(isinstance(s, str) and s for s in steps):
        return Delimited(None, tuple(steps))
    raise ValueError(
        'steps must be "line", "paragraph", "sentence", a number of tokens from 1 to 65536, '
        f'or a list of delimiter strings such as [";"]; got {steps!r}'
    )


def rule_settings(steps: Any) -> dict[str, Any]:
    """What a trace or a run records of a rule's setting."""
    version = _VERSIONS.get(steps) if isinstance(steps, str) else None
    return {"steps": steps} | ({"steps_version": version} if version else {})


def pattern_like_delimiters(rule: Rule) -> list[str]:
    """Those that were probably meant as regular expressions."""
    return [delimiter for delimiter in rule.delimiters if _LIKE_A_PATTERN.search(delimiter)]


def shapes(rule: Rule, vocabulary: Vocabulary) -> list[str | _Tag]:
    """Each token reduced to what the rule can see of it. A few thousand distinct ones remain."""
    table = {ord(c): rule.simplify(c) for c in set("".join(vocabulary.pieces))}
    # To a count, tokens differ only in whether they spell anything.
    seen = 1 if isinstance(rule, Counted) else None
    reduced: list[str | _Tag] = [
        _RUNS.sub(r"\1", piece.translate(table))[:seen] for piece in vocabulary.pieces
    ]
    for name, token in vocabulary.names.items():
        if name in rule.delimiters and not reduced[token]:
            reduced[token] = _Tag.DELIMITER
    return reduced
