"""Finds the final answer in a response."""

import re
from collections.abc import Collection

from stepdiv.tracking.vocabulary import CLOSE_THINKING

# A minus sign counts only where it cannot be a subtraction or a hyphen.
NUMBER = re.compile(
    r"(?:(?<![\w)}\]])[-−]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:/[1-9]\d*)?"
)
_STATED = re.compile(r"(?:####|^A:|(?i:answer)\**(?: is\b:?|:))(.*)", re.MULTILINE)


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
    """The rest of the last line that announces the answer."""
    statements = _STATED.findall(text)
    return statements[-1] if statements else ""


def final_number(text: str) -> str | None:
    text = text.rpartition(CLOSE_THINKING)[2]
    marked = (boxed(text) or _stated(text)).replace("{,}", ",").replace(",\\!", ",")
    marked = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", marked)
    numbers = NUMBER.findall(marked.rpartition("=")[2])[:1] or NUMBER.findall(text)[-1:]
    return numbers[0].replace("−", "-").replace("$", "") if numbers else None


def final_expression(text: str) -> str | None:
    text = text.rpartition(CLOSE_THINKING)[2]
    formula = re.search(r"\$+([^$]*[\\^][^$]*)\$|\\\((.+?)\\\)", _stated(text))
    return (
        boxed(text) or (formula and formula[formula.lastindex or 0].strip()) or final_number(text)
    )


def final_option(text: str, letters: Collection[str] = "ABCDEFGHIJ") -> str | None:
    text, letter = text.rpartition(CLOSE_THINKING)[2], f"([{''.join(letters)}])"
    # "A" and "I" are also words, which the next word gives away.
    alone = rf"(?<![\w\\'-]){letter}(?![\w'-])(?!(?<=[AI]) (?!(?:is|as|because|since)\b)[a-z])"
    if found := re.search(alone, boxed(text) or _stated(text)):
        return found[1]
    for pattern in (
        rf"^\W*{letter}(?:[.):]|\W*$)",
        rf"(?i:option|choice) \(?{letter}\b",
        rf"\({letter}\)",
    ):
        if len(named := set(re.findall(pattern, text, re.MULTILINE))) == 1:
            return named.pop()
    return None


def final_words(text: str) -> str | None:
    text = text.rpartition(CLOSE_THINKING)[2].strip()
    return (boxed(text) or _stated(text) or text.rpartition("\n")[2]).strip(" .*") or None
