"""Grades a response: finds its answer, and compares that with the reference."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from stepdiv.core.answers import (
    after_thinking,
    boxed,
    complete_statement,
    final_answer,
    final_expression,
    final_option,
    final_words,
    phrases,
    stated_words,
)
from stepdiv.core.answers.dates import DATE, TIME
from stepdiv.core.answers.equivalence import kind_of, matches, mentions

_LETTERS = dict.fromkeys("ABCDEFGHIJ", "")
_DENIAL = r"(?i)\b(?:not|never|or|nor|neither|than)\b|n't"


@dataclass(frozen=True)
class Grade:
    answer: str | None
    """What the response commits to, if anything."""
    correct: bool | None
    """None where there is no reference, or where the grader cannot tell."""


OwnGrader = Callable[[str, Any], Grade | bool | None]


def reference_from(value: object) -> str | None:
    """The answer in a file's cell, which may hold a whole worked solution, or nothing."""
    text = str(value).strip()
    if value is None or text.casefold() in ("", "n/a", "#n/a", "nan", "null", "-", "?", "tbd"):
        return None
    if text.isdecimal():
        return text
    if re.fullmatch(r"[+-]?\d+(\.\d+)?[eE][+-]?\d{1,3}", text):
        return format(Decimal(text), "f")
    if marked := re.search(r"(?:####|\nA:)\s*(.+)\Z", text):
        return marked[1].strip()
    return boxed(text) or text


def _best(grades: Sequence[Grade]) -> Grade:
    return max(grades, key=lambda each: {True: 2, None: 1, False: 0}[each.correct])


def _in_words(text: str, reference: str) -> Grade:
    """A response that states no answer is searched further, and may leave the grader unsure."""
    found, stated = phrases(text), stated_words(text)
    if reference.casefold() in ("yes", "no", "true", "false") and not stated:
        opening = re.match(r"(?i)\W*(yes|no|true|false)(?:[,.!:*]|\s*$)", text)
        found = [opening[1]] if opening else found
    if not found:
        return Grade(None, False)
    best = _best([Grade(phrase, matches(phrase, reference)) for phrase in found])
    whole = max(found, key=len)
    if re.search(_DENIAL, whole) and matches(whole, reference) is not True:
        contrast = re.search(r"(?i)(?:\bbut|, it(?:'s| is)|\brather) (?:it is )?([^,]+)$", whole)
        chosen = contrast[1] if contrast else re.split(r",? \(?(?:and )?not ", whole)[0]
        if chosen != whole and matches(phrases(chosen)[0], reference):
            return Grade(phrases(chosen)[0], True)
        return Grade(found[0], False if stated or mentions(whole, [reference]) else None)
    unsure = not stated and (mentions(text, [reference]) or reference.casefold() in ("yes", "no"))
    return Grade(best.answer, None) if best.correct is False and unsure else best


def _against(text: str, reference: str) -> Grade:
    """The reference decides only what kind of answer is looked for."""
    kind = kind_of(reference)
    if kind == "words":
        return _in_words(text, reference)
    if kind == "symbols":
        answer = final_words(text)
    elif kind in ("date", "time"):
        pattern, stated = DATE if kind == "date" else TIME, stated_words(text)
        found = [match[0] for match in pattern.finditer(stated or text)]
        several = stated and " or " in stated and len(set(found)) > 1
        answer = found[0 if stated else -1] if found and not several else final_answer(text)
    else:
        answer = final_expression(text)
    return Grade(answer, answer is not None and matches(answer, reference))


