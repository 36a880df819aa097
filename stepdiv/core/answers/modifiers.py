"""The words beside a number that change what it says: "not 12", "two thirds", "18 cents"."""

import re

from stepdiv.core.answers.numerals import CURRENCIES, IN_WORDS, ORDINALS, QUANTITY

_NUMBER = rf"(?:[{CURRENCIES}]?{QUANTITY.pattern}|{IN_WORDS.pattern})"
_PART = rf"(?:half|halve|quarter|{'|'.join(ORDINALS[2:])}|hundredth|thousandth)s?\b(?!-| grade)"
_MEASURE = (
    r" ?(?:year|month|week|day|hour|hr|h|minute|min|second|sec|foot|feet|ft|inch|inche|pound|lb"
    r"|ounce|oz|dollar|cent|meter|metre|[ck]?m|k?g)s?\b"
)
_DENIAL = r"(?:\b(?:not|cannot|never|rather than|instead of)|n['’]t)\**(?: be| equal(?: to)?)?"
_MORE_OR_LESS = "(?:more|less|fewer|greater|higher|lower)"
_BOUND = (
    rf"\b{_MORE_OR_LESS} than|\bat (?:the )?(?:very )?(?:least|most)"
    r"|(?:^|(?<=\bis )|(?<=\bwas ))(?:over|under|above|below|up to)"
    r"|\b(?:half|square root) of"
)
_AFTER = (
    rf"(?: and (?:a|{_NUMBER}))?[- ](?!(?<=\d )quarters){_PART}"  # 3 quarters are coins
    rf"| and a {_PART}| point {_NUMBER}| (?:dozens?|squared|cubed|factorial|to the power)\b"
    rf"|(?: [a-z]+)?(?: or {_MORE_OR_LESS}\b(?! than)| at (?:the )?(?:least|most)\b(?! \w))"
    rf"|(?<=\d{{3}}0)['’]?s\b|{_MEASURE}(?: and a {_PART}|(?:,?(?: and)? \d+(?:{_MEASURE}| in\b))+)"
)
_PHRASE = re.compile(
    rf"(?:(?P<before>{_DENIAL}|{_BOUND}) \**)?(?P<number>{_NUMBER})"
    rf"(?:\**(?P<after>{_AFTER}))?",
    re.IGNORECASE,
)
AMOUNT = re.compile(rf"(?i)\b(?:{_PART}|(?:dozen|couple|hundred|thousand|[mb]illion|trillion)s?\b)")
_NEAR = 80  # characters
_MONEY = {
    "dollar": r"\$(?= ?\d)(?![^$]*\d\$)|\b(?:dollars?|USD)\b",  # $18$ is LaTeX
    "cent": r"¢|(?<!per )\bcents?\b",
    "euro": r"€|\b(?:euros?|EUR)\b",
    "pound": r"£|\b(?:pounds?|GBP)\b",
    "yen": r"¥|\b(?:yen|yuan)\b",
    "rupee": r"₹|\brupees?\b",
}


def modified_at(text: str, at: int) -> str | None:
    """The number at this place with the words that change it, if there are any."""
    for phrase in _PHRASE.finditer(text, max(0, at - _NEAR), at + _NEAR):
        if phrase.start() <= at < phrase.end() and (phrase["before"] or phrase["after"]):
            return re.sub(r"^n['’]t", "not", phrase[0].replace("*", ""))
    return None


def is_modified(answer: str) -> bool:
    return modified_at(answer, 0) == answer


def may_be_equal(answer: str, reference: str) -> bool:
    """Whether only arithmetic could tell, as with 2/3 and "two thirds". A decade needs none."""
    if not is_modified(reference) or reference.endswith("0s"):
        return False
    return len(answer) < _NEAR and bool(_PHRASE.fullmatch(re.sub(f"{_MEASURE}$", "", answer)))


def is_unread_amount(answer: str) -> bool:
    """Whether it is like "half" or "a hundred and five", where no number opens the amount."""
    amount = AMOUNT.search(answer)
    if not amount or len(answer.split()) > 6 or re.search(r"\d", answer):
        return False
    return not IN_WORDS.search(answer[: amount.start()])


def is_denied(text: str, at: int) -> bool:
    """Whether the number at this place is said not to be the one."""
    before = text[max(0, at - _NEAR) : at]
    return bool(re.search(rf"(?i){_DENIAL} [*{CURRENCIES}]*\Z", before))


def with_currency(number: str, text: str) -> str:
    """The number where the text has it last, with the sign before it and the word after it."""
    sign = rf"(?!\$[^$\n]{{0,{_NEAR}}}\S\$(?!\d))[{CURRENCIES}] ?"  # no $ that opens LaTeX
    word = r"[}$*]* ?(?:\\text\{ ?)?(?:[€¢]|[^\W\d]*)"
    amounts = re.findall(rf"(?:{sign})?(?<![\d.]){re.escape(number)}(?!\d){word}", text[-20_000:])
    return amounts[-1] if amounts else number


def currencies_differ(text: str, other: str) -> bool:
    ours, theirs = (
        {name for name, pattern in _MONEY.items() if re.search(pattern, side, re.IGNORECASE)}
        for side in (text, other)
    )
    return bool(ours and theirs and not ours & theirs)
