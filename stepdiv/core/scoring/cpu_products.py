"""
Has oneDNN do a model's large float32 matrix products on a CPU.

torch gives them to MKL, which on AMD's processors runs at under half of oneDNN's speed.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stepdiv.core.ops.dispatch import WITH_MEMORY

_FEWEST_ROWS, _FEWEST_WEIGHTS = 100, 1 << 16  # under which the call takes longer than the product


class _ByOneDnn(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _suits(*args):
            return _linear(*args)
        return func(*args, **kwargs or {})


def _linear(states: torch.Tensor, *parameters: Any) -> torch.Tensor:
    """oneDNN compiles and keeps code for each shape, so the rows are padded to one of a few."""
    rows = states.flatten(0, -2)
    if padding := -len(rows) % (1 << len(rows).bit_length() - 3):
        rows = torch.nn.functional.pad(rows, (0, 0, 0, padding))
    product = torch.nn.functional.linear(rows.to_mkldnn(), *parameters).to_dense()
    return product[: len(rows) - padding].view(*states.shape[:-1], -1)


def _suits(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    tensors = [states, weight] if bias is None else [states, weight, bias]
    return (
        all(type(x) in WITH_MEMORY and x.is_cpu and x.dtype is torch.float32 for x in tensors)
        and states.shape[:-1].numel() >= _FEWEST_ROWS
        and weight.numel() >= _FEWEST_WEIGHTS
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
    )


def quick_products(device: torch.device) -> AbstractContextManager[Any]:
    """For this thread's calls, with no gradients."""
    both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    usable = device.type == "cpu" and both and torch.backends.mkldnn.enabled
    return _ByOneDnn() if usable else nullcontext()
