"""A tracker's options, checked, and the lookup tables that follow from them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepdiv.core.ops import checks
from stepdiv.core.ops.state import Tables
from stepdiv.core.tracking.automaton import automaton_of
from stepdiv.core.tracking.classes import TokenClasses, parse_classes
from stepdiv.core.tracking.rules import Steps, parse_rule, parse_span
from stepdiv.core.tracking.vocabulary import vocabulary_of

EndIds = int | Iterable[int] | None


def fitted(values: NDArray[Any], width: int) -> NDArray[Any]:
    """A table by token, cut or padded with zeros to the width of the logits."""
    return np.pad(values[:width], (0, max(0, width - len(values))))


def _end_ids(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    listed = [] if ids is None else ids if isinstance(ids, Iterable) else [ids]
    return sorted({checks.whole_number(i, "eos_token_id") for i in listed})


class TrackerConfig:
    def __init__(
        self,
        tokenizer: Any,
        steps: Steps,
        classes: TokenClasses,
        exclude: Sequence[str] | None,
        eos_token_id: EndIds,
        temperature: float,
        confidence_k: int,
    ) -> None:
        self.scale = checks.inverse_temperature(temperature)
        self.k = checks.whole_number(confidence_k, "confidence_k")
        rule, span = parse_rule(steps), parse_span(exclude)
        self.tokenizer, self.vocabulary = tokenizer, vocabulary_of(tokenizer)
        self.rule = automaton_of(rule, span, self.vocabulary)
        self.classes = parse_classes(classes, self.vocabulary)
        self.sums = 1 + len(self.classes)
        """How many distributions a step has: that of all its tokens, and one for each class."""
        self.end_ids = _end_ids(tokenizer.eos_token_id if eos_token_id is None else eos_token_id)
        self.settings: dict[str, Any] = {
            "model": None,
            "tokenizer": tokenizer.name_or_path or None,
            "steps": rule.setting,
            "exclude": list(span.markers) or None,
            "temperature": float(temperature),
            "logits": "given",
            "confidence_k": self.k,
            "token_classes": {each.name: each.setting for each in self.classes},
        }

    def tables(self, width: int, device: torch.device) -> Tables:
        kinds = 2 * fitted(self.rule.kinds, width)
        kinds[[i for i in self.end_ids if i < width]] += 1
        least = min(width, len(self.vocabulary.pieces))
        weights = [np.ones(width, np.float32)]
        for name, _, values in self.classes:
            if len(values) < least:
                raise ValueError(
                    f"token class {name!r} has {len(values)} weights, and there are {least} tokens"
                )
            weights.append(fitted(values, width))
        arrays = (kinds, self.rule.moves, np.stack(weights))
        return Tables(*(checks.moved(torch.from_numpy(array), device) for array in arrays))
