"""Reads a confidence that a model has stated as a number."""

import re

from stepdiv.estimators.language_model import Missing
from stepdiv.tracking.vocabulary import CLOSE_THINKING, OPEN_THINKING

UNREADABLE = Missing("the reply states no confidence")

_VALUE = (
    r"(?P<value>\d{1,3}(?:\.\d+)?|\.\d+)(?!\d|[.,]\d)\s*"
    r"(?:(?P<percent>\\?%|per ?cent)|(?:/|out of)\s*(?P<scale>100|10|5|1)(?!\d|\.\d))?"
    # A number that goes on as a sum or a range is no confidence.
    r"(?!\s*(?:[-–+*/×=^]|x|to)\s*\d)"
)
_WRAPPING = r"""[\s*_`"'(\[{$~]*(?:\\(?:boxed|text)\{)?"""
_FILLER = r"(?:level|score|rating|is|of|at|would be|about|around|roughly|approximately)\b"
_LABELLED = re.compile(
    rf"""confidence(?:[\s*_"':=]|\(0\s*(?:-|–|to)\s*100\)|{_FILLER})*+"""
    rf"{_WRAPPING}(?>{_VALUE})",
    re.IGNORECASE,
)
_SURE = re.compile(rf"(?<![\w.-]){_VALUE}[\s*]*(?:sure|confident|certain)\b", re.IGNORECASE)
_ALONE = re.compile(rf"\A{_WRAPPING}{_VALUE}[*`\"')\]}}$]*(?:[.,;]\s|\.?\s*(?:\Z|\n))")


def stated_confidence(reply: str) -> float | Missing:
    """
    The last number that is called a confidence, or else one that the reply opens with, in [0, 1].

    The scale is 0 to 100, as the prompts ask, but a decimal up to 1.0 is a fraction. A bare 1
    could be either, so it is not read.
    """
    reply = reply.rpartition(CLOSE_THINKING)[2].partition(OPEN_THINKING)[0]
    found = [*_LABELLED.finditer(reply), *_SURE.finditer(reply)] or [*_ALONE.finditer(reply)]
    if not found:
        return UNREADABLE
    last = max(found, key=lambda match: match.end())
    value, bare = float(last["value"]), not (last["percent"] or last["scale"])
    if bare and last["value"] == "1":
        return UNREADABLE
    value /= 1 if bare and value <= 1 else float(last["scale"] or 100)
    return value if value <= 1 else UNREADABLE
