"""Dates and times of day in an answer."""

import datetime
import re

from dateutil import parser

MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
DATE = re.compile(
    rf"\b(?:[12]\d{{3}}([-/])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2[12]\d{{3}}"
    rf"|(?:{MONTH} {_DAY}|{_DAY}(?: of)? {MONTH}),? [12]\d{{3}})\b",
    re.IGNORECASE,
)
TIME = re.compile(
    r"\b([012]?\d)(?::([0-5]\d)(?!\d)|(?= ?[ap]\.?m\b))(?: ?\(?([ap])\.?m\b\.?\)?)?", re.IGNORECASE
)


def as_date(text: str) -> datetime.date | None:
    """03/04/2024 is in March, and 03.04.2024 in April, as those who write them mean."""
    if not (found := DATE.fullmatch(text)):
        return None
    try:
        return parser.parse(text, dayfirst=found[2] == ".").date()
    except ValueError:
        return None


def same_time(a: str, b: str) -> bool | None:
    """None unless both are times. 3:45 with no a.m. or p.m. may be either."""
    hours, minutes = [], set()
    for text in (a, b):
        if not (found := TIME.fullmatch(text)):
            return None
        hour, half = int(found[1]), (found[3] or "").lower()
        known = {hour % 12 + 12 * (half == "p")} if half else {hour}
        hours.append(known if half or not 0 < hour <= 12 else {hour % 12, hour % 12 + 12})
        minutes.add(int(found[2] or 0))
    return len(minutes) == 1 and bool(hours[0] & hours[1])
