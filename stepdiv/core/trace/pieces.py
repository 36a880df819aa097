"""A trace's tokens as the pieces that a reader sees, for shading."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stepdiv.core.trace.display import spelled_out, uncertainty

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Trace


class Pieces(NamedTuple):
    """Columns with a row for each piece: one token, or all those that share a character."""

    text: list[str]
    """Empty for a special token."""
    step: list[int]
    tokens: list[int]
    entropy: list[float]
    """The highest `uncertainty` among the piece's tokens."""
    logprob: list[float]
    """The sum over them."""
    included: list[bool]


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


def pieces_of(trace: "Trace") -> Pieces:
    tokens = trace.tokens
    texts = tokens.get("text", [])
    if not len(texts):
        return Pieces([], [], [], [], [], [])
    starts = _starts(texts)
    bounds = [*starts, len(texts)]
    return Pieces(
        [spelled_out("".join(texts[a:b])) for a, b in itertools.pairwise(bounds)],
        tokens["step"][starts].tolist(),
        np.diff(bounds).tolist(),
        np.maximum.reduceat(uncertainty(tokens)[1], starts).tolist(),
        np.add.reduceat(tokens["logprob"], starts).tolist(),
        np.logical_or.reduceat(tokens["included"], starts).tolist(),
    )
