"""Whether two answers are the same: the one rule of graded runs, votes and studies."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import regex

from stepdiv.core.answers import NUMBER_WORDS, as_number, plain
from stepdiv.core.answers.dates import DATE, TIME, as_date, same_time
from stepdiv.core.answers.formulas import same_formula

_NO_UNIT = re.compile(
    r"illion|hundred|thousand|dozen|hal[fv]|third|quarter|ths?\b(?<!month)(?<!months)|squared|cubed"
    r"|\b(?:sqrt|root|sin|cos|tan|log|pi|alpha|beta|theta|[a-c]{3}|[x-z]{3}|or|and)\b"
)
_UNIT = r"(?:[^\W\d]{3,}|[ckm]?m|[km]g|m[lL]|ft|in|lb|oz|hr|sq|°[CF])(?:\.?[ /][^\W\d]+)*[²³.]?"
# As a formula, this would be a product.
_NAME = re.compile(r"(?:[A-Z][a-z]{2,}[ -])+\d+(?: [A-Za-z]{2,})*|[A-Z]{2,}-?\d+|[A-Z]\d[A-Z]\w*")
# Many scripts write their vowels as marks, which are letters to `regex` and not to `re`.
_WORD = regex.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|[^\W_]+(?:\+\+|#)?")
_ARTICLES = ("a", "an", "the")
_DIGITS = {word: str(number) for word, number in NUMBER_WORDS.items()}
_YES_OR_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}


def _bare(answer: str) -> str:
    """Without the markup that only says how it looks, or a unit in brackets: "9 (apples)"."""
    answer = re.sub(r"^\$(.+)\$$", r"\1", answer.strip())
    answer = re.sub(r"^\\(?:text\w*|math\w*|boxed)\{([^{}]*)\}$", r"\1", answer).strip()
    answer = re.sub(r"(?<=\S) \((?![ap]\.?m\.?\))[^\W\d]{2,}[^()\d]*\^?\d?\)(?=;|$)", "", answer)
    return re.sub(r"^\(([A-Za-z])\)$", r"\1", answer)


def _quantity(text: str) -> Fraction | None:
    """As `as_number`, with a unit allowed after it: "18 dollars", but not "3 fifths"."""
    found = re.fullmatch(rf"(.*(?:[\d%]|illion)) ({_UNIT})", plain(text).strip())
    return as_number(found[1] if found and not _NO_UNIT.search(found[2]) else text)


def _words(text: str) -> list[str]:
    """Without letter case, punctuation and an opening article."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", unicodedata.normalize("NFKC", text).casefold())
    words = _WORD.findall(text)
    return words[1:] if words[1:] and words[0] in _ARTICLES else words


@lru_cache(4096)
def kind_of(answer: str) -> str:
    """How it is compared: as a "number", "date", "time", "symbols", "words" or a "formula"."""
    answer = _bare(answer)
    if DATE.fullmatch(answer) or TIME.fullmatch(answer):
        return "date" if DATE.fullmatch(answer) else "time"
    if _quantity(answer) is not None:
        return "number"
    if not re.search(r"[\w\\√∞∅]", answer):
        return "symbols"
    # A lone letter is a variable, unless its script has no case, as with 是.
    has_word = any(len(word) > 1 or word == word.upper() for word in _words(answer))
    if has_word and regex.fullmatch(r"""["(]?\p{L}[\p{L}\p{M}\s.,'’&!?:"()-]*""", answer):
        return "words"
    prose = len(re.findall(r"(?<![\\\w])[^\W\d]{4,}(?![\w({])", answer)) > 1 and "\\" not in answer
    return "words" if prose or _NAME.fullmatch(answer) else "formula"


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


def _same_words(answer: str, reference: str) -> bool | None:
    """None where one is a part of the other, as "Shakespeare" is of "William Shakespeare"."""
    said, wanted = _stems(re.sub(r"\\[a-z]+", "", answer), False), _stems(reference, False)
    if len(wanted) == 1 and wanted[0] in _YES_OR_NO and said[:1] and said[0] in _YES_OR_NO:
        return _YES_OR_NO[said[0]] == _YES_OR_NO[wanted[0]] and "or" not in said[:2]
    if said == wanted or (said and "".join(said) == "".join(wanted) and not said[0].isdecimal()):
        return True
    if re.search(r"\b(?:not|or|nor|neither|never|no)\b|n't", " ".join({*said} - {*wanted})):
        return False
    related = mentions(answer, [reference]) or mentions(reference, [answer])
    return None if related else False


def matches(answer: str, reference: str) -> bool | None:
    """The reference decides how they are compared. None where it cannot be told."""
    if answer.isdecimal() and reference.isdecimal() and len(answer + reference) < 300:
        return int(answer) == int(reference)
    answer, reference, kind = _bare(answer), _bare(reference), kind_of(reference)
    a, b = ("".join(text.split()) for text in (answer, reference))
    if kind == "symbols":
        return a == b
    if kind == "words":
        return _same_words(answer, reference)
    if kind == "date":
        return a == b or as_date(answer) == (as_date(reference) or False)
    if (same := same_time(answer, reference)) is not None:
        return same
    given, wanted = _quantity(answer), _quantity(reference)
    if re.fullmatch(r"-?\d+,\d\d?", reference) and "," in answer and given != wanted:  # 1.2 or 1, 2
        same = same_formula(answer, reference)
        return None if same and given is not None else same
    if given is not None and wanted is not None:
        return _same_number(given, wanted, answer, reference)
    if given is None and wanted is None and (a == b or len(a) == len(b) == 1):
        return a.casefold() == b.casefold()  # which spares math-verify the letters of options
    # math-verify would take the 0 of x + y = 0.
    several = wanted is not None and re.search(
        r" or |[-+][^=]*[a-z][^=]*=|[a-z] ?[-+][^=]*=", answer
    )
    if several or kind_of(answer) in ("words", "symbols", "date"):
        return False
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


# A turn of a conversation is free text with no stated answer, so it is searched for the reference.


def _stems(text: str, loosely: bool = True) -> list[str]:
    """Its words with 3 for "three"; `loosely`, also without accents, articles and plurals' s."""
    if not loosely:
        return [_DIGITS.get(word, word) for word in _words(text)]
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
