"""Logits of any shape and strides, seen as a list of rows without being copied."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stepdiv.core.ops.layout import DTYPES, PairOptions, Scale


class Rows(NamedTuple):
    """Row r is `base[r]`, or `base[picks[r]]` where the rows are not evenly spaced."""

    base: Tensor
    picks: Tensor | None = None

    @property
    def size(self) -> int:
        return (self.base if self.picks is None else self.picks).shape[0]

    @property
    def width(self) -> int:
        return self.base.shape[1]

    def take(self, some: slice) -> Tensor:
        """Some of the rows as a tensor, which may be a copy."""
        return self.base[some if self.picks is None else self.picks[some]]

    def put(self, some: slice, values: Tensor) -> None:
        self.base[some if self.picks is None else self.picks[some]] = values.to(self.base.dtype)

    def select(self, which: Tensor) -> "Rows":
        return Rows(self.base, which if self.picks is None else self.picks[which])

    def new_floats(self, *shape: int) -> Tensor:
        return self.base.new_empty(size=shape, dtype=torch.float32)

    def addresses(self) -> tuple[int, ...]:
        """The fields of `Rows` in csrc/layout.h."""
        base, picks = self
        if picks is None:
            return base.data_ptr(), DTYPES[base.dtype], *base.shape, *base.stride(), 0
        shape = len(picks), base.shape[1]
        return base.data_ptr(), DTYPES[base.dtype], *shape, *base.stride(), picks.data_ptr()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def scale_fields(scale: Scale) -> tuple[float, int]:
    """The fields of `Scale` in csrc/layout.h."""
    return (scale, 0) if isinstance(scale, float) else (1.0, scale.data_ptr())


def option_fields(options: PairOptions) -> tuple[object, ...]:
    """The fields of `PairOptions` in csrc/layout.h."""
    return scale_fields(options.scale), options.measures, options.beta


def as_rows(logits: Tensor) -> Rows:
    if logits.ndim == 2:
        return Rows(logits)
    width, step = logits.shape[-1], logits.stride(-1)
    axes = [axis for axis in zip(logits.shape[:-1], logits.stride(), strict=False) if axis[0] != 1]
    if logits.numel() == 0 or all(
        axes[i][1] == axes[i + 1][0] * axes[i + 1][1] for i in range(len(axes) - 1)
    ):
        return Rows(logits.view(-1, width))
    unit = math.gcd(*(stride for _, stride in axes))
    picks = torch.zeros((), dtype=torch.int64, device=logits.device)
    for size, stride in axes:
        picks = picks[..., None] + torch.arange(size, device=logits.device) * (stride // unit)
    span = 1 + sum((size - 1) * stride for size, stride in axes) // unit
    return Rows(logits.as_strided((span, width), (unit, step)), picks.flatten())
