"""Extracts a response's answer, and compares it with the reference."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from stepdiv._extras import optional
from stepdiv.core.scoring import answers
from stepdiv.core.scoring.answers import as_number

_NO_UNIT = re.compile(
    r"illion|hundred|thousand|dozen|hal[fv]|third|quarter|ths?\b(?<!month)(?<!months)|squared|cubed"
    r"|\b(?:sqrt|root|sin|cos|tan|log|pi|alpha|beta|theta|[a-c]{3}|[x-z]{3})\b"
)
_TIME_OR_NAME = re.compile(r"[012]?\d:[0-5]\d ?[AaPp]\.?[Mm]\.?|(?:[A-Z][a-z]{2,} )+\d+")
_DATE = re.compile(r"[12]\d{3}-[01]\d-[0-3]\d")


def _quantity(text: str) -> Fraction | None:
    """As `as_number`, with a unit allowed after it: "18 dollars", but not "2 million"."""
    found = re.fullmatch(r"(.*[\d%]) ([^\W\d]{3,}(?:[ /][^\W\d]+)*)\.?", text)
    return as_number(found[1] if found and not _NO_UNIT.search(found[2]) else text)


def _is_letter(character: str) -> bool:
    """Many scripts write their vowels as marks, which `\\w` and `isalpha` leave out."""
    return unicodedata.category(character)[0] in "LM"


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", re.sub(r"\\[a-z]+", "", text)).casefold()
    return "".join(c if _is_letter(c) or c.isalnum() else " " for c in text).split()


def reference_from(value: object) -> str | None:
    """The answer in a file's cell, which may hold a whole worked solution, or nothing."""
    text = str(value).strip()
    if text.casefold() in ("n/a", "#n/a", "nan", "null", "-", "?", "tbd"):
        return None
    if re.fullmatch(r"[+-]?\d+(\.\d+)?[eE][+-]?\d{1,3}", text):
        return format(Decimal(text), "f")
    if marked := re.search(r"(?:####|\nA:)\s*(.+)\Z", text):
        return marked[1].strip()
    return answers.boxed(text) or text


@dataclass(frozen=True)
class Grader:
    """`letters` are those of the problem's options, if it has any."""

    reference: str | None
    letters: Sequence[str] = ()

    @property
    def _in_words(self) -> bool:
        reference = self.reference or ""
        if _DATE.fullmatch(reference):  # as a formula, it would be a subtraction
            return True
        if _TIME_OR_NAME.fullmatch(reference):
            return True
        letters = re.sub(r"[\s.,'’-]", "", reference)
        if not (reference[:1].isalpha() and all(map(_is_letter, letters))):
            return False
        # A lone letter is a variable, unless its script has no case, as with 是.
        return any(len(word) > 1 or word == word.upper() for word in _words(reference))

    @property
    def needs_math_verify(self) -> bool:
        plain = self.letters or self.reference is None or self._in_words
        return not plain and _quantity(self.reference or "") is None

    def extract(self, text: str) -> str | None:
        """The reference decides only what kind of answer is looked for."""
        if self.letters:
            return answers.final_option(text, self.letters)
        return answers.final_words(text) if self._in_words else answers.final_expression(text)

    def is_right(self, answer: str | None) -> bool | None:
        if self.reference is None:
            return None
        if answer is None:
            return False
        if self.letters or self._in_words:
            return _words(answer) == _words(self.reference)
        given, wanted = _quantity(answer), _quantity(self.reference)
        if given is not None and wanted is not None:
            # Whole numbers must be equal. Others may be rounded, as 0.333333 is for 1/3.
            rounded = wanted.denominator > 1 and abs(given - wanted) * 500_000 <= abs(wanted)
            return given == wanted or rounded
        try:
            library = optional("math_verify", "math")
        except ImportError as error:
            warnings.warn(f"Formulas are left ungraded: {error}", stacklevel=1)
            return None
        reference = self.reference.strip("$") if wanted is None else str(wanted)
        return library.verify(*(library.parse(f"\\boxed{{{x}}}") for x in (reference, answer)))
