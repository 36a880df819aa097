"""Lays a reply's tokens along its text, which they may overrun, leave out or garble."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from stepdiv.hosts.spelling import Spelling

UNKNOWN = -1
"""In place of a token, for text that has none."""

_LOST = "\ufffd"
_PROBE = 24  # the characters of tokens by which their place is found again
_NEAR = 16  # how far one token alone is looked for
_FAR_SEARCHES = 1000  # those that may fail, so that the time stays linear
_LIKE_A_TOKEN = re.compile(r" ?(?:\d{1,3}|[^\W\d]{1,12}|\S)|\s+?(?= \S|\S|\Z)")


class Aligned(NamedTuple):
    """Columns with a row for each token of the trace."""

    texts: list[str]
    sources: list[int]
    """Which of the reply's tokens it is, or `UNKNOWN`."""

    def add(self, text: str, source: int) -> None:
        self.texts.append(text)
        self.sources.append(source)

    def add_unknown(self, text: str) -> None:
        """It is cut up roughly as a tokenizer would, so that it has its weight and its steps."""
        for piece in _LIKE_A_TOKEN.findall(text):
            self.add(piece, UNKNOWN)


def _is_garbled(token: str) -> bool:
    """Servers write a part of a character as nothing, or as U+FFFD."""
    return not token or _LOST in token


def skeleton(text: str) -> str:
    """Its visible ASCII characters, which no server garbles."""
    return "".join(text.encode("ascii", "ignore").decode().split())


def _probe(texts: Sequence[str], start: int) -> str:
    probe = ""
    for token in texts[start : start + _PROBE]:
        if _is_garbled(token) or len(probe) >= _PROBE:
            break
        probe += token
    return probe


def _fill(rows: Aligned, gap: str, unplaced: Sequence[int], spelling: Spelling, cut: int) -> None:
    """Add the text between two placed tokens. The special tokens between them stand at `cut`."""
    texts = spelling.texts
    written = [i for i in unplaced if texts[i] == spelling.spelled[i]]  # and not special
    joined, shares = "".join(texts[i] for i in written), dict[int, str]()
    foreign = len(gap) - len(gap.encode("ascii", "ignore"))
    if 0 < foreign <= 2 * len(written) + len(joined) and skeleton(gap) == skeleton(joined):
        lead = re.split(r"[^\0-\x7f]", gap, maxsplit=1)[0] if written[1:] else ""
        shares = dict.fromkeys(written, "") | {written[0]: lead, written[-1]: gap[len(lead) :]}
    elif gap.strip() and len(written) == 1 and gap in joined:
        shares = {written[0]: gap}
    else:
        rows.add_unknown(gap[:cut])
    for i in unplaced:
        if i in shares or not texts[i]:
            rows.add(shares.get(i, ""), i)
    if not shares:
        rows.add_unknown(gap[cut:])


def align(spelling: Spelling, text: str, answer_start: int = 0) -> Aligned:
    """
    The rows' texts join to `text`. A token that is no part of it is left out, unless special.

    Text from `answer_start` on is never put before the special token that ends the thinking.
    """
    texts, whole = spelling.texts, "".join(spelling.texts)
    if whole == text:
        return Aligned(list(texts), list(range(len(texts))))
    rows, unplaced, at, misses, first = Aligned([], []), list[int](), 0, 0, 0
    if not answer_start and text.endswith(whole) and not text.startswith(whole):
        rows.add_unknown(text[: (at := len(text) - len(whole))])
    elif whole.endswith(text) and not whole.lstrip().startswith(text.strip()):
        ends = accumulate(map(len, texts))
        first = sum(end <= len(whole) - len(text) for end in ends)
    spaceless = " " not in whole and len(texts) > 2  # as when each is decoded by itself
    left = len(whole) - whole.count(_LOST)

    def fill(start: int, end: int) -> None:
        cut = answer_start if answer_start and start <= answer_start else end
        _fill(rows, text[start:end], unplaced, spelling, cut - start)

    for i, token in enumerate(texts):
        slack, left = max(0, len(text) - at - left), left - len(token) + token.count(_LOST)
        if at == len(text) and token.strip():  # it has run past a stop string
            break
        start = at + bool(unplaced and _LOST in texts[unplaced[-1]])
        if i < first or not token:
            place = -1
        elif text.startswith(token, start):
            place = start
        elif _is_garbled(token) or at == len(text):
            place = -1
        elif token.startswith(rest := text[at : at + len(token)]):  # the text ends inside it
            place, token = at, rest
        elif token.strip() and text.startswith(token.lstrip(), at):
            place, token = at, token.lstrip()
        elif spaceless and text.startswith(f" {token}", at):
            place, token = at, f" {token}"
        elif (following := _probe(texts, i + 1)) and text.startswith(following, at):
            place = -1
        else:
            reach = 4 * _NEAR + (slack + 4 * len(unplaced) if misses < _FAR_SEARCHES else 0)
            place = text.find(probe := _probe(texts, i), start, at + reach + len(probe))
            if place < 0:
                misses += 1
                place = text.find(token, start, at + _NEAR + len(token)) if token.strip() else -1
        if place < 0:
            unplaced.append(i)
            continue
        if unplaced or place > at:
            fill(at, place)
        rows.add(token, i)
        at, unplaced = place + len(token), []
    fill(at, len(text))
    return rows
