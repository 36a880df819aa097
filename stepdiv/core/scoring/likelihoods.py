"""The log-probabilities of many short continuations, with the text that they share read once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.stats import token_stats
from stepdiv.core.scoring.split_model import SplitModel
from stepdiv.core.scoring.teacher_forcing import model_inputs
from stepdiv.core.scoring.tree_attention import takes_a_tree, tree_inputs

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
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each continuation, by its number, where in the row its inputs lie."""


def shared_length(sequences: Sequence[Ids] | Sequence[str]) -> int:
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
        row.paths[number], before = path, ids
    return rows


def _batches(rows: list[_Row], tokens: int) -> Iterator[list[_Row]]:
    rows = sorted(rows, key=lambda row: -len(row.source) - len(row.ids))
    start = 0
    while start < len(rows):
        count = max(1, tokens // (len(rows[start].source) + len(rows[start].ids)))
        yield rows[start : start + count]
        start += count


def _inputs(model: Any, rows: list[_Row]) -> dict[str, Any]:
    ids, paths = [row.ids for row in rows], [list(row.paths.values()) for row in rows]
    if any(len(own[-1]) < len(row) for own, row in zip(paths, ids, strict=True)):
        return tree_inputs(model, ids, paths)
    return model_inputs(model, [row.source for row in rows], ids)


def _with_images(processed: Mapping[str, Tensor], ids: Tensor) -> dict[str, Any]:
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
) -> NDArray[np.float64]:
    """
    One for each continuation. Only these numbers leave the model's device.

    `processed` is what a processor made of the one prompt, with images, that they all continue.
    """
    from transformers import DynamicCache

    split = SplitModel(model)
    trees = takes_a_tree(model, DynamicCache(config=model.config))
    owners: list[int] = []
    found: list[Any] = []
    for rows in _batches(_rows(continuations, trees), 1 if processed else batch_tokens):
        inputs = _inputs(model, rows)
        inputs = _with_images(processed, inputs["input_ids"]) if processed else inputs
        states = split.body(**inputs, use_cache=False).final
        picks: list[tuple[int, int, int]] = []
        for r, row in enumerate(rows):
            for number, path in row.paths.items():
                _, ids, scored = continuations[number]
                picks += zip([r] * scored, path[-scored:], ids[-scored:], strict=True)
                owners += [number] * scored
        in_row, place, token = torch.tensor(picks, device=states.device).T
        for chunk, logits in split.logits(states[in_row, place]):
            found.append(token_stats(logits, token[chunk]).logprob)
    return np.bincount(owners, torch.cat(found).cpu().numpy()).astype(np.float64)