@dataclass(frozen=True)
class Grader:
    """With `options`, by letter, a reference is a letter, or several as in "A, C"."""

    reference: Any
    """A string, a list of those that are accepted, or None. For `own`, whatever it takes."""
    options: Mapping[str, str] = field(default_factory=dict)
    own: OwnGrader | None = None

    @property
    def accepted(self) -> list[str]:
        listed = self.reference if isinstance(self.reference, list) else [self.reference]
        return [each for each in listed if each is not None]

    @property
    def needs_math_verify(self) -> bool:
        return not (self.options or self.own) and "formula" in map(kind_of, self.accepted)

    def __call__(self, response: str, *, cut_off: bool = False) -> Grade:
        text = complete_statement(response) if cut_off else after_thinking(response)
        if self.own:
            return self._by_own(self.own, text and after_thinking(response), cut_off)
        if self.options:
            answer = final_option(text, self.options) or self._option_by_text(text)
            return Grade(answer, answer in self.accepted if self.accepted else None)
        if not self.accepted:
            return Grade(final_answer(text), None)
        return _best([_against(text, reference) for reference in self.accepted])

    def extract(self, response: str, *, cut_off: bool = False) -> str | None:
        """The user's own grader may be slow or paid for, so this never calls it."""
        if cut_off:
            response = complete_statement(response)
        if self.own:
            return Grader(None, self.options)(response).answer
        if (
            self.accepted
            and not self.options
            and {*map(kind_of, self.accepted)} <= {"number", "formula"}
        ):
            return final_expression(response)
        return self(response).answer

    def given(self, response: str, label: bool | None, *, cut_off: bool = False) -> Grade:
        """A label that came with the response is taken as it is."""
        if label is None:
            return self(response, cut_off=cut_off)
        return Grade(self.extract(response, cut_off=cut_off), label)

    def _option_by_text(self, text: str) -> str | None:
        texts = {letter: own for letter, own in self.options.items() if own.strip()}
        named = [letter for letter, own in texts.items() if _against(text, own).correct]
        return named[0] if len(named) == 1 else None

    def _by_own(self, own: OwnGrader, text: str, cut_off: bool) -> Grade:
        if not text.strip():
            return Grade(None, None if self.reference is None else False)
        result = own(text, self.reference)
        if isinstance(result, Grade):
            return result
        if not (
            result is None or (isinstance(result, int | float | np.generic) and result in (0, 1))
        ):
            raise TypeError(
                f"a grader must return True, False, None or a Grade, got {result!r:.80}"
            )
        return Grade(self.extract(text, cut_off=cut_off), None if result is None else bool(result))


def lettered(options: Sequence[Any] | Mapping[str, Any]) -> dict[str, str]:
    if isinstance(options, list | tuple) and len(options) <= len(string.ascii_uppercase):
        options = dict(zip(string.ascii_uppercase, options, strict=False))
    if not isinstance(options, Mapping) or not all(
        re.fullmatch("[A-Za-z]", str(k)) for k in options
    ):
        raise ValueError("options must be a list of up to 26 texts, or have letters for their keys")
    return {letter.upper(): str(text) for letter, text in options.items() if text is not None}


def _letter_of(reference: str, options: Mapping[str, str]) -> str:
    """From a letter or several, an option's text, or its place counted from 0."""
    letters = re.split(r"[\s,]+", re.sub(r"[().]", "", reference).strip().upper())
    if all(letter in options for letter in letters):
        return ", ".join(sorted(set(letters)))
    number = re.fullmatch(r"(\d{1,2})(?:\.0)?", reference)
    named = [
        key for key, text in options.items() if text.strip() in (reference, number and number[1])
    ]
    placed = list(options)[int(number[1]) :][:1] if number else []
    if named and placed and named != placed:
        raise ValueError(
            f"the reference {reference!r} may be the text of option {named[0]} or the place of "
            f"option {placed[0]}; give a letter"
        )
    opening = re.fullmatch(r"\(?([A-Z])[.):] (.+)", reference)
    if opening and not named and options.get(opening[1], "").strip() == opening[2]:
        return opening[1]
    if len(named or placed) != 1:
        raise ValueError(
            f"the reference {reference!r} is not the letter or the text of one option, or its "
            "place counted from 0"
        )
    return (named or placed)[0]


def grader_for(reference: Any, options: Mapping[str, str], own: OwnGrader | None = None) -> Grader:
    if own:
        return Grader(reference, options, own)
    listed = reference if isinstance(reference, list | tuple) else [reference]
    if any(isinstance(each, Mapping | list | tuple) for each in listed):
        raise ValueError(
            f"a reference must be text, a number or a list of them, got {reference!r:.80}"
        )
    accepted = [found for each in listed if (found := reference_from(each)) is not None]
    if not options and accepted and all(re.fullmatch(r"\(?[A-J]\)?", x) for x in accepted):
        options = _LETTERS
    accepted = [*dict.fromkeys(_letter_of(each, options) if options else each for each in accepted)]
    return Grader(accepted if accepted[1:] else next(iter(accepted), None), options)


def grade(
    response: str,
    reference: Any,
    options: Sequence[str] | Mapping[str, str] | None = None,
    *,
    grader: OwnGrader | None = None,
    cut_off: bool = False,
) -> Grade:
    """
    The answer that a response commits to after its thinking, and whether it is right.

    Args:
        response: Its text. Of a trace, pass `trace.answer_text`.
        reference: The right answer, or a list of those that are accepted.
        options: Of a multiple-choice question: texts, lettered from A, or a dict by letter.
        grader: Your own function, from the text after the thinking and the reference to True,
            False, None or a `Grade`.
        cut_off: Whether the response stopped at the token limit. It then has an answer only if it
            states one completely, and is otherwise wrong.
    """
    if not isinstance(response, str):
        raise TypeError(f"response must be a string, got {type(response).__name__}")
    return grader_for(reference, lettered(options or {}), grader)(response, cut_off=cut_off)
