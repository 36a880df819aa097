"""Whether two answers are the same: the one rule of graded runs, votes and studies."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from stepdiv.core.answers.dates import DATE, MONTH, TIME, as_date, same_time
from stepdiv.core.answers.formulas import same_formula
from stepdiv.core.answers.modifiers import currencies_differ, is_modified
from stepdiv.core.answers.numerals import as_number, plain
from stepdiv.core.answers.words import FUNCTION_WORDS, same_words, stems

_NO_UNIT = re.compile(
    r"illion|hundred|thousand|dozen|hal[fv]|third|quarter|ths?\b(?<!month)(?<!months)|squared|cubed"
    rf"|\b(?:sqrt|root|sin|cos|tan|log|pi|alpha|beta|theta|[a-c]{{3}}|[x-z]{{3}}|or|and|(?i:{MONTH}))\b"
)
# Any other capital makes a name of it, as in "12 Monkeys" or "44 BC".
_UNIT = (
    r"(?:[^\W\dA-Z][^\W\d]{2,}|[ckm]?m|[km]?g|m[lL]|ft|in|lb|oz|hr|sq|°[CF]|[JKNVW]|Hz|USD|EUR|GBP)"
    r"(?:\.?[ /][^\W\dA-Z]+)*[²³.]?"
)
_MATHS = re.compile(r"[\\^=<>≤≥√π∞∅]|\b(?:sqrt|sin|cos|tan|log|ln|exp) ?[(\dx]|(?<![A-Za-z])pi\b")
# A word, an ordinal, or digits that are a range, a score or a version, and no sum to work out.
_NO_MATHS = re.compile(
    r"[^\W\d]{3}|[^\W\x00-\x7f²³⁰-⁹]|\d [a-z]{2}\b|\d(?:st|nd|rd|th|['’]?s)\b"
    r"|^\$?\d[\d .:/%$–-]*$|\d{4}[-–]\d\d"
)
_EXPRESSION = re.compile(r"[\w)] ?[+*] ?[\w(]| - |^[-(\[]|^[^A-Z]*\d[^A-Z]*$|^[a-z](?:[-/][a-z])*$")


def bare(answer: str) -> str:
    """Without the markup that only says how it looks, or a unit in brackets: "9 (apples)"."""
    answer = re.sub(r"^\$(.+)\$$", r"\1", answer.strip().replace("\xa0", " "))
    answer = re.sub(r"^\\(?:text\w*|math\w*|boxed)\{([^{}]*)\}$", r"\1", answer).strip()
    answer = re.sub(r"(?<=\S) \((?![ap]\.?m\.?\))[^\W\d]{2}[^()\d]*\^?\d?\)(?=;|$)", "", answer)
    return re.sub(r"^\(([A-Za-z])\)$", r"\1", answer)


def quantity(text: str) -> tuple[Fraction | None, str]:
    """Its value and any unit: "18 dollars" has both, and "3 fifths" neither."""
    with_unit = re.fullmatch(rf"(.*(?:[\d%]|illion)) ({_UNIT})", plain(text).strip())
    if with_unit and not _NO_UNIT.search(with_unit[2]):
        return as_number(with_unit[1]), with_unit[2]
    return as_number(text), ""


def units_differ(unit: str, other: str) -> bool:
    ours, theirs = ({*stems(text)} - FUNCTION_WORDS for text in (unit, other))
    return bool(ours and theirs and not ours & theirs)


@lru_cache(4096)
def kind_of(answer: str) -> str:
    """How it is compared: as a "number", "date", "time", "symbols", "words" or a "formula"."""
    answer = bare(answer)
    if DATE.fullmatch(answer) or TIME.fullmatch(answer):
        return "date" if DATE.fullmatch(answer) else "time"
    if answer.isdecimal() or quantity(answer)[0] is not None:
        return "number"
    if not re.search(r"[^\W_]|[\\√∞∅]", answer):
        return "symbols"
    if _MATHS.search(answer) or (_EXPRESSION.search(answer) and not _NO_MATHS.search(answer)):
        return "formula"
    return "words"


def _same_number(given: Fraction, wanted: Fraction, answer: str, reference: str) -> bool | None:
    per_cent = [bool(re.search(r"%|per ?cent", text)) for text in (answer, reference)]
    readings = [(given, wanted)]
    if per_cent[0] != per_cent[1]:
        readings.append((given / 100, wanted) if per_cent[0] else (given, wanted / 100))
    # Whole numbers must be equal. Others may be rounded, as 0.333333 is for 1/3.
    if any(x == y or (y.denominator > 1 and abs(x - y) * 500_000 <= abs(y)) for x, y in readings):
        return True
    thousands = re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", answer) and given * 1000 == wanted
    return None if thousands else False  # 4.800 is 4800 in German


def matches(answer: str, reference: str) -> bool | None:
    """The reference decides how they are compared. None where it cannot be told."""
    if answer.isdecimal() and reference.isdecimal():
        return Decimal(answer) == Decimal(reference)  # `int` refuses over 4,300 digits
    answer, reference, kind = bare(answer), bare(reference), kind_of(reference)
    a, b = ("".join(text.split()) for text in (answer, reference))
    if kind == "symbols":
        return a == b
    if kind == "words":
        return a == b or same_words(answer, reference)
    if kind == "date":
        return a == b or as_date(answer) == (as_date(reference) or False)
    if is_modified(answer) and a != b:
        return False if answer.lower().startswith("not ") else None
    if (same := same_time(answer, reference)) is not None:
        return same
    (given, unit), (wanted, wanted_unit) = quantity(answer), quantity(reference)
    if re.fullmatch(r"-?\d+,\d\d?", reference) and "," in answer and given != wanted:  # 1.2 or 1, 2
        same = same_formula(answer, reference)
        return None if same and given is not None else same
    if given is not None and wanted is not None:
        if units_differ(unit, wanted_unit) or currencies_differ(answer, reference):
            return None
        return _same_number(given, wanted, answer, reference)
    if given is None and wanted is None and (a == b or len(a) == len(b) == 1):
        return a.casefold() == b.casefold()  # which spares math-verify the letters of options
    # math-verify would take the 0 of x + y = 0.
    several = wanted is not None and re.search(
        r" or |[-+][^=]*[a-z][^=]*=|[a-z] ?[-+][^=]*=", answer
    )
    if several or kind_of(answer) in ("words", "symbols", "date"):
        return not several and kind == "number" and stems(answer) == stems(reference)  # as "3rd"
    return same_formula(answer, reference if wanted is None else str(wanted))


@lru_cache(100_000)  # a study votes on the same samples many times
def same_answer(a: str, b: str) -> bool:
    """
    Whether two answers are one, as "1,000" and "1000.0" are, or "\\frac{1}{2}" and "0.5".

    This is the rule of `grade`, in both directions. Where that cannot tell, they are not the same.
    """
    for answer in (a, b):
        if not isinstance(answer, str):
            raise TypeError(f"answers must be strings, got {answer!r}")
    return a == b or bool(matches(a, b) and matches(b, a))
