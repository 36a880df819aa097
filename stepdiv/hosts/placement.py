"""Where a transformers model is to be loaded: on one device, or by a device map."""

import torch

DeviceMap = str | dict[str, int | str]
"""As transformers takes it: one of `STRATEGIES`, or the place of each module by its name."""

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_device(name: str | int | None) -> torch.device:
    """A number is the index of a GPU, and None is a GPU if there is one."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(best if name in (None, "") else name)
    except RuntimeError:
        device = None
    counts = {best.type: torch.accelerator.device_count(), "cpu": 1}
    if device is None or (device.index or 0) >= counts.get(device.type, 0):
        raise ValueError(f"there is no device {name!r} here; `stepdiv doctor` lists them")
    return device


def check_device_map(device_map: DeviceMap | None, device: str | None) -> None:
    if device_map is None:
        return
    if device is not None:
        raise ValueError("a device and a device map both say where the model goes; give only one")
    if device_map in STRATEGIES:
        return
    places = list(device_map.values()) if isinstance(device_map, dict) else []
    if not places or any(type(place) not in (int, str) for place in places):
        raise ValueError(
            f"a device map is one of {', '.join(STRATEGIES)}, or JSON with each module's place, "
            f'such as {{"model": 0, "lm_head": "cpu"}}; got {device_map!r}'
        )
    for place in places:
        if place != "disk":
            choose_device(place)


def computes_on_cpu(device: str | None, device_map: DeviceMap | None) -> bool:
    if isinstance(device_map, dict):
        return all(place in ("cpu", "disk") for place in device_map.values())
    return choose_device(device).type == "cpu"
