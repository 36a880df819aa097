"""Grades a response: finds its answer, and compares that with the reference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from stepdiv.core.scoring import boxed, final_expression, final_option, final_words
from stepdiv.toolkit.data.equivalence import in_words, is_formula, matches


def reference_from(value: object) -> str | None:
    """The answer in a file's cell, which may hold a whole worked solution, or nothing."""
    text = str(value).strip()
    if text.casefold() in ("n/a", "#n/a", "nan", "null", "-", "?", "tbd"):
        return None
    if re.fullmatch(r"[+-]?\d+(\.\d+)?[eE][+-]?\d{1,3}", text):
        return format(Decimal(text), "f")
    if marked := re.search(r"(?:####|\nA:)\s*(.+)\Z", text):
        return marked[1].strip()
    return boxed(text) or text


@dataclass(frozen=True)
class Grader:
    """`letters` are those of the problem's options, if it has any."""

    reference: str | None
    letters: Sequence[str] = ()

    @property
    def needs_math_verify(self) -> bool:
        return not self.letters and self.reference is not None and is_formula(self.reference)

    def extract(self, text: str) -> str | None:
        """The reference decides only what kind of answer is looked for."""
        if self.letters:
            return final_option(text, self.letters)
        return final_words(text) if in_words(self.reference or "") else final_expression(text)

    def is_right(self, answer: str | None) -> bool | None:
        if self.reference is None:
            return None
        if self.letters or answer is None:
            return answer == self.reference
        return matches(answer, self.reference)
