"""Builds a trace on the host from a sequence's records and divergences."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.answers.markers import find_thinking
from stepdiv.core.trace.trace import Columns, Trace
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.distributions import Table
from stepdiv.core.tracking.framing import framing_of
from stepdiv.core.tracking.log import Records
from stepdiv.core.tracking.thinking import left_open, mark_thinking, says_something
from stepdiv.core.tracking.vocabulary import text_of, token_texts


class RawTrace(NamedTuple):
    """All that a sequence leaves the device with. `sfc` is None if it was not computed."""

    records: Records
    csd: Table
    sfc: Table | None

    @classmethod
    def empty(cls, config: TrackerConfig) -> Self:
        return cls.unpacked([b"", b"", b""], config)

    def packed(self) -> list[bytes | None]:
        return [None if array is None else array.tobytes() for array in self]

    @classmethod
    def unpacked(cls, packed: Sequence[Any], config: TrackerConfig) -> Self:
        def table(data: bytes) -> Table:
            return np.frombuffer(data, np.float32).reshape(-1, config.sums, len(config.measures))

        records, csd, sfc = packed
        whole_sfc = None if sfc is None else table(sfc)
        return cls(np.frombuffer(records, config.record), table(csd), whole_sfc)


def included_of(records: Records) -> NDArray[np.bool_]:
    return records["stamp"] % 2 == 1


def stat_columns(records: Records, config: TrackerConfig) -> Columns:
    """Each statistic of each token. Those of a broken row are NaN, the user's too."""
    broken = np.isnan(records["entropy"])
    return {name: np.where(broken, np.float32("nan"), records[name]) for name in config.stats}


def last_step_joins(records: Records, config: TrackerConfig, goes_on: bool = False) -> bool:
    """Whether the last step has no letter or digit, follows another, and was not given."""
    start = int(np.searchsorted(records["step"], records["step"][-1]))
    if start == 0 or records["new_step"][start]:
        return False
    last = records["token"][start:][included_of(records[start:])]
    said = "".join(map(config.vocabulary.piece, last))
    return not says_something(said, config.thinking.forms, goes_on)


def final_steps(records: Records, config: TrackerConfig) -> int:
    """How many of an open sequence's steps no later token can join."""
    return int(records["step"][-1]) - last_step_joins(records, config, goes_on=True)


def step_means(values: NDArray[Any], weights: NDArray[Any], step: NDArray[Any]) -> NDArray[Any]:
    """The weighted mean in each step; NaN for a step with no weight."""
    weighted = np.where(weights > 0, values, 0).astype(np.float64) * weights
    with np.errstate(invalid="ignore"):
        return (np.bincount(step, weighted) / np.bincount(step, weights)).astype(np.float32)


def text_columns(
    texts: list[str], step: NDArray[np.int64], included: NDArray[np.bool_]
) -> tuple[Columns, Columns]:
    """The columns of a trace's tokens and steps that hold no statistic."""
    sizes, lengths = np.fromiter(map(len, texts), np.int64, len(texts)), np.bincount(step)
    starts = lengths.cumsum() - lengths
    pairs = zip(starts.tolist(), lengths.tolist(), strict=True)
    steps = {"text": ["".join(texts[a : a + n]) for a, n in pairs], "start": starts}
    return (
        {"text": texts, "step": step, "included": included, "offset": sizes.cumsum() - sizes},
        steps | {"length": lengths, "turn": np.zeros(len(lengths), np.int64)},
    )


def _divergence_columns(values: Table, config: TrackerConfig) -> Columns:
    names = config.divergence_names
    return {name: x.copy() for name, x in zip(names, values.reshape(-1, len(names)).T, strict=True)}


def assemble(config: TrackerConfig, raw: RawTrace, prompt: Any) -> Trace:
    (records, csd, sfc), vocabulary, forms = raw, config.vocabulary, config.thinking.forms
    prompt_ids = np.array(prompt, np.int64)
    ids, included = records["token"].astype(np.int64), included_of(records)
    step = np.minimum(records["step"], len(csd)).astype(np.int64)
    texts = token_texts(config.tokenizer, vocabulary, ids.tolist())
    names = config.stats
    tokens, steps = text_columns(texts, step, included)
    tokens |= stat_columns(records, config)
    steps |= {name: step_means(tokens[name], included, step) for name in names}
    for label, _, table in config.classes:
        prefix = f"{label}/"
        weights = table.take(ids, mode="clip") * (included & (ids < len(table)))
        tokens[prefix + "weight"] = weights
        steps[prefix + "weight"] = np.bincount(step, weights).astype(np.float32)
        steps |= {prefix + name: step_means(tokens[name], weights, step) for name in names}

    ended = len(ids) > 0 and included[-1] and ids[-1] in config.end_ids
    whole_sfc = np.full_like(csd, np.nan) if sfc is None else sfc
    trace = Trace(
        text="".join(texts),
        token_ids=ids,
        prompt=text_of(config.tokenizer, vocabulary, prompt_ids.tolist()),
        prompt_ids=prompt_ids,
        tokens=tokens,
        steps=steps,
        csd=_divergence_columns(csd, config),
        sfc=_divergence_columns(whole_sfc, config) if config.sfc else {},
        sfc_missing=config.sfc and sfc is None,
        settings=copy.deepcopy(config.settings)
        | framing_of(config.tokenizer, vocabulary, prompt_ids.tolist()),
    )
    spelled = vocabulary.spell_out(ids.tolist(), texts)
    opened = bool(left_open(prompt_ids.tolist(), vocabulary, forms))
    mark_thinking(trace, spelled, find_thinking("".join(spelled), forms, opened))
    trace.end("stop" if ended else "length")
    return trace
