"""Numbers as people write them: finding them in text, and their values."""

import re
import unicodedata
from fractions import Fraction

CURRENCIES = "$€£¥₹"
# A minus sign counts only where it cannot be a subtraction or a hyphen. Chinese and Japanese put
# no space before one.
_SIGN = r"(?:(?<![^\W\u3040-\u9fff])(?<![)}\]])[-−][$€£]?)?"
NUMBER = re.compile(
    _SIGN + r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:/[1-9]\d*|[eE][-+]?\d{1,3}\b)?"
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "万": 10**4, "亿": 10**8}
_SCALE = "|".join(_SCALES)
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_UNITS += " fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: n for n, word in enumerate(_UNITS.split())}
NUMBER_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
ORDINALS = [*_ORDINALS.split(), *(f"{word}th" for word in _UNITS.split()[13:]), "twentieth"]
_WORD = rf"(?:{'|'.join(NUMBER_WORDS)})\b"
IN_WORDS = re.compile(
    rf"\b(?:minus |negative )?{_WORD}(?:[- ]{_WORD}| (?:{_SCALE})\b(?: and(?= {_WORD}))?)*", re.I
)

_GROUPED = r"\d{1,3}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3}|(?:[ ']\d{3})+(?!-))(?!\d)"
_FORMS = (
    r"\d{1,2}:[0-5]\d(?::[0-5]\d)?(?!\d)(?: ?[AaPp]\.?[Mm]\b\.?)?",
    r"\d{1,9}(?: and)? \d{1,3}/[1-9]\d{0,2}(?![\d/])",
    r"\d{1,3}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}(?!\d))",
    rf"(?:{_GROUPED}|(?<!\d,)\d+),(?:\d\d?|\d{{4,}})(?!,?\d)|0,\d{{3}}(?!,?\d)",
    rf"(?:{_GROUPED}|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:/[1-9]\d*|[eE][-+]?\d{1,3}\b| ?[x×*] ?10\^\{?-?\d{1,3}\}?)?",
)
QUANTITY = re.compile(
    rf"{_SIGN}(?:{'|'.join(_FORMS)})(?: ?(?:{_SCALE})(?![a-z]))?(?: ?%| per ?cent\b)?"
)
"""A whole number as it stands in `plain` text, with its scale or per cent sign; or a time."""

_MAY_CHANGE = re.compile(r"[\\^{]|  |- \d|inus |egative ")
_DECORATION = re.compile(rf"\\?[{CURRENCIES}%]| per ?cent$|\^\{{?\\circ\}}?|°|\.$")


def _fraction(match: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


def plain(text: str) -> str:
    """With numbers in ASCII and out of LaTeX, and without the powers of units."""
    if text.isascii() and not _MAY_CHANGE.search(text):
        return text
    text = re.sub("[！-～]", lambda m: chr(ord(m[0]) - 0xFEE0) if m[0] != "，" else ", ", text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ",", re.sub("[¼-¾⅐-⅞]", _fraction, text))
    text = re.sub(r"(?<=\d)(?:\\,|\\ |[\xa0\u2009\u202f])(?=\d{3})", " ", text)
    text = re.sub(r"\\(?:text|mathrm|mbox)\{([^{}]*)\}(?:\^\{?-?\d\}?)?", r" \1", text)
    text = re.sub(r"\b(?:[ckm]?m|ft|in|s|units?)\^\{?-?\d\}?", "units", text)
    text = re.sub(r"\\[dt]?frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r" \1\2/\3\4", text)
    text = re.sub(r"\\(?:times|cdot)", "×", re.sub(r"\\(?=[$%])|\\[!,;]", "", text))
    text = re.sub(r"(?<![\d)] )(?<!\b\w )\b(?:[Mm]inus|[Nn]egative) (?=\$?\d)", "-", text)
    text = re.sub(r"(?<!\w)–(?=\d)|−", "-", re.sub("  +", " ", text))
    return re.sub(r"(?:^|(?<=[$=({] )|(?<=[$=({]))- (?=\d)", "-", text)


def _of_words(text: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", text.lower()):
        scale = _SCALES.get(word, 1)
        group = group * scale + NUMBER_WORDS.get(word, 0)
        total, group = (total + group, 0) if scale > 100 else (total, group)
    return -(total + group) if text[:3].lower() in ("min", "neg") else total + group


def as_number(text: str) -> Fraction | None:
    """The value of "1,000", "$18", "3,5", "080", "1 3/4" or "2 million"; None for anything more."""
    if len(text) > 300:
        return None
    if text.isdecimal():
        return Fraction(int(text))
    bare = _DECORATION.sub("", plain(text).strip()).strip().removeprefix("+")
    if IN_WORDS.fullmatch(bare):
        return Fraction(_of_words(bare))
    if ":" in bare or not QUANTITY.fullmatch(bare):
        return None
    sign, bare = -1 if bare[0] == "-" else 1, bare.lstrip("-")
    if scale := re.search(rf" ?({_SCALE})$", bare):
        sign, bare = sign * _SCALES[scale[1]], bare[: scale.start()]
    if mixed := re.fullmatch(r"(\d+)(?: and)? (\d{1,3}/\d+)", bare):
        return sign * (int(mixed[1]) + Fraction(mixed[2]))
    if re.fullmatch("|".join(_FORMS[2:4]), bare):  # its comma is the decimal sign
        bare = re.sub(r",(?=\d+$)", ".", bare.replace(".", ""))
    bare = re.sub(r" ?[x×*] ?10\^", "e", bare)
    above, _, below = re.sub(r"[, '{}]", "", bare).partition("/")
    return sign * Fraction(above) / int(below or 1)
