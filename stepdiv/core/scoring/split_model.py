"""Runs a transformers model without ever making the logits of every position at once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdiv.core.scoring.offloading import input_device
from stepdiv.core.scoring.sharing import hooked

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
    for medium in ("image", "video", "audio"):
        ids = {getattr(model.config, f"{medium}_token_{end}", None) for end in ("id", "index")}
        if ids.intersection(prompt):
            raise ValueError(
                f"the prompt holds {medium} tokens, and their {medium} cannot be given here, so "
                "every number would be wrong; trace it as it is generated, with stepdiv.record"
            )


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


def rope_switch(model: Any) -> int | None:
    """LongRoPE changes its frequencies, for a whole batch, once a row is longer than this."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return None
    name = "original_max_position_embeddings"
    return rope.get(name) or getattr(config, name, config.max_position_embeddings)


class Finish(NamedTuple):
    """What a model does to its head's output: "cap", "multiply", "divide" or "keep"."""

    kind: str
    by: float = 1

    def __call__(self, logits: Tensor) -> Tensor:
        if self.kind == "cap":
            return torch.tanh(logits / self.by) * self.by
        if self.kind == "multiply":
            return logits * self.by
        return logits / self.by if self.kind == "divide" else logits


_FINISHES = {
    "cap": ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"),
    "multiply": ("logit_scale", "lm_head_multiplier"),
    "divide": ("logits_scaling",),
}


def _finishes(config: Any) -> Iterator[Finish]:
    """Those that a model with this config may apply."""
    for kind, names in _FINISHES.items():
        yield from (Finish(kind, by) for name in names if (by := getattr(config, name, None)))
    yield Finish("keep")


def chunks(states: Tensor, width: int) -> Iterator[slice]:
    """Stretches of the T of [..., T, H] states, whose logits are few enough to hold at once."""
    size = max(1, LOGITS_AT_ONCE // (math.prod(states.shape[:-2]) * width))
    return (slice(start, start + size) for start in range(0, states.shape[-2], size))


class BodyOutput(NamedTuple):
    final: Tensor
    """[B, T, H]: what the head would get."""
    hidden: Tensor | None
    """[B, T, H]: the output of the layer that was asked for."""
    cache: Any


class SplitModel:
    """
    A model as a body, which gives the head's input, and a head, which gives the model's logits.

    Some models cap or scale what their head returns. Where the config does not explain how, to the
    bit, `head` runs the model on one token and swaps in the states just before its output layer.
    """

    def __init__(self, model: Any) -> None:
        self.model, self._head = model, output_layer(model)
        self.finish: Finish | None = None
        self.width = 0
        """Of the logits. Known after `body`."""

    def body(self, layer: int | None = None, **inputs: Any) -> BodyOutput:
        """`layer` is counted from 1."""
        whole, switch = self._forward(layer, inputs), rope_switch(self.model)
        if switch is None or whole.final.shape[1] <= switch:
            return whole
        # As in generation, the first positions get the frequencies of a short row.
        early = self._forward(layer, inputs | {"input_ids": inputs["input_ids"][:, :switch]})
        for states, first in zip(whole[:2], early[:2], strict=True):
            if states is not None and first is not None:
                states[:, :switch] = first
        return whole

    def _forward(self, layer: int | None, inputs: dict[str, Any]) -> BodyOutput:
        from transformers import Cache

        finals, hiddens, config = [], [], self.model.config.get_text_config()
        # Prompt tuning puts tokens of its own before these.
        length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]

        def divert(module: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            finals.append(arguments[0][:, -length:])
            return finals[-1][:, :2]

        def watch(module: Any, arguments: Any, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            if hasattr(config, "altup_active_idx"):  # Gemma 3n carries several streams
                states = states[config.altup_active_idx]
            if states.ndim != 3:
                raise ValueError(f"a layer of {config.model_type} gives no single hidden state")
            hiddens.append(states[:, -length:])

        with ExitStack() as hooks:
            hooks.enter_context(hooked(self._head.register_forward_pre_hook, divert))
            if layer is not None:
                watched = decoder_layers(self.model)[layer - 1]
                hooks.enter_context(hooked(watched.register_forward_hook, watch))
            output = self.model(**inputs, return_dict=True)
        if len(finals) != 1:
            raise TypeError(f"{type(self.model).__name__} does not call its output layer once")
        raw, logits = self._head(finals[0][:, :2]), output.logits
        explains = (f for f in _finishes(config) if torch.equal(f(raw).to(logits), logits))
        self.finish, self.width = next(explains, None), logits.shape[-1]
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return BodyOutput(finals[0], hiddens[0] if hiddens else None, cache)

    def head(self, states: Tensor) -> Tensor:
        if self.finish:
            return self.finish(self._head(states))
        token = torch.zeros((1, 1), dtype=torch.int64, device=input_device(self.model))
        inputs = {"decoder_input_ids": token} if self.model.config.is_encoder_decoder else {}
        flat = states.reshape(1, -1, states.shape[-1])
        with hooked(self._head.register_forward_pre_hook, lambda module, arguments: flat):
            logits = self.model(input_ids=token, use_cache=False, **inputs).logits
        return logits.view(*states.shape[:-1], -1)

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Of [..., T, H] states, a chunk at a time: which of the T it holds, and their logits."""
        return ((x, self.head(states[..., x, :])) for x in chunks(states, self.width))
