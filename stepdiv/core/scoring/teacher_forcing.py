"""Teacher forcing: one forward pass that gives the model's states at every token of a response."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepdiv.core.scoring.offloading import input_device
from stepdiv.core.scoring.split_model import SplitModel, decoder_layers

Rows = Sequence[Sequence[int]]


class ForcedPass(NamedTuple):
    """Each list holds the [T, H] states of each response."""

    split: SplitModel
    """Its `logits` turns `predicting` or `final` into logits."""
    predicting: list[Tensor]
    """The head's input just before each token, from which the model predicts it."""
    final: list[Tensor]
    """The head's input at each token."""
    hidden: list[Tensor]
    """One layer's output at each token, if it was asked for."""
    cache: Any
    """The keys and values of the right-padded prompts and responses, if they were asked for."""


def padded(rows: Sequence[Any], value: int, device: torch.device) -> Tensor:
    tensors = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value).to(device)


def model_inputs(model: Any, sources: Rows, rows: Rows) -> dict[str, Tensor]:
    """`rows` for the decoder and `sources` for the encoder, if there is one."""
    device = input_device(model)
    ids = padded(rows, 0, device)
    if not model.config.is_encoder_decoder:
        return {"input_ids": ids}  # which never sees the padding to its right, so needs no mask
    return {
        "input_ids": padded(sources, 0, device),
        "attention_mask": padded([[1] * len(source) for source in sources], 0, device),
        "decoder_input_ids": ids,
    }


def decoder_prefix(model: Any, prompt: Sequence[int]) -> Sequence[int]:
    """What the decoder reads before a response."""
    if model.config.is_encoder_decoder:
        return [model.generation_config.decoder_start_token_id]
    return prompt


def choose_layer(model: Any, hidden_states: bool | int) -> int | None:
    """Counted from 1. The default lies a little past the middle of the model."""
    if hidden_states is False:
        return None
    depth = len(decoder_layers(model))
    if hidden_states is True:
        return max(1, depth * 5 // 8)
    if not 1 <= hidden_states <= depth:
        raise ValueError(f"hidden_states must be a layer from 1 to {depth}, got {hidden_states}")
    return hidden_states


def teacher_force(
    model: Any,
    prompts: Rows,
    responses: Rows,
    *,
    hidden_states: bool | int = False,
    keep_cache: bool = False,
) -> ForcedPass:
    """Call this, and use its result, inside `evaluating(model)`."""
    split, prefixes = SplitModel(model), [decoder_prefix(model, prompt) for prompt in prompts]
    rows = [[*prefix, *response] for prefix, response in zip(prefixes, responses, strict=True)]
    final, hidden, cache = split.body(
        choose_layer(model, hidden_states),
        **model_inputs(model, prompts, rows),
        use_cache=keep_cache,
    )

    def of_responses(states: Tensor, shift: int = 0) -> list[Tensor]:
        each = zip(states, prefixes, rows, strict=True)
        return [own[len(prefix) - shift : len(row) - shift] for own, prefix, row in each]

    layer = [] if hidden is None else of_responses(hidden)
    return ForcedPass(split, of_responses(final, 1), of_responses(final), layer, cache)
