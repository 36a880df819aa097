"""Compares answers that are a few words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_ARTICLES = ("a", "an", "the")


def normal_words(text: str) -> list[str]:
    """Without letter case, accents, punctuation and articles."""
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    words = re.findall(r"\w+", re.sub(r"(?<=\d),(?=\d{3})", "", bare))
    return [word for word in words if word not in _ARTICLES] or words


def names(text: str, references: Sequence[str]) -> bool:
    """Whether the text holds one of the references, as whole words."""
    said = f" {' '.join(normal_words(text))} "
    return any(f" {' '.join(words)} " in said for words in map(normal_words, references) if words)


def agrees(text: str, references: Sequence[str]) -> bool:
    """Whether the text holds a reference, or shares over half its words with one, by F1."""
    said = Counter(normal_words(text))
    others = [Counter(normal_words(reference)) for reference in references]
    close = (4 * (said & other).total() > said.total() + other.total() for other in others)
    return names(text, references) or any(close)
