"""The log-probabilities of many short continuations, with the text that they share read once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdiv.core.ops.stats import token_stats
from stepdiv.core.scoring.branches import attention_mask, takes_a_tree
from stepdiv.core.scoring.forward import SplitModel
from stepdiv.core.scoring.teacher_forcing import LOGITS_AT_ONCE, padded

Ids = tuple[int, ...]

_LARGEST_TREE = 8192  # tokens; its mask has the square of this


class Continuation(NamedTuple):
    source: Ids
    """The encoder's input, if the model has one."""
    ids: Ids
    scored: int
    """How many of the last `ids` are the continuation."""


@dataclass
class _Row:
    """Sequences that begin alike, as a tree whose tokens are listed depth first."""

    source: Ids
    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each continuation, by its number, where in the row its inputs lie."""

    @property
    def branches(self) -> bool:
        return self.depths[-1] != len(self.ids) - 1


def shared_length(sequences: Sequence[Ids]) -> int:
    first, last = min(sequences), max(sequences)
    return next((i for i, token in enumerate(first) if token != last[i]), len(first))


def _rows(continuations: Sequence[Continuation], trees: bool) -> list[_Row]:
    rows: list[_Row] = []
    before: Ids = ()
    path: list[int] = []
    keys = [(each.source, each.ids[:-1]) for each in continuations]
    for number in sorted(range(len(keys)), key=keys.__getitem__):
        source, ids = keys[number]
        row = rows[-1] if rows and rows[-1].source == source else None
        shared = shared_length([before, ids]) if row else 0
        size = len(row.ids if row else ()) + len(ids) - shared
        # A branch saves its shared tokens, and costs attention over the whole row.
        pays = 2 * shared > len(ids) and size <= min(max(1024, 3 * len(ids)), _LARGEST_TREE)
        if row is None or not (size == len(ids) or (trees and pays)):
            rows.append(row := _Row(source))
            shared = 0
        path = [*path[:shared], *range(len(row.ids), len(row.ids) + len(ids) - shared)]
        row.ids += ids[shared:]
        row.depths += range(shared, len(ids))
        row.paths[number], before = path, ids
    return rows


def _batches(rows: list[_Row], tokens: int) -> Iterator[list[_Row]]:
    rows = sorted(rows, key=lambda row: -len(row.source) - len(row.ids))
    start = 0
    while start < len(rows):
        count = max(1, tokens // (len(rows[start].source) + len(rows[start].ids)))
        yield rows[start : start + count]
        start += count


def _inputs(model: Any, rows: list[_Row]) -> dict[str, Tensor]:
    ids = padded([row.ids for row in rows], 0, model.device)
    if model.config.is_encoder_decoder:
        return {
            "input_ids": padded([row.source for row in rows], 0, model.device),
            "attention_mask": padded([[1] * len(row.source) for row in rows], 0, model.device),
            "decoder_input_ids": ids,
        }
    if not any(row.branches for row in rows):
        return {"input_ids": ids}
    seen = torch.eye(ids.shape[1], dtype=torch.bool).repeat(len(rows), 1, 1)
    for own, row in zip(seen, rows, strict=True):
        listed = 0
        for path in row.paths.values():
            own[listed : path[-1] + 1, path] = True
            listed = path[-1] + 1
    return {
        "input_ids": ids,
        "attention_mask": attention_mask(seen.to(model.device).tril(), model.dtype),
        "position_ids": padded([row.depths for row in rows], 0, model.device),
    }


def _with_images(processed: Mapping[str, Tensor], ids: Tensor) -> dict[str, Tensor]:
    """A processor's inputs, with those that run along the tokens made as long as `ids`."""
    shape = processed["input_ids"].shape
    along = torch.arange(ids.shape[1], device=ids.device).clamp(max=shape[1] - 1)
    inputs = {name: x[:, along] if x.shape == shape else x for name, x in processed.items()}
    return inputs | {"input_ids": ids}


def log_likelihoods(
    model: Any,
    continuations: Sequence[Continuation],
    batch_tokens: int,
    processed: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """
    For each continuation, in float64 on the CPU. Only these numbers leave the model's device.

    `processed` is what a processor made of the one prompt, with images, that they all continue.
    """
    from transformers import DynamicCache

    split = SplitModel(model)
    text_only = model.config.get_text_config() is model.config
    trees = text_only and takes_a_tree(model, DynamicCache(config=model.config))
    owners: list[int] = []
    found: list[Any] = [torch.zeros(0, device=model.device)]
    for rows in _batches(_rows(continuations, trees), 1 if processed else batch_tokens):
        inputs = _inputs(model, rows)
        inputs = _with_images(processed, inputs["input_ids"]) if processed else inputs
        states, _ = split.body(**inputs, use_cache=False)
        picks: list[tuple[int, int, int]] = []
        for r, row in enumerate(rows):
            for number, path in row.paths.items():
                _, ids, scored = continuations[number]
                picks += zip([r] * scored, path[-scored:], ids[-scored:], strict=True)
                owners += [number] * scored
        at_once = max(1, LOGITS_AT_ONCE // split.width)
        for some in torch.tensor(picks, device=states.device).split(at_once):
            found.append(
                token_stats(split.head(states[some[:, 0], some[:, 1]]), some[:, 2]).logprob
            )
    sums = torch.zeros(len(continuations), dtype=torch.float64)
    return sums.index_add(
        0, torch.tensor(owners, dtype=torch.int64), torch.cat(found).cpu().double()
    )
