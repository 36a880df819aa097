"""Reads a confidence that a model has stated as a number."""

import re

from stepdiv.core.answers import after_thinking
from stepdiv.hosts.client import Missing

UNREADABLE = Missing("the reply states no confidence")

_VALUE = (
    r"(?P<value>\d{1,3}(?:\.\d+)?|\.\d+)(?!\d|[.,]\d) ?"
    r"(?:(?P<percent>\\?%|per ?cent)|(?:/|\(?out of) ?(?P<scale>100|10|5|1)(?!\d|\.\d))?"
    # A number that goes on as a sum or a range, or on some other scale, is no confidence.
    r"(?! *(?:[-–+*/×=^]|x|to|\(?out of) *\d| *\(?on a)"
)
_WRAPPING = r"""[\s*_`"'(\[{$~]*(?:\\(?:boxed|text)\{)?"""
_FILLER = r"(?:level|score|rating|is|of|at|would be|about|around|roughly|approximately)\b"
_LABELLED = re.compile(
    rf"""confidence(?:[\s*_"':=]|\(0\s*(?:-|–|to)\s*100\)|{_FILLER})*+"""
    rf"{_WRAPPING}(?>{_VALUE})",
    re.IGNORECASE,
)
_SURE = re.compile(
    rf"\A\W*(?:I am|I['’]m)? *{_VALUE}[ *]*(?:sure|confident|certain)\b", re.IGNORECASE
)
_DOUBT = re.compile(r"\b(?:not?|incorrect|wrong|false|mistakes?|errors?)\b|n['’]t", re.IGNORECASE)
_ALONE = re.compile(rf"\A{_WRAPPING}{_VALUE}[*`\"')\]}}$]*\.? *(?:\Z|\n)")


def parse_confidence(reply: str) -> float | Missing:
    """
    The last number that is called a confidence, or else one that the reply opens with, in [0, 1].

    The scale is 0 to 100, as the prompts ask, but a decimal up to 1.0 is a fraction. A bare 1
    could be either, so it is not read.
    """
    reply = after_thinking(reply)
    # "I am 100% sure" may go on "that it is wrong".
    sure = [] if _DOUBT.search(reply) else [*_SURE.finditer(reply)]
    if not (found := [*_LABELLED.finditer(reply)] or sure or [*_ALONE.finditer(reply)]):
        return UNREADABLE
    last = found[-1]
    value, bare = float(last["value"]), not (last["percent"] or last["scale"])
    if bare and last["value"] == "1":
        return UNREADABLE
    value /= 1 if bare and value <= 1 else float(last["scale"] or 100)
    return value if value <= 1 else UNREADABLE
