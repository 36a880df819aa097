"""Tells a model's PEFT adapters apart."""

import zlib
from typing import Any

_SAMPLED = 256  # weights


def adapter_of(model: Any) -> str | None:
    """The active ones' names, with a checksum, since most adapters are named "default"."""
    if not hasattr(model, "peft_config"):
        return None
    adapted = (module for module in model.modules() if hasattr(module, "adapter_layer_names"))
    layers = [layer for layer in adapted if not layer.disable_adapters]
    checksums: dict[str, int] = {}
    for layer in layers[-1:]:
        for path, weights in layer.named_parameters():
            for name in set(layer.active_adapters).intersection(path.split(".")):
                sample = weights.detach().flatten()[:_SAMPLED].bfloat16().float().cpu().numpy()
                checksums[name] = zlib.crc32(sample.tobytes(), checksums.get(name, 0))
    return ", ".join(f"{name} {checksums[name]:08x}" for name in sorted(checksums)) or None
