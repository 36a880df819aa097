"""Follows stop strings on the device, for a host that goes on decoding past them."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.tracking.config import fitted
from stepdiv.core.tracking.rules import bytewise
from stepdiv.core.tracking.vocabulary import vocabulary_of

START, STOPPED = 0, 1
"""The other states are the beginnings of stop strings that the text so far may end with."""

_OTHER = "§"  # no pattern holds it: their bytes are ASCII or surrogate escapes


def _moves(patterns: tuple[str, ...], shapes: list[str]) -> NDArray[Any]:
    """[armed, kinds, states]. A stop string that is completed while not armed is passed over."""
    beginnings = sorted({pattern[:end] for pattern in patterns for end in range(1, len(pattern))})
    number = {"": START} | {seen: state for state, seen in enumerate(beginnings, STOPPED + 1)}
    moves = np.full((2, len(shapes), len(number) + 1), STOPPED, np.int32)
    for seen, state in number.items():
        for kind, shape in enumerate(shapes):
            text = rest = seen + shape
            while rest not in number:
                rest = rest[1:]
            completes = any(p in text[max(0, len(seen) + 1 - len(p)) :] for p in patterns)
            moves[:, kind, state] = number[rest], STOPPED if completes else number[rest]
    return moves


class StopStrings:
    def __init__(
        self,
        tokenizer: Any,
        width: int,
        device: torch.device,
        strings: tuple[str, ...],
        skip_special_tokens: bool,
    ) -> None:
        vocabulary, patterns = vocabulary_of(tokenizer), tuple(map(bytewise, strings))
        others = re.compile(f"[^{re.escape(''.join(patterns))}]+")
        texts = vocabulary.pieces if skip_special_tokens else vocabulary.with_special_tokens()
        shapes = {"": 0}
        kinds = [shapes.setdefault(others.sub(_OTHER, bytewise(t)), len(shapes)) for t in texts]
        arrays = fitted(np.array(kinds, np.int32), width), _moves(patterns, list(shapes))
        self._kinds, self._moves = (checks.moved(torch.from_numpy(a), device) for a in arrays)

    def after(self, states: Tensor, tokens: Tensor, armed: Tensor) -> Tensor:
        return self._moves[armed, self._kinds[tokens], states]
