"""Tells a model's PEFT adapters apart, and turns them off."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SAMPLED = 256  # weights


def adapted_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "adapter_layer_names")]


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Of a PEFT model, or of one that transformers has loaded an adapter into."""
    trained = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        if hasattr(model, "disable_adapter"):
            with model.disable_adapter():
                yield
        else:
            model.disable_adapters()
            try:
                yield
            finally:
                model.enable_adapters()
    finally:
        for weight, was_trained in trained:  # PEFT unfreezes the adapters that it turns on
            weight.requires_grad_(was_trained)


def adapter_of(model: Any) -> str | None:
    """The active ones' names, with a checksum, since most adapters are named "default"."""
    if not hasattr(model, "peft_config"):
        return None
    layers = [layer for layer in adapted_layers(model) if not layer.disable_adapters]
    checksums: dict[str, int] = {}
    for layer in layers[-1:]:
        for path, weights in layer.named_parameters():
            for name in set(layer.active_adapters).intersection(path.split(".")):
                sample = weights.detach().flatten()[:_SAMPLED].bfloat16().float().cpu().numpy()
                checksums[name] = zlib.crc32(sample.tobytes(), checksums.get(name, 0))
    return ", ".join(f"{name} {checksums[name]:08x}" for name in sorted(checksums)) or None


def is_peft_model(model: Any) -> bool:
    return hasattr(type(model), "get_base_model")


def tunes_prompts(model: Any) -> bool:
    return is_peft_model(model) and model.active_peft_config.is_prompt_learning


def check_not_a_changed_base(model: Any) -> None:
    """PEFT changes a base model in place, so whoever passes that may mean it with or without."""
    owns_its_adapter = is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)
    if not owns_its_adapter and any(not x.disable_adapters for x in adapted_layers(model)):
        raise ValueError(
            "PEFT has put an adapter into this base model. To read it with the adapter, pass the "
            "PEFT model; to read it without, make this call inside "
            "`with peft_model.disable_adapter():`"
        )
