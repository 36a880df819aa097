"""Which thinking markers a model uses, and where they lie among its tokens."""

import enum
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepdiv.core.answers.markers import (
    KNOWN,
    TAG,
    THINK,
    Markers,
    Thinking,
    after_thinking,
    find_thinking,
    opened_by,
)
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.rules import bytewise, has_letter, unfinished
from stepdiv.core.tracking.vocabulary import Vocabulary, template_of, token_texts, vocabulary_of

_FIRST_STAND_IN = 0xF0000  # a private plane of Unicode


class Phase(enum.Enum):
    OUTSIDE = enum.auto()
    INSIDE = enum.auto()


class Event(enum.Enum):
    """What a token does to the thinking."""

    OPENS = enum.auto()
    CLOSES = enum.auto()
    MAY_CLOSE = enum.auto()
    """It holds nothing but a part of the closing marker."""


@dataclass(frozen=True)
class ThinkingRule:
    """
    Follows the markers token by token, beside a step rule. Its state is a phase, and the part of a
    marker seen so far. An added token is one character to it, so that no other can begin it.
    """

    forms: tuple[Markers, ...]
    added: tuple[str, ...]
    """The markers' added tokens."""
    expected: bool
    """Whether the thinking may be open before the first token."""

    @property
    def start(self) -> tuple[Phase, str]:
        return Phase.INSIDE if self.expected else Phase.OUTSIDE, ""

    def _symbols(self, text: str) -> str:
        for i, name in enumerate(self.added):
            text = text.replace(name, chr(_FIRST_STAND_IN + i))
        return "".join(c if ord(c) >= _FIRST_STAND_IN else bytewise(c) for c in text)

    @functools.cached_property
    def _openings(self) -> tuple[str, ...]:
        return tuple(self._symbols(form.opening) for form in self.forms)

    @functools.cached_property
    def _closings(self) -> tuple[str, ...]:
        return tuple(self._symbols(form.closing) for form in self.forms)

    def shapes(self, vocabulary: Vocabulary) -> list[str]:
        """Each token that could be part of a marker as it is, and one stand-in for the others."""
        markers = (*self._openings, *self._closings)
        ends = tuple(marker[i:] for marker in markers for i in range(1, len(marker)))
        starts = tuple(marker[:i] for marker in markers for i in range(1, len(marker)))
        whole, inner = re.compile("|".join(map(re.escape, markers))), "\0".join(markers)
        others = re.compile(f"[^{re.escape(''.join(markers))}]+")

        def shape(text: str) -> str:
            fits = text in inner or text.startswith(ends) or text.endswith(starts)
            return others.sub("§", text) if fits or whole.search(text) else "§"

        shapes = [shape(bytewise(piece)) for piece in vocabulary.pieces]
        for name in self.added:
            shapes[vocabulary.names[name]] = self._symbols(name)
        return shapes

    def move(self, state: tuple[Phase, str], token: str) -> tuple[tuple[Phase, str], Event | None]:
        (phase, seen), event = state, None
        for character in token:
            seen += character
            if seen.endswith(self._closings):
                phase, seen, event = Phase.OUTSIDE, "", Event.CLOSES
            elif (rest := unfinished(seen, (*self._openings, *self._closings))) is None:
                phase, seen, event = Phase.INSIDE, "", Event.OPENS
            else:
                seen = rest
        partial = token and len(seen) >= len(token)
        if partial and phase is Phase.INSIDE and any(x.startswith(seen) for x in self._closings):
            event = event or Event.MAY_CLOSE
        return (phase, seen), event


def given_markers(thinking: Sequence[str]) -> Markers:
    pair = [] if isinstance(thinking, str) else [*thinking]
    if [bool(isinstance(x, str) and x.strip()) for x in pair] != [True] * 2 or pair[0] == pair[1]:
        raise ValueError(
            'thinking must be two different markers, such as ("<think>", "</think>"); '
            f"got {thinking!r}"
        )
    return next((form for form in KNOWN if [*form[:2]] == pair), Markers(*pair))


