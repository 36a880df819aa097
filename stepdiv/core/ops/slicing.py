"""How the GPU backends share a row among programs."""

import functools

import torch

from stepdiv.core.ops.state import MOST_SLICES, SLICE

_PROGRAMS_FOR_EACH_MULTIPROCESSOR = 16


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # the kernels are being run on the host, to test them
    return torch.cuda.get_device_properties(device).multi_processor_count


def split(rows: int, width: int, device: torch.device) -> tuple[int, int]:
    """The slices in a row and the tiles in a slice: as few slices as will fill the device."""
    wanted = -(-_PROGRAMS_FOR_EACH_MULTIPROCESSOR * _multiprocessors(device) // rows)
    in_row = -(-width // SLICE)
    in_slice = -(-in_row // min(wanted, MOST_SLICES))
    return -(-in_row // in_slice), in_slice
