"""Whether two answers are the same: the one rule of graded runs, votes and studies."""

import re
import threading
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import regex

from stepdiv._extras import optional
from stepdiv.core.scoring import as_number

_NO_UNIT = re.compile(
    r"illion|hundred|thousand|dozen|hal[fv]|third|quarter|ths?\b(?<!month)(?<!months)|squared|cubed"
    r"|\b(?:sqrt|root|sin|cos|tan|log|pi|alpha|beta|theta|[a-c]{3}|[x-z]{3})\b"
)
# As formulas, these would be a subtraction, a ratio and a product.
_DATE_TIME_OR_NAME = re.compile(
    r"[12]\d{3}-[01]\d-[0-3]\d|[012]?\d:[0-5]\d ?[AaPp]\.?[Mm]\.?|(?:[A-Z][a-z]{2,} )+\d+"
)
# Many scripts write their vowels as marks, which are letters to `regex` and not to `re`.
_WORD = regex.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|[^\W_]+(?:\+\+|#)?")
_ARTICLES = ("a", "an", "the")
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBERS.split())}


def _quantity(text: str) -> Fraction | None:
    """As `as_number`, with a unit allowed after it: "18 dollars", but not "2 million"."""
    text = re.sub(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", text)
    found = re.fullmatch(r"(.*[\d%]) ([^\W\d]{3,}(?:[ /][^\W\d]+)*)\.?", text)
    return as_number(found[1] if found and not _NO_UNIT.search(found[2]) else text)


def _words(text: str) -> list[str]:
    """Without letter case, punctuation and an opening article."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", unicodedata.normalize("NFKC", text).casefold())
    words = _WORD.findall(text)
    return words[1:] if words[1:] and words[0] in _ARTICLES else words


def in_words(answer: str) -> bool:
    """Whether it is compared as text, and not as mathematics."""
    if regex.fullmatch(r"\p{L}[\p{L}\p{M}\s.,'’-]*", answer):
        # A lone letter is a variable, unless its script has no case, as with 是.
        return any(len(word) > 1 or word == word.upper() for word in _words(answer))
    return _DATE_TIME_OR_NAME.fullmatch(answer) is not None


def is_formula(answer: str) -> bool:
    return not in_words(answer) and _quantity(answer) is None


def _same_formula(answer: str, reference: str) -> bool | None:
    try:
        library = optional("math_verify", "math")
    except ImportError as error:
        warnings.warn(f"Formulas are compared only as text: {error}", stacklevel=1)
        return None
    # Its time limit is a signal, which only the main thread can set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    parsed = (
        library.parse(f"\\boxed{{{x}}}", parsing_timeout=seconds) for x in (reference, answer)
    )
    return library.verify(*parsed, timeout_seconds=seconds)


def matches(answer: str, reference: str) -> bool | None:
    """
    The reference decides whether words, numbers or formulas are compared. None if it takes
    math-verify to tell, and that is not installed.
    """
    if in_words(reference):
        return _words(re.sub(r"\\[a-z]+", "", answer)) == _words(reference)
    given, wanted = _quantity(answer), _quantity(reference)
    if given is not None and wanted is not None:
        # Whole numbers must be equal. Others may be rounded, as 0.333333 is for 1/3.
        rounded = wanted.denominator > 1 and abs(given - wanted) * 500_000 <= abs(wanted)
        return given == wanted or rounded
    a, b = ("".join(text.casefold().split()) for text in (answer, reference))
    if given is None and wanted is None and (a == b or len(a) == len(b) == 1):
        return a == b  # which spares math-verify the letters of options
    return _same_formula(answer, reference.strip("$") if wanted is None else str(wanted))


@lru_cache(100_000)  # a study votes on the same samples many times
def same_answer(a: str, b: str) -> bool:
    """For two answers of which neither is the reference: each must match the other."""
    return bool(matches(a, b) and matches(b, a))


# A turn of a conversation is free text with no stated answer, so it is searched for the reference.


def _stems(text: str) -> list[str]:
    """Its words, also without accents, articles and the s of a plural, and with 3 for "three"."""
    words = _words(re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))
    # No article ends a phrase, so "vitamin A" keeps its letter.
    words = [word for word in words[:-1] if word not in _ARTICLES] + words[-1:]
    return [re.sub(r"(?<=[a-z]{2}[a-rt-z])s$", "", _DIGITS.get(word, word)) for word in words]


def mentions(text: str, references: Sequence[str]) -> bool:
    """Whether the text holds one of the references, as whole words."""
    said = f" {' '.join(_stems(text))} "
    return any(f" {' '.join(words)} " in said for words in map(_stems, references) if words)


def overlaps(text: str, references: Sequence[str]) -> bool:
    """
    Whether the text mentions a reference, or has its numbers and a word F1 over 0.5 with it. A yes
    or a no has to come first.
    """

    def with_one(reference: str) -> bool:
        said, wanted = _stems(text), _stems(reference)
        if wanted in (["yes"], ["no"]):
            return said[:1] == wanted
        if any(word[-1].isdigit() and word not in said for word in wanted):
            return False
        shared = (Counter(said) & Counter(wanted)).total()
        return mentions(text, [reference]) or 4 * shared > len(said) + len(wanted)

    return any(map(with_one, references))
