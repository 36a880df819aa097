"""Reads what a model would say if a few tokens were appended partway through its response."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.scoring.forward import SplitModel
from stepdiv.core.scoring.teacher_forcing import model_inputs, padded
from stepdiv.core.trace.trace import Trace

_BRANCHES_AT_ONCE = 32


class Branch(NamedTuple):
    after: int
    """How many of the response's tokens come before it."""
    ids: list[int]


def takes_a_tree(model: Any, cache: Any) -> bool:
    """Whether every layer attends to all earlier tokens, through a mask that we can write."""
    config = model.config.get_text_config()
    return (
        not model.config.is_encoder_decoder
        and config._attn_implementation in ("sdpa", "eager")
        and {type(layer).__name__ for layer in getattr(cache, "layers", ())} == {"DynamicLayer"}
        # ALiBi and local attention take distances from the place in the cache.
        and (getattr(config, "rope_parameters", None) is not None or config.model_type == "gpt2")
        and not getattr(config, "alibi", False)
    )


def attention_mask(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """From [B, queries, keys] of whether a token sees another, what attention adds."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)[:, None]


def _tree(
    split: SplitModel, cache: Any, traces: Sequence[Trace], branches: Sequence[Sequence[Branch]]
) -> Iterator[list[Tensor]]:
    """All the branches in one pass over the cache, each seeing its own prefix and itself."""
    model, cached = split.model, cache.get_seq_length()
    sizes = [[len(branch.ids) for branch in own] for own in branches]
    rows: list[list[Any]] = [[], [], []]
    for trace, own, lengths in zip(traces, branches, sizes, strict=True):
        rows[0].append([i for branch in own for i in branch.ids])
        rows[1].append(np.repeat([len(trace.prompt_ids) + branch.after for branch in own], lengths))
        rows[2].append([depth for length in lengths for depth in range(length)])
    ids, prefix, depth = (padded(each, 0, model.device) for each in rows)
    keys = torch.arange(cached + ids.shape[1], device=model.device)
    itself = keys[cached:, None]
    seen = (keys < prefix[..., None]) | ((keys <= itself) & (keys >= itself - depth[..., None]))
    mask = attention_mask(seen, model.dtype)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    states, _ = split.body(
        input_ids=ids, attention_mask=mask, position_ids=prefix + depth, **{name: cache}
    )
    cache.crop(-ids.shape[1])
    return (list(states[row, : sum(own)].split(own)) for row, own in enumerate(sizes))


def _from_the_start(split: SplitModel, trace: Trace, branch: Branch) -> Tensor:
    response = [*trace.token_ids[: branch.after].tolist(), *branch.ids]
    inputs, _ = model_inputs(split.model, [trace.prompt_ids.tolist()], [response])
    return split.body(**inputs, use_cache=False)[0][0, -len(branch.ids) :].clone()


def branch_states(
    split: SplitModel, cache: Any, traces: Sequence[Trace], branches: Sequence[Sequence[Branch]]
) -> list[list[Tensor]]:
    """For each branch of each trace, the [len(ids), H] states that the head takes."""
    if not takes_a_tree(split.model, cache):
        pairs = zip(traces, branches, strict=True)
        return [[_from_the_start(split, trace, branch) for branch in own] for trace, own in pairs]
    states: list[list[Tensor]] = [[] for _ in traces]
    for start in range(0, max(map(len, branches)), _BRANCHES_AT_ONCE):
        some = [own[start : start + _BRANCHES_AT_ONCE] for own in branches]
        for found, more in zip(states, _tree(split, cache, traces, some), strict=True):
            found += more
    return states
