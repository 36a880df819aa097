"""A trace's tokens as the pieces that a reader sees, for shading."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stepdiv.core.trace import departures
from stepdiv.core.trace.display import shading, spelled_out

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Trace

_WHITESPACE = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})


class Pieces(NamedTuple):
    """Columns with a row for each piece: one token, or all those that share a character."""

    text: list[str]
    """Empty for a special token."""
    step: list[int]
    tokens: list[int]
    shade: list[float]
    """The highest value of `measure` among the piece's tokens."""
    logprob: list[float]
    """The sum over them."""
    included: list[bool]
    measure: str
    """What they are shaded by, in words."""
    others: dict[int, str]
    """By piece, the other model's likeliest token, where that is not the first model's."""

    def instead(self, piece: int) -> str | None:
        """What the other model would have written, on one line, unless the text has just that."""
        other = self.others.get(piece)
        if other is None or other == self.text[piece]:
            return None
        return other.translate(_WHITESPACE)


def _starts(texts: list[str]) -> list[int]:
    """The tokens before which the text can be cut without parting what is drawn as one."""
    whole = "".join(texts)
    if whole.isascii():
        return list(range(len(texts)))
    import regex  # which the rest of the core does without

    cuts = {match.start() for match in regex.finditer(r"\X", whole)} | {len(whole)}
    starts = [0]
    for i, at in enumerate(itertools.accumulate(map(len, texts[:-1])), 1):
        # The first bytes of a character have no text: it goes to the token that completes it.
        unfinished = not texts[i - 1] and not whole[at : at + 1].isascii()
        if at in cuts and not unfinished:
            starts.append(i)
    return starts


def _others(trace: "Trace", starts: list[int]) -> dict[int, str]:
    """Of a piece's tokens, the first at which the models part."""
    if not departures.is_compared(trace):
        return {}
    places = np.flatnonzero(departures.other_top(trace, np.arange(trace.n_tokens)))
    pieces, firsts = np.unique(np.searchsorted(starts, places, "right") - 1, return_index=True)
    others = (trace.tokens[departures.OTHER_TOKEN][at] for at in places[firsts])
    return dict(zip(pieces.tolist(), map(spelled_out, others), strict=True))


def pieces_of(trace: "Trace") -> Pieces:
    tokens = trace.tokens
    texts = tokens.get("text", [])
    measure, values = shading(trace, tokens)
    if not len(texts):
        return Pieces([], [], [], [], [], [], measure, {})
    starts = _starts(texts)
    bounds = [*starts, len(texts)]
    return Pieces(
        [spelled_out("".join(texts[a:b])) for a, b in itertools.pairwise(bounds)],
        tokens["step"][starts].tolist(),
        np.diff(bounds).tolist(),
        np.maximum.reduceat(values, starts).tolist(),
        np.add.reduceat(tokens["logprob"], starts).tolist(),
        np.logical_or.reduceat(tokens["included"], starts).tolist(),
        measure,
        _others(trace, starts),
    )
