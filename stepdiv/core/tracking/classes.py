"""Token classes: a weight for each token, which focuses a step's means and its distribution."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stepdiv.core.tracking.vocabulary import Vocabulary

TokenClasses = Sequence[str] | Mapping[str, Any]

BUILT_IN = {
    "numbers": r"\d",
    "operators": r"^\s*(?:[-+*/=<>^%×÷−≤≥]+|\\(?:times|div|cdot|frac))\s*$",
    "options": r"^\s*\(?[A-J][.):]?\s*$",
    "words": r"[^\W\d_]{2}",
}


class TokenClass(NamedTuple):
    name: str
    setting: str
    weights: NDArray[np.float32]


def compiled(pattern: str | re.Pattern[str], what: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{what} is not a regular expression: {error}") from None


def _matching(name: str, pattern: re.Pattern[str], vocabulary: Vocabulary) -> TokenClass:
    if pattern not in vocabulary.derived:
        matches = [bool(piece and pattern.search(piece)) for piece in vocabulary.pieces]
        vocabulary.derived[pattern] = np.array(matches, np.float32)
    return TokenClass(name, pattern.pattern, vocabulary.derived[pattern])


def _weighted(name: str, values: Any) -> TokenClass:
    weights = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True).numpy()
    if weights.ndim != 1 or not ((weights == 0) | ((weights >= 1e-12) & (weights <= 1e12))).all():
        raise ValueError(
            f"token class {name!r} must be a pattern, or one weight for each token id, "
            "each of them 0 or from 1e-12 to 1e12"
        )
    return TokenClass(name, f"weights {zlib.crc32(weights.data):08x}", weights)


def _rules(classes: TokenClasses) -> dict[str, Any]:
    """Each class's compiled pattern, or its weights."""
    if not isinstance(classes, Mapping):
        names = [classes] if isinstance(classes, str) else classes
        if unknown := [name for name in names if name not in BUILT_IN]:
            raise ValueError(
                f"there is no built-in token class {unknown[0]!r}; choose from {list(BUILT_IN)}, "
                "or pass a dict of names and patterns"
            )
        classes = {name: name for name in names}
    parsed = {}
    for name, rule in classes.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"a token class needs a name without a slash, got {name!r}")
        if name == "answer":
            raise ValueError(
                'the name "answer" is the answer probe\'s; give the token class another'
            )
        if isinstance(rule, str | re.Pattern):
            pattern = BUILT_IN.get(rule, rule) if isinstance(rule, str) else rule
            rule = compiled(pattern, f"token class {name!r}")
        parsed[name] = rule
    return parsed


def class_patterns(classes: TokenClasses) -> dict[str, re.Pattern[str]]:
    """For tokens that come as text."""
    rules = _rules(classes)
    if weighted := [name for name, rule in rules.items() if not isinstance(rule, re.Pattern)]:
        raise ValueError(f"token class {weighted[0]!r} has weights by id; a reply needs a pattern")
    return rules


def parse_classes(classes: TokenClasses, vocabulary: Vocabulary) -> list[TokenClass]:
    return [
        _matching(name, rule, vocabulary) if isinstance(rule, re.Pattern) else _weighted(name, rule)
        for name, rule in _rules(classes).items()
    ]
