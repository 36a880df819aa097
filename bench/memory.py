"""How much memory some work adds at its peak."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch
from sizes import GPU


def _status_mb(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3
    )


def peak_mb(work: Callable[[], object]) -> float:
    """On the GPU if there is one, and otherwise in resident pages, which needs Linux."""
    gc.collect()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_mb("VmRSS")
    work()
    return _status_mb("VmHWM") - before
