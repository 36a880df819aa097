"""Models with a device map. An offloaded weight is on the `meta` device except while it is used."""

import torch
from torch.nn import Module


def input_device(model: Module) -> torch.device:
    """Where the model's inputs go: `model.device`, unless its first weight is offloaded."""
    device = next(model.parameters()).device
    if device.type != "meta":
        return device
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    places = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((place for place in places if place is not None), device))
