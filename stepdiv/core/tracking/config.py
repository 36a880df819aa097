"""A tracker's options, checked, and the lookup tables that follow from them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepdiv.core.ops import checks, dispatch
from stepdiv.core.ops.layout import MEASURES, STATS
from stepdiv.core.ops.state import Tables
from stepdiv.core.tracking.automaton import automaton_of
from stepdiv.core.tracking.classes import TokenClasses, parse_classes
from stepdiv.core.tracking.extra_divergences import ExtraDivergences, parse_extra_divergences
from stepdiv.core.tracking.extra_stats import ExtraStats, parse_extra_stats
from stepdiv.core.tracking.log import record_type
from stepdiv.core.tracking.rules import Given, Steps, parse_rule, parse_span, rule_settings
from stepdiv.core.tracking.thinking import parse_thinking
from stepdiv.core.tracking.vocabulary import template_of, vocabulary_of

EndIds = int | Iterable[int] | None

SFC_MEMORY_MB = 2000


def fitted(values: NDArray[Any], width: int) -> NDArray[Any]:
    """A table by token, cut or padded with zeros to the width of the logits."""
    return np.pad(values[:width], (0, max(0, width - len(values))))


def parse_end_ids(ids: Any, tokenizer: Any) -> list[int]:
    ids = tokenizer.eos_token_id if ids is None else ids
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    listed = [] if ids is None else ids if isinstance(ids, Iterable) else [ids]
    return sorted({checks.whole_number(i, "eos_token_id") for i in listed})


class TrackerConfig:
    """
    The arguments are those of `Tracker`.

    Attributes:
        stats: The names of a token's statistics: the built-in ones, and then the user's.
        measures: The same for the divergences between steps.
        record: The numpy type of a token's record.
        sums: How many distributions a step has: that of all its tokens, and one for each class.
        divergence_names: The columns of CSD and SFC: each measure, for each of those distributions.
        pair_bytes: What their values take for one pair of steps.
        settings: What each trace gets a copy of.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        steps: Steps,
        sfc: bool,
        confidence_k: int,
        eos_token_id: EndIds,
        temperature: float,
        token_classes: TokenClasses,
        exclude: Sequence[str] | None,
        thinking: Sequence[str] | None,
        extra_stats: ExtraStats | None,
        extra_divergences: ExtraDivergences | None,
        width: int | None,
        sfc_memory_mb: float,
        max_rows: int,
        backend: str,
    ) -> None:
        dispatch.check_backend_name(backend)
        if not sfc_memory_mb >= 0:
            raise ValueError(f"sfc_memory_mb must be at least 0, got {sfc_memory_mb}")
        self.backend, self.sfc, self.sfc_memory_mb = backend, bool(sfc), sfc_memory_mb
        self.width = None if width is None else checks.whole_number(width, "width", least=1)
        self.max_rows = checks.whole_number(max_rows, "max_rows")
        self.scale = checks.inverse_temperature(temperature)
        self.k = checks.whole_number(confidence_k, "confidence_k")
        self.extra_stats = parse_extra_stats(extra_stats)
        self.stats = [name for name in STATS if self.k or name != "top_k_confidence"]
        self.stats += self.extra_stats
        self.extra_divergences = parse_extra_divergences(extra_divergences)
        self.measures = [*MEASURES, *self.extra_divergences]
        self.record = record_type(self.extra_stats)

        given = isinstance(steps, str) and steps == Given.setting
        self.rule, span = Given() if given else parse_rule(steps), parse_span(exclude)
        self.tokenizer, self.vocabulary = tokenizer, vocabulary_of(tokenizer)
        self.thinking = parse_thinking(thinking, self.vocabulary, template_of(tokenizer))
        self._automaton = automaton_of(self.rule, span, self.thinking, self.vocabulary)
        self.classes = parse_classes(token_classes, self.vocabulary)
        self.sums = 1 + len(self.classes)
        prefixes = ["", *(f"{each.name}/" for each in self.classes)]
        self.divergence_names = [prefix + name for prefix in prefixes for name in self.measures]
        self.pair_bytes = 4 * len(self.divergence_names)
        self.end_ids = parse_end_ids(eos_token_id, tokenizer)
        self.settings: dict[str, Any] = {
            "model": None,
            "tokenizer": tokenizer.name_or_path or None,
            **rule_settings(self.rule.setting),
            "exclude": list(span.markers) or None,
            "temperature": float(temperature),
            "logits": "given",
            "confidence_k": self.k,
            "token_classes": {each.name: each.setting for each in self.classes},
        }
        if self.extra_stats:
            self.settings["extra_stats"] = list(self.extra_stats)

    def tables(self, width: int, device: torch.device) -> Tables:
        kinds = 2 * fitted(self._automaton.kinds, width)
        kinds[[i for i in self.end_ids if i < width]] += 1
        least = min(width, len(self.vocabulary.pieces))
        weights = [np.ones(width, np.float32)]
        for name, _, values in self.classes:
            if len(values) < least:
                raise ValueError(
                    f"token class {name!r} has {len(values)} weights, and there are {least} tokens"
                )
            weights.append(fitted(values, width))
        arrays = (kinds, self._automaton.moves, np.stack(weights))
        return Tables(*(checks.moved(torch.from_numpy(array), device) for array in arrays))
