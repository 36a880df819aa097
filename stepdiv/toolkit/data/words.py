"""Compares answers that are a few words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_NUMBERS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+(?:\+\+|#)?")


def normal_words(text: str) -> list[str]:
    """Without letter case, accents, punctuation, articles and the s of a plural."""
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    words = _WORD.findall(re.sub(r"(?<=\d),(?=\d{3})", "", bare))
    # No article ends a phrase, so "vitamin A" keeps its letter.
    words = [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
    words = [str(_NUMBERS.index(word)) if word in _NUMBERS else word for word in words]
    return [re.sub(r"(?<=[a-z]{2}[a-rt-z])s$", "", word) for word in words]


def names(text: str, references: Sequence[str]) -> bool:
    """Whether the text holds one of the references, as whole words."""
    said = f" {' '.join(normal_words(text))} "
    return any(f" {' '.join(words)} " in said for words in map(normal_words, references) if words)


def _agrees(text: str, reference: str) -> bool:
    said, wanted = normal_words(text), normal_words(reference)
    if wanted in (["yes"], ["no"]):
        return said[:1] == wanted
    if any(word[-1].isdigit() and word not in said for word in wanted):
        return False
    shared = (Counter(said) & Counter(wanted)).total()
    return names(text, [reference]) or 4 * shared > len(said) + len(wanted)


def agrees(text: str, references: Sequence[str]) -> bool:
    """
    Whether the text holds a reference, or has its numbers and a word F1 over 0.5 with it. A yes
    or a no has to come first.
    """
    return any(_agrees(text, reference) for reference in references)
