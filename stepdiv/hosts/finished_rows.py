"""
Takes the rows that have ended out of a model's forward passes.

transformers computes every row of a batch until the longest has ended, and responses that reason
differ several times in length.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

_BY_ROW = {"input_ids", "attention_mask", "position_ids"}
_Call = tuple[tuple[Any, ...], dict[str, Any]]


def _can_select_rows(cache: DynamicCache, inputs: dict[str, Any]) -> bool:
    """Recurrent layers and other inputs, such as images, have state that is not selected here."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    return (
        all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers)
        and cache.get_seq_length() > 0
        and {"input_ids", "position_ids"} <= tensors.keys() <= {*_BY_ROW, "cache_position"}
        and all(tensors[name].ndim == 2 for name in _BY_ROW & tensors.keys())
    )


class _LiveRows:
    def __init__(self, end_tokens: Tensor) -> None:
        self._end_tokens, self._size = end_tokens, 0
        self._live: Tensor | None = None

    def select(self, _: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> _Call:
        cache = next((x for x in inputs.values() if type(x) is DynamicCache), None)
        if args or cache is None or not _can_select_rows(cache, inputs):
            self._live = None  # a model may start its cache anew, as Phi-3 does
            return args, inputs
        newest = inputs["input_ids"][:, -1]
        self._size = len(newest)
        live = torch.arange(self._size, device=newest.device) if self._live is None else self._live
        going_on = torch.isin(newest[live], self._end_tokens, invert=True).nonzero()[:, 0]
        if 0 < len(going_on) < len(live):
            cache.reorder_cache(cast(torch.LongTensor, going_on))
            self._live = live[going_on]
        if self._live is None:
            return args, inputs
        by_row = [name for name in _BY_ROW if isinstance(inputs.get(name), Tensor)]
        return args, inputs | {x: inputs[x].expand(self._size, -1)[self._live] for x in by_row}

    def restore(self, _: nn.Module, args: tuple[Any, ...], output: CausalLMOutputWithPast) -> None:
        if self._live is not None:
            logits = output["logits"]
            whole = logits.new_zeros(self._size, *logits.shape[1:])
            output["logits"] = whole.index_copy_(0, self._live.to(logits.device), logits)


@contextmanager
def skipping_finished_rows(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """For one call of `generate`, with no beams or drafts. It still sees the whole batch."""
    end_tokens = model.generation_config.eos_token_id
    if end_tokens is None:
        yield
        return
    rows = _LiveRows(torch.tensor(end_tokens, device=device))
    with (
        model.register_forward_pre_hook(rows.select, with_kwargs=True),
        model.register_forward_hook(rows.restore),
    ):
        yield
