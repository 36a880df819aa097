"""Compares answers in words, and searches free text for a reference."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

from stepdiv.core.answers.dates import MONTH
from stepdiv.core.answers.modifiers import may_be_equal
from stepdiv.core.answers.numerals import NUMBER_WORDS, ORDINALS

# Many scripts write their vowels as marks, which are letters to `regex` and not to `re`. In those
# that put no space between words, each character counts as one.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|(?:(?<!\w)-)?\d++(?:\.\d++)?(?![a-z])"
    r"|[^\W_\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]+(?:\+\+|#|(?<=\b\p{L}\p{L}?)[+-](?!\w))?"
)
_UNSPOKEN = re.compile(
    r"[\u0300-\u036f]|\\[a-z]+|(?<=\d),(?=\d{3})|['’](?:(?<!\d.)s\b|(?<=\d.)(?=s\b))|(?<=\d)(?:st|nd|rd|th)\b"
)
_DIGITS = {word: str(number) for word, number in NUMBER_WORDS.items()}
_USUAL = _DIGITS | {"bce": "bc", "ce": "ad"}
_SHORT_SPAN = re.compile(r"\b(1\d|20)(\d\d)[-–](\d\d)\b(?![-/]\d)")
FUNCTION_WORDS = set(re.findall(r"\w+", "a an the of and or in on at to for by from with as is it"))
_DENIED = r"\b(?:not|cannot|never|nor|neither|rather than|instead of|不 是)(?: in| by| be)? "


def _full_span(years: re.Match[str]) -> str:
    century, first, last = years.groups()
    return f"{century}{first}-{century}{last}" if last > first else years[0]


def _ordinals_in_words(text: str) -> str:
    """`stems` reads "3rd" as 3, for the sake of dates, and "third" is not "three"."""
    pattern = r"\b(1?[1-9]|[12]0)(?:st|nd|rd|th)\b"
    return re.sub(pattern, lambda ordinal: ORDINALS[int(ordinal[1]) - 1], text)


@lru_cache(32)
def stems(text: str) -> tuple[str, ...]:
    """Its words without case, accents, articles and plurals' s, and with 3 for "three"."""
    text = _UNSPOKEN.sub("", unicodedata.normalize("NFKD", text).casefold())
    text = re.sub(rf"(?i)\b(\d\d?) (?:of )?({MONTH})", r"\2 \1", re.sub("n['’]t", " not", text))
    words = _WORD.findall(_SHORT_SPAN.sub(_full_span, text))
    # No article ends a phrase, so "vitamin A" keeps its letter.
    words = [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
    return tuple(
        word.removesuffix("s") if len(word) > 3 and word[-2] not in "s0" else word
        for word in (_USUAL.get(word, word) for word in words)
    )


def mentions(text: str, references: Sequence[str]) -> bool:
    """Whether the text holds one of the references, as whole words."""
    said = f" {' '.join(stems(text))} "
    return any(f" {' '.join(words)} " in said for words in map(stems, references) if words)


def same_words(answer: str, reference: str) -> bool | None:
    """None where one is a part of the other, as "Shelley" is of "Mary Shelley"."""
    said, wanted = stems(answer), stems(reference)
    if said != wanted and stems(_ordinals_in_words(answer)) == stems(_ordinals_in_words(reference)):
        return True
    if said != wanted and may_be_equal(answer, reference):
        return None
    if all(word[-1].isdecimal() for word in said + wanted):  # a score or a span of years
        return said == wanted
    if "".join(said) == "".join(wanted):
        # "Vitamin A deficiency" has lost its letter as an article.
        return (" A " in answer) == (" A " in reference) or None
    if {"not", "or", "nor", "neither", "never", "no"} & {*said} - {*wanted}:
        return False
    ours, theirs = {*said} - FUNCTION_WORDS, {*wanted} - FUNCTION_WORDS
    return None if ours and theirs and (ours <= theirs or theirs <= ours) else False


def asserts(text: str, reference: str) -> bool | None:
    """Whether free text gives the reference. None if it hedges, or has much of it but not all."""
    if not mentions(text, [reference]):
        in_words = _ordinals_in_words(text), _ordinals_in_words(reference)
        if mentions(in_words[0], in_words[1:]):
            text, reference = in_words
    said, wanted = stems(text), stems(reference)
    if mentions(text, [reference]):
        phrase = re.escape(" ".join(wanted))
        rest = re.sub(rf"{_DENIED}{phrase} ", "", f" {' '.join(said)} ")
        if not re.search(rf" {phrase} ", rest):
            return False
        if reference.isupper() and len(reference) < 4 and reference not in text.replace(".", ""):
            return None  # "us" may not be the US
        plainly = rf"(?<! or) {phrase} (?!or |(?:is|was|are|were) (?:not|wrong|incorrect) )"
        return bool(re.search(plainly, rest)) or None
    content = {*wanted} - FUNCTION_WORDS
    missing = content.difference(said)
    if any(map(str.isdecimal, missing)) and any(map(str.isdecimal, {*said} - content)):
        return False
    surname = reference.istitle() and {*wanted[-1:]} & {*said}
    return None if surname or (content and 2 * len(missing) <= len(content)) else False


def overlaps(text: str, references: Sequence[str]) -> bool:
    """
    Whether the text mentions a reference, or has its numbers and a word F1 over 0.5 with it. A yes
    or a no has to come first.
    """

    def with_one(reference: str) -> bool:
        said, wanted = stems(text), stems(reference)
        if wanted in (("yes",), ("no",)):
            return said[:1] == wanted
        if any(word[-1].isdigit() and word not in said for word in wanted):
            return False
        shared = (Counter(said) & Counter(wanted)).total()
        return mentions(text, [reference]) or 4 * shared > len(said) + len(wanted)

    return any(map(with_one, references))
