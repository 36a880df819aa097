"""Runs a transformers model without ever making the logits of every position at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def context_length(model: Any) -> int | None:
    if model.config.is_encoder_decoder:
        return getattr(model.config, "max_position_embeddings", None)
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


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


class SplitModel:
    """
    A model as a body, which gives the head's input, and a head, which gives the model's logits.

    Some models cap or scale what their head returns. Rather than know each one's way, `head` then
    runs the model on one token and swaps in the states just before its output layer.
    """

    def __init__(self, model: Any) -> None:
        layer = getattr(model, "get_output_embeddings", lambda: None)()
        if layer is None:
            raise TypeError(
                f"model must be a transformers language model, got {type(model).__name__}"
            )
        self.model, self._layer, self._plain = model, layer, False
        self.width = 0
        """Of the logits. Known after `body`."""

    def body(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The [B, T, H] states that the head would get, and the model's output without them."""
        seen: list[Tensor] = []

        def divert(module: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, :2]

        with self._layer.register_forward_pre_hook(divert):
            output = self.model(**inputs, return_dict=True)
        if len(seen) != 1:
            raise TypeError(f"{type(self.model).__name__} does not call its output layer once")
        direct, logits = self._layer(seen[0][:, :2]), output.logits
        self._plain = torch.equal(direct.to(logits), logits)
        self.width = logits.shape[-1]
        return seen[0], output

    def head(self, states: Tensor) -> Tensor:
        if self._plain:
            return self._layer(states)
        token = torch.zeros((1, 1), dtype=torch.int64, device=self.model.device)
        inputs = {"decoder_input_ids": token} if self.model.config.is_encoder_decoder else {}
        flat = states.reshape(1, -1, states.shape[-1])
        with self._layer.register_forward_pre_hook(lambda module, arguments: flat):
            logits = self.model(input_ids=token, use_cache=False, **inputs).logits
        return logits.view(*states.shape[:-1], -1)
