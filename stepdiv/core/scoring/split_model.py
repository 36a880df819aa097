"""Runs a transformers model without ever making the logits of every position at once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOGITS_AT_ONCE = 1 << 24


def context_length(model: Any) -> int | None:
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None)


def check_fits(
    model: Any, prompt: Sequence[int], response: Sequence[int] = (), room: int = 0
) -> None:
    limit, size = context_length(model), len(prompt) + len(response)
    if model.config.is_encoder_decoder:
        size = max(len(prompt), len(response) + 1)
    if limit is not None and size + room > limit:
        what = "prompt and response have" if response else "prompt has"
        raise ValueError(f"the {what} {size} tokens, and the model's context holds {limit}")
    known = model.get_input_embeddings().weight.shape[0]
    if wrong := [i for i in (*prompt, *response) if not 0 <= i < known]:
        raise ValueError(f"token id {wrong[0]} is outside the model's vocabulary of {known}")


def output_layer(model: Any) -> Any:
    layer = getattr(model, "get_output_embeddings", lambda: None)()
    if layer is None:
        raise TypeError(f"model must be a transformers language model, got {type(model).__name__}")
    return layer


def decoder_layers(model: Any) -> torch.nn.ModuleList:
    lists = [m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList)]
    if not lists:
        raise ValueError(f"the layers of {type(model).__name__} cannot be found")
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


class BodyOutput(NamedTuple):
    final: Tensor
    """[B, T, H]: what the head would get."""
    hidden: Tensor | None
    """[B, T, H]: the output of the layer that was asked for."""
    cache: Any


class SplitModel:
    """
    A model as a body, which gives the head's input, and a head, which gives the model's logits.

    Some models cap or scale what their head returns. Rather than know each one's way, `head` then
    runs the model on one token and swaps in the states just before its output layer.
    """

    def __init__(self, model: Any) -> None:
        self.model, self._head, self._plain = model, output_layer(model), False
        self.width = 0
        """Of the logits. Known after `body`."""

    def body(self, layer: int | None = None, **inputs: Any) -> BodyOutput:
        """`layer` is counted from 1."""
        from transformers import Cache

        finals, hiddens = [], []

        def divert(module: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            finals.append(arguments[0])
            return arguments[0][:, :2]

        def watch(module: Any, arguments: Any, output: Any) -> None:
            hiddens.append(output[0] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            hooks.enter_context(self._head.register_forward_pre_hook(divert))
            if layer is not None:
                watched = decoder_layers(self.model)[layer - 1]
                hooks.enter_context(watched.register_forward_hook(watch))
            output = self.model(**inputs, return_dict=True)
        if len(finals) != 1:
            raise TypeError(f"{type(self.model).__name__} does not call its output layer once")
        self._plain = torch.equal(self._head(finals[0][:, :2]).to(output.logits), output.logits)
        self.width = output.logits.shape[-1]
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return BodyOutput(finals[0], hiddens[0] if hiddens else None, cache)

    def head(self, states: Tensor) -> Tensor:
        if self._plain:
            return self._head(states)
        token = torch.zeros((1, 1), dtype=torch.int64, device=self.model.device)
        inputs = {"decoder_input_ids": token} if self.model.config.is_encoder_decoder else {}
        flat = states.reshape(1, -1, states.shape[-1])
        with self._head.register_forward_pre_hook(lambda module, arguments: flat):
            logits = self.model(input_ids=token, use_cache=False, **inputs).logits
        return logits.view(*states.shape[:-1], -1)

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Of [..., T, H] states, a chunk at a time: which of the T it holds, and their logits."""
        size = max(1, LOGITS_AT_ONCE // (math.prod(states.shape[:-2]) * self.width))
        for start in range(0, states.shape[-2], size):
            chunk = slice(start, start + size)
            yield chunk, self.head(states[..., chunk, :])
