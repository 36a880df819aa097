"""The log-probabilities of many short continuations, with the text that they share read once."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.stats import token_stats
from stepdiv.core.scoring.split_model import SplitModel
from stepdiv.core.scoring.tree_attention import Ids, Tree, as_trees, inputs_of, takes_a_tree


class Continuation(NamedTuple):
    source: Ids
    """The encoder's input, if the model has one."""
    ids: Ids
    scored: int
    """How many of the last `ids` are the continuation."""


def _batches(rows: list[Tree], tokens: int) -> Iterator[list[Tree]]:
    rows = sorted(rows, key=lambda row: -len(row.source) - len(row.ids))
    start = 0
    while start < len(rows):
        count = max(1, tokens // (len(rows[start].source) + len(rows[start].ids)))
        yield rows[start : start + count]
        start += count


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
    trees = as_trees(
        [(each.source, each.ids[:-1]) for each in continuations],
        takes_a_tree(model, DynamicCache(config=model.config)),
    )
    owners: list[int] = []
    found: list[Any] = []
    for rows in _batches(trees, 1 if processed else batch_tokens):
        inputs = inputs_of(model, rows)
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
