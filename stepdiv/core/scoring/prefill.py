"""The cache that generation starts from, with the text that its prompts share read once."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from stepdiv.core.scoring.split_model import SplitModel
from stepdiv.core.scoring.tree_attention import as_trees, inputs_of, takes_a_tree


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """The cache, under the name that this release of transformers gives it."""
    renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if renamed else "past_key_values": cache}


def shares_prefixes(model: Any) -> bool:
    """Whether `prefill` takes this model, and its `generate` the cache that comes of it."""
    from transformers import DynamicCache

    settings = model.generation_config
    plain = settings.use_cache is not False and not settings.cache_implementation
    return plain and takes_a_tree(model, DynamicCache(config=model.config))


def prefill(model: Any, prompts: Sequence[Sequence[int]]) -> Any:
    """The cache of all but each prompt's last token, padded on the left. Each has two or more."""
    from transformers import DynamicCache

    caches, start = [], 0
    places = torch.zeros((len(prompts), max(map(len, prompts)) - 1), dtype=torch.int64)
    for tree in as_trees([((), tuple(ids[:-1])) for ids in prompts], True):
        caches.append(SplitModel(model).body(**inputs_of(model, [tree]), use_cache=True).cache)
        for number, path in tree.paths.items():
            places[number, -len(path) :] = start + torch.tensor(path)
        start += len(tree.ids)
    whole = DynamicCache(config=model.config)
    for i in range(len(caches[0].layers)):
        layers = [cache.layers.pop(0) for cache in caches]  # so that each is freed as it is copied
        keys, values = (
            torch.cat([getattr(layer, name)[0] for layer in layers], 1)[:, places].transpose(0, 1)
            for name in ("keys", "values")
        )
        whole.update(keys, values, i)
    return whole
