"""Models with a device map. An offloaded weight is on the `meta` device except while it is used."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module


def input_device(model: Module) -> torch.device:
    """Where the model's inputs go: `model.device`, unless its first weight is offloaded."""
    device = next(model.parameters()).device
    if device.type != "meta":
        return device
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    places = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((place for place in places if place is not None), device))


def _named_weights(model: Module) -> Iterator[tuple[str, Tensor]]:
    """As `named_parameters`, with offloaded weights read in one at a time."""
    for name, weight in list(model.named_parameters()):
        if weight.is_meta:
            from accelerate.utils import align_module_device

            owner, _, attribute = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner)):
                weight = getattr(module, attribute)
        yield name, weight


def weight_samples(model: Module) -> list[list[float]]:
    """A few entries of each weight, which tell two models of one name apart."""
    tied = getattr(model, "all_tied_weights_keys", {})  # offloading parts them
    samples: dict[tuple[str, str], list[float]] = {}
    for name, weight in _named_weights(model):
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 16)].float().tolist()
        samples[tied.get(name, name), repr(sample)] = sample
    return list(samples.values())


def weight_checksums(model: Module) -> list[int]:
    """Of every byte of the weights. Tied weights count once, since offloading parts them."""
    checksums = set()
    for _, weight in _named_weights(model):
        values = weight.detach()
        values = values if type(values) is Tensor else values.float()  # as a quantised one is not
        checksums.add(
            zlib.crc32(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        )
    return sorted(checksums)
