"""Finds the final answer in a response, and the value of one that is a number."""

import re
from collections.abc import Collection
from fractions import Fraction

from stepdiv.core.tracking.vocabulary import CLOSE_THINKING, OPEN_THINKING

# A minus sign counts only where it cannot be a subtraction or a hyphen. Chinese and Japanese put
# no space before one.
NUMBER = re.compile(
    r"(?:(?<![^\W\u3040-\u9fff])(?<![)}\]])[-−][$€£]?)?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:/[1-9]\d*|[eE][-+]?\d{1,3}\b)?"
)
CURRENCIES = "$€£¥₹"
_DECORATION = re.compile(
    rf"\\?[{CURRENCIES}%]" + r"|\\(?:text|mbox)\{[^{}\d]*\}$|\^\{?\\circ\}?|°|\\[!,]|\.$"
)
_PLAIN = str.maketrans({"−": "-", "–": "-", "½": " 1/2", "¼": " 1/4", "¾": " 3/4"})
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_CUE = re.compile(r"(?:####|^A:|(?i:answer)\**(?: is\b|:))[\s*:]*", re.MULTILINE)
# The full stop of an initial, as in "J. K. Rowling" or "St. Louis", ends nothing.
_CLAUSE_END = re.compile(
    r"(?<!\b[SM]t)(?<!\b[DM]r)(?<!\b[A-Z]\. [A-Z])\.(?! [A-Z]\. )(?:\s|$)"
    r"|;|, (?=[a-z]{2})| \(?(?:because|since|which)\b"
)
_LONGEST_STATEMENT = 2000  # characters; a model that loops can write a line without end


def as_number(text: str) -> Fraction | None:
    """The value of "1,000", "$18", "5.0", "080" or "3/4"; None for anything more."""
    bare = _DECORATION.sub("", text.strip()).replace("{,}", ",").translate(_PLAIN).strip()
    bare = re.sub(r"(?<=\d)[ \xa0\u202f'](?=\d{3}\b)", "", bare.removeprefix("+"))
    if mixed := re.fullmatch(r"(\d{1,9}) (\d{1,9}/[1-9]\d{0,9})", bare):
        return int(mixed[1]) + Fraction(mixed[2])
    if len(bare) > 300 or not NUMBER.fullmatch(bare):
        return None
    above, _, below = bare.replace(",", "").partition("/")
    return Fraction(above) / int(below or 1)


def after_thinking(text: str) -> str:
    return text.rpartition(CLOSE_THINKING)[2].partition(OPEN_THINKING)[0]


def boxed(text: str) -> str | None:
    """What the last `\\boxed{…}` holds, if it is closed."""
    openings = list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))
    if openings:
        start, depth = openings[-1].end(), 1
        for brace in re.finditer(r"\\.|[{}]", text[start:]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[start : start + brace.start()].strip() or None
    return None


def _stated(text: str) -> str:
    """The clause after the last announcement of an answer."""
    start = max((cue.end() for cue in _CUE.finditer(text)), default=len(text))
    line = text[start : start + _LONGEST_STATEMENT].partition("\n")[0]
    return _CLAUSE_END.split(line)[0].strip(" *\r")


def _scaled(match: re.Match[str]) -> str:
    return str(Fraction(match[1]) * _SCALES[match[2]])


def _numbers_in(text: str) -> list[str]:
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"(?<=\s)–(?=\d)", "-", text)
    # A mixed number, and "2 million", are one number each.
    text = re.sub(r"(?<![\d.,/])\d{1,9} \d/[1-9]\d?\b", lambda m: str(as_number(m[0])), text)
    text = re.sub(rf"(?<![\d.,])(\d{{1,3}}(?:\.\d{{1,3}})?) ({'|'.join(_SCALES)})\b", _scaled, text)
    return [re.sub("[$€£]", "", number).replace("−", "-") for number in NUMBER.findall(text)]


def final_expression(text: str) -> str | None:
    """What is boxed; else the formula or number that is stated; else the last number."""
    text = after_thinking(text)
    if box := boxed(text):
        return box
    stated = _stated(text)
    if formula := re.search(r"\$+([^$\s](?:[^$]*[^$\s])?)\$(?!\d)|\\\((.+?)\\\)", stated):
        stated = formula[1] or formula[2]
    stated = stated.rpartition("=")[2].strip()
    in_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}|\d [a-zA-Z]", stated)
    plain = not re.search(r"\w", stated) or NUMBER.fullmatch(stated.strip("$%"))
    if not plain and (formula or not in_words):
        return stated
    numbers = _numbers_in(stated)[:1] or _numbers_in(text)[-1:]
    return numbers[0] if numbers else None


def final_option(text: str, letters: Collection[str]) -> str | None:
    text, letter = after_thinking(text), f"([{''.join(letters)}])"
    # "A" and "I" are also words, which the next word gives away.
    alone = rf"(?<![\w\\'-]){letter}(?![\w'-])(?!(?<=[AI]) (?!is\b|as\b)[a-z])"
    if found := re.search(alone, boxed(text) or _stated(text)):
        return found[1]
    opening, option = rf"^[^\w\n]*{letter}(?:[.):]|[^\w\n]*$)", rf"(?i:option|choice) \(?{letter}\b"
    for pattern in (opening, option, rf"\({letter}\)"):
        if len(named := set(re.findall(pattern, text, re.MULTILINE))) == 1:
            return named.pop()
    return None


def final_words(text: str) -> str | None:
    text = after_thinking(text).strip()
    return (boxed(text) or _stated(text) or text.rpartition("\n")[2]).strip(" .*") or None
