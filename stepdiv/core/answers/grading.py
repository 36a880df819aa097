"""Grades a response: finds its answer, and compares that with the reference."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from stepdiv.core.answers import extraction
from stepdiv.core.answers.dates import DATE, TIME
from stepdiv.core.answers.equivalence import bare, kind_of, matches, quantity, units_differ
from stepdiv.core.answers.extraction import complete_statement, final_answer, final_expression
from stepdiv.core.answers.markers import after_thinking
from stepdiv.core.answers.modifiers import (
    AMOUNT,
    currencies_differ,
    is_unread_amount,
    with_currency,
)
from stepdiv.core.answers.statements import boxed, read_response
from stepdiv.core.answers.words import asserts, mentions, same_words, stems

_LETTERS = dict.fromkeys("ABCDEFGHIJ", "")
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}


@dataclass(frozen=True)
class Grade:
    answer: str | None
    """What the response commits to, if anything."""
    correct: bool | None
    """None where there is no reference, or where the grader cannot tell."""


OwnGrader = Callable[[str, Any], Grade | bool | None]


def reference_from(value: object) -> str | None:
    """The answer in a file's cell, which may hold a whole worked solution, or nothing."""
    text = str(Decimal(value) if type(value) is int else value).strip()  # of any length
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


def _yes_or_no(text: str, wanted: bool) -> Grade:
    """It must be stated, or open or close the response."""
    stated, last = extraction.stated_words(text), extraction.final_words(text)
    for place in filter(None, [stated] if stated else [text, last]):
        if word := re.match(r"(?i)\W*(yes|no|true|false)(?:[,.!:;*\n]| [-–—(]|\s*$)", place):
            return Grade(word[1], _YES_OR_NO[word[1].lower()] == wanted)
    hedges = len({*stems(last or "")} & {"yes", "no", "true", "false", "or"}) > 2
    return Grade(last, None if last and not hedges else False)


def _in_words(text: str, reference: str) -> Grade:
    """A stated answer of a few words is compared with the reference. Any other is searched."""
    stated, answer = extraction.stated_words(text), extraction.final_words(text)
    if stated and len(stems(stated)) <= len(stems(reference)) + 2:
        return Grade(stated, same_words(bare(stated), bare(reference)))
    if answer and matches(answer, reference):
        return Grade(answer, True)
    correct = asserts(stated or text, bare(reference))
    # As in "Many visit Rome. The capital is Milan."
    names_another = re.search(r"\. The [a-z ]+ is (?:[A-Z]\w+ ?){1,3}\.?$", text[-100:].strip())
    if correct and names_another and not mentions(names_another[0], [bare(reference)]):
        return Grade(answer, None)
    return Grade(answer, correct)


def _as_value(text: str, reference: str) -> Grade:
    """A number or a formula."""
    if AMOUNT.search(text[-300:]) and is_unread_amount(words := extraction.final_words(text) or ""):
        return Grade(words, None)
    if (answer := final_expression(text)) is None:
        return Grade(None, False)
    correct, (value, unit) = matches(answer, reference), quantity(bare(reference))
    if unit:
        units = re.findall(rf"(?<![\d.]){re.escape(answer)} ?(°?[^\W\d]+(?: [a-z]+)?)", text)
        if units and units_differ(unit, units[-1]):
            return Grade(answer, None)
    if currencies_differ(with_currency(answer, text), reference):
        return Grade(answer, None)
    several = value is not None and re.search(", | or ", answer)
    if correct is False and not several and (others := extraction.other_numbers(text)):
        maybe = mentions(text, [reference]) if value is None else value in others
        return Grade(answer, None if maybe else False)
    return Grade(answer, correct)


def _against(text: str, reference: str) -> Grade:
    """The reference decides what kind of answer is looked for."""
    if len(reference) > 1000:  # more than is kept of a statement
        return Grade(final_answer(text), asserts(text, reference))
    kind = kind_of(reference)
    if reference.casefold() in _YES_OR_NO:
        return _yes_or_no(text, _YES_OR_NO[reference.casefold()])
    if kind != "number" and extraction.repeats(text, reference):
        return Grade(reference, True)
    if kind in ("number", "formula"):
        return _as_value(text, reference)
    if kind == "symbols":
        answer = extraction.final_words(text)
        return Grade(answer, answer is not None and matches(answer, reference))
    if kind != "words":
        pattern, stated = DATE if kind == "date" else TIME, extraction.stated_words(text)
        moments = [*dict.fromkeys(match[0] for match in pattern.finditer(stated or text))][-20:]
        if stated and moments[1:] and " or " in stated:
            return Grade(stated, False)
        if moments:
            return _best([Grade(moment, matches(moment, reference)) for moment in moments])
    return _in_words(text, reference)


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
            chosen = self._among_options(text)
            return chosen if self.accepted else Grade(chosen.answer, None)
        if not self.accepted:
            return Grade(final_answer(text), None)
        text = read_response(text)[0]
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

    def _among_options(self, text: str) -> Grade:
        """Whether it can be told never depends on which option is right."""
        texts = {letter: x.strip() for letter, x in self.options.items() if x.strip()}
        chosen = [x for x in texts if texts[x][1:] and extraction.repeats(text, texts[x])]
        if letter := chosen[0] if chosen else extraction.final_option(text, self.options):
            return Grade(letter, letter in self.accepted)
        text, statements = read_response(text)
        grades = {letter: _against(text, texts[letter]).correct for letter in texts}
        chosen = [letter for letter in texts if grades[letter]]
        left = set() if statements and chosen else extraction.letters_left(text, self.options)
        if len(chosen) == 1 and left <= {*chosen}:
            return Grade(chosen[0], chosen[0] in self.accepted)
        return Grade(None, None if left or chosen or None in grades.values() else False)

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
    if not named and [*reference] == sorted({*reference} & {*options}):  # as in "BD"
        return ", ".join(reference)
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
    if (
        not options
        and accepted
        and all(re.fullmatch(r"\(?[A-J]\)?|[A-J](?:, ?[A-J])+", x) for x in accepted)
    ):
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

    Mixed numbers, decimal commas, number words and "minus" are read, and a fraction may be rounded
    to six digits. 03/04/2024 is read month first, and 03.04.2024 day first. "3rd" is "third", "BCE"
    is "BC", and "1939–45" is "1939-1945". A reference of symbols alone, such as "] )", must be
    matched but for spaces.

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
