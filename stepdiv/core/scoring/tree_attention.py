"""Tree attention: sequences that begin alike share a row, and each token sees only its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stepdiv.core.scoring.offloading import input_device
from stepdiv.core.scoring.split_model import rope_switch
from stepdiv.core.scoring.teacher_forcing import Rows, model_inputs, padded

Ids = tuple[int, ...]

_LARGEST_TREE = 8192  # tokens; its mask has the square of this


@dataclass
class Tree:
    """Sequences that begin alike, in one row whose tokens are listed depth first."""

    source: Ids
    """The encoder's input, if the model has one."""
    ids: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each sequence, by its number, where in the row its tokens lie."""


def shared_length(sequences: Sequence[Ids] | Sequence[str]) -> int:
    first, last = min(sequences), max(sequences)
    return next((i for i, token in enumerate(first) if token != last[i]), len(first))


def as_trees(sequences: Sequence[tuple[Ids, Ids]], branching: bool) -> list[Tree]:
    """Each is a source and its tokens. Without branching, one shares a row only as its start."""
    trees: list[Tree] = []
    before: Ids = ()
    path: list[int] = []
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        source, ids = sequences[number]
        tree = trees[-1] if trees and trees[-1].source == source else None
        shared = shared_length([before, ids]) if tree else 0
        size = len(tree.ids if tree else ()) + len(ids) - shared
        # A branch saves its shared tokens, and costs attention over the whole row.
        pays = 4 * shared > len(ids) and size <= min(max(1024, 3 * len(ids)), _LARGEST_TREE)
        if tree is None or not (size == len(ids) or (branching and pays)):
            trees.append(tree := Tree(source))
            shared = 0
        path = [*path[:shared], *range(len(tree.ids), len(tree.ids) + len(ids) - shared)]
        tree.ids += ids[shared:]
        tree.paths[number], before = path, ids
    return trees


def takes_a_tree(model: Any, cache: Any) -> bool:
    """Whether every layer attends to all earlier tokens, through a mask that we can write."""
    config = model.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)
    return (
        not model.config.is_encoder_decoder
        and config is model.config
        and rope_switch(model) is None
        and not getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        and config._attn_implementation in ("sdpa", "eager")
        and {type(layer).__name__ for layer in getattr(cache, "layers", ())} == {"DynamicLayer"}
        # transformers 4 makes such a cache for recurrent and convolutional layers too.
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and not getattr(model, "_is_stateful", False)
        # ALiBi and local attention take distances from the place in the cache.
        and (bool(rotary) or config.model_type == "gpt2")
        and not getattr(config, "alibi", False)
    )


def tree_inputs(
    model: Any, rows: Rows, paths: Sequence[Iterable[Sequence[int]]], cached: int = 0
) -> dict[str, Any]:
    """
    Args:
        model: One that `takes_a_tree`.
        rows: The tokens of each tree, depth first.
        paths: For each row, in that order, the places of each sequence's tokens.
        cached: How many places, from the first, are in the model's cache and not in `rows`.
    """
    ids = padded(rows, 0, input_device(model))
    itself = torch.arange(cached + ids.shape[1]) == cached + torch.arange(ids.shape[1])[:, None]
    seen = itself.repeat(len(rows), 1, 1)
    for own, sequences in zip(seen, paths, strict=True):
        done = 0
        for path in sequences:
            own[done : path[-1] + 1 - cached, path] = True
            done = path[-1] + 1 - cached
    seen = seen.to(ids.device).tril(cached)
    mask = torch.zeros_like(seen, dtype=model.dtype).masked_fill(
        ~seen, torch.finfo(model.dtype).min
    )
    return {"input_ids": ids, "attention_mask": mask[:, None], "position_ids": seen.sum(-1) - 1}


def inputs_of(model: Any, trees: Sequence[Tree]) -> dict[str, Any]:
    """A mask is written only if some tree has a branch."""
    ids, paths = [tree.ids for tree in trees], [list(tree.paths.values()) for tree in trees]
    if any(len(own[-1]) < len(row) for own, row in zip(paths, ids, strict=True)):
        return tree_inputs(model, ids, paths)
    return model_inputs(model, [tree.source for tree in trees], ids)