def parse_thinking(
    thinking: Sequence[str] | None, vocabulary: Vocabulary, template: Any = None
) -> ThinkingRule:
    """By default, each known form whose tags are in the vocabulary or the template, and <think>."""
    if thinking is None:
        forms = [
            form
            for form in KNOWN
            if all(x in vocabulary.names or x in str(template) for x in TAG.findall("".join(form)))
        ]
    else:
        forms = [given_markers(thinking)]
    expected, forms = bool(forms), list(dict.fromkeys([*forms, THINK]))
    text = "\0".join(marker for form in forms for marker in form[:2])
    added = [name for name in vocabulary.names if name.strip() and name in text]
    return ThinkingRule(tuple(forms), tuple(sorted(added, key=len, reverse=True)), expected)


def markers_of(tokenizer: Any) -> tuple[Markers, ...]:
    return parse_thinking(None, vocabulary_of(tokenizer), template_of(tokenizer)).forms


def left_open(prompt: Sequence[int], vocabulary: Vocabulary, forms: Sequence[Markers]) -> Any:
    """The markers of the thinking that a prompt has begun, or None. It may only speak of them."""
    last_turn: list[str] = []
    for token in reversed(prompt):
        last_turn.append(spelled := vocabulary.spelled(token))
        ends_turn = spelled and not vocabulary.piece(token)
        if ends_turn and not any(spelled in form.opening for form in forms):
            break
    return opened_by("".join(reversed(last_turn)), forms)


def thinking_of(tokenizer: Any, prompts: Iterable[Sequence[int]]) -> tuple[str, str] | None:
    """The `thinking` option for prompts that open a block which the tokenizer knows nothing of."""
    vocabulary = vocabulary_of(tokenizer)
    if parse_thinking(None, vocabulary, template_of(tokenizer)).expected:
        return None
    return next((x[:2] for ids in prompts if (x := left_open(ids, vocabulary, KNOWN))), None)


def reply_text(tokenizer: Any, prompt: Sequence[int], reply: Sequence[int]) -> str:
    """The decoded reply, less any thinking that the text alone would not show to be that."""
    vocabulary, forms = vocabulary_of(tokenizer), markers_of(tokenizer)
    texts, opened = token_texts(tokenizer, vocabulary, reply), left_open(prompt, vocabulary, forms)
    spelled = vocabulary.spell_out(reply, texts)
    start = find_thinking("".join(spelled), forms, bool(opened)).answer_start
    text = "".join(texts)
    answer = text[_in_text(start, spelled, texts) :]
    return text if after_thinking(text) == answer else answer


def _in_text(at: int, spelled: Sequence[str], texts: Sequence[str]) -> int:
    """A place in the tokens as they are spelled out, as a place in their text."""
    ends = np.cumsum([0, *map(len, spelled)])
    tokens = int(ends.searchsorted(at))
    return max(0, len("".join(texts[:tokens])) - (int(ends[tokens]) - at))


def says_something(text: str, forms: Sequence[Markers], goes_on: bool = False) -> bool:
    """
    Whether it has a letter or digit that is no part of a marker, or of an opening one begun.

    If it `goes_on`, what may yet become a closing marker does not count either.
    """
    markers = tuple(marker for form in forms for marker in form[:2])
    for marker in markers:
        text = text.replace(marker, "")
    begun = unfinished(text[-100:], markers if goes_on else markers[::2])
    return has_letter(text.removesuffix(begun or ""))


def mark_thinking(trace: Trace, spelled: Sequence[str], found: Thinking) -> None:
    """
    Fill in `steps["thinking"]` and `answer_start`.

    `spelled` are the tokens' texts, with the special ones' too, in which the thinking was `found`.
    """
    texts, thinking = trace.tokens["text"], np.zeros(trace.n_steps, bool)
    if found.spans:
        ends = np.cumsum([*map(len, spelled)], dtype=np.int64)
        inside = np.zeros(len(ends), bool)
        for start, end in found.spans:
            inside[ends.searchsorted(start, "right") : ends.searchsorted(end) + 1] = True
        # A marker that spells nothing, or that a template wrote, lies in the step before its own.
        said = inside & trace.tokens["included"] & np.array([bool(x.strip()) for x in texts], bool)
        thinking[trace.tokens["step"][said]] = True
        thinking[:1] |= inside[:1]
    trace.steps["thinking"] = thinking
    trace.answer_start = found.answer_start and _in_text(found.answer_start, spelled, texts)
