"""Every check of an op's arguments. The kernels trust what has passed here."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops.layout import DTYPES, PADDING

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# The builtin types come first because they are much quicker to test for.
_WHOLE, _REAL = (int, numbers.Integral), (float, int, numbers.Real)
_DEFAULTS = (float, int, 1.0, 0)


def check_logits(logits: Tensor, name: str = "logits") -> None:
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(logits).__name__}; "
            "convert it with torch.as_tensor"
        )
    if logits.dtype not in DTYPES:
        raise TypeError(
            f"{name} must have dtype float32, bfloat16 or float16, got {logits.dtype}; "
            "convert it with .float()"
        )
    if logits.layout is not torch.strided or logits.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    shape = logits.shape
    if not shape or shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape [..., V] with a vocabulary width V of at least 1, "
            f"got {list(shape)}"
        )


def check_row_list(logits: Tensor) -> None:
    check_logits(logits)
    if logits.ndim < 2:
        raise ValueError(f"logits must have shape [..., S, V], got {list(logits.shape)}")


def check_pair(p: Tensor, q: Tensor) -> None:
    check_logits(p, "p_logits")
    check_logits(q, "q_logits")
    p_shape, q_shape = p.shape, q.shape
    if p_shape[-1] != q_shape[-1]:
        raise ValueError(
            f"p_logits and q_logits must have the same width, got {p_shape[-1]} and {q_shape[-1]}; "
            "slice both to the vocabulary that they share"
        )
    if p_shape != q_shape:
        raise ValueError(
            f"p_logits and q_logits must have the same shape, got {list(p.shape)} and "
            f"{list(q.shape)}; to compare many rows with one, use .expand_as, which copies nothing"
        )
    if p.device != q.device:
        raise ValueError(
            f"p_logits and q_logits must be on the same device, got {p.device} and {q.device}"
        )


def inverse_temperature(temperature: float) -> float:
    if isinstance(temperature, bool) or not isinstance(temperature, _REAL):
        raise TypeError(f"temperature must be a number, got {type(temperature).__name__}")
    # Beyond these bounds the kernels' float32 sums could overflow.
    if not 1e-10 <= temperature <= 1e10:
        raise ValueError(
            f"temperature must be positive and finite (from 1e-10 to 1e10), got {temperature}; "
            "for greedy decoding leave it at 1"
        )
    return 1.0 / float(temperature)


def whole_number(value: int, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, _WHOLE):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def one_per_row(values: Any, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`values` as a flat tensor of int64 or bool, left on its own device."""
    if not isinstance(values, Tensor):
        try:
            values = torch.as_tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of integers: {error}") from None
    if values.dtype is not dtype:
        if values.dtype not in _INTEGERS and values.numel():
            kind = "booleans" if dtype is torch.bool else "integers"
            raise TypeError(f"{name} must hold {kind}, got dtype {values.dtype}")
        values = values.to(dtype)
    if values.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, one entry for each row of logits, "
            f"got {list(values.shape)}"
        )
    return values if values.ndim == 1 else values.flatten()


def check_token_ids(tokens: Tensor, width: int) -> None:
    """Check ids that are on the host. On a GPU that would mean waiting; the kernels guard there."""
    if tokens.is_cpu:
        for token in tokens.tolist():
            if not 0 <= token < width and token != PADDING:
                raise ValueError(
                    f"token id {token} is outside the logits' width of {width}: "
                    f"tokens must be from 0 to {width - 1}, or {PADDING} for padding"
                )


def moved(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. An upload to a CUDA device does not wait for it."""
    if values.device == device:
        return values
    return values.to(device, non_blocking=device.type == "cuda")


def stats_options(
    logits: Tensor, tokens: Any, temperature: float, k: int
) -> tuple[Tensor | None, float, int]:
    """The tokens, scale and k that a backend takes."""
    if tokens is None and (type(temperature), type(k), temperature, k) == _DEFAULTS:
        return None, 1.0, 0  # the usual call, whose time the checks would add to
    scale, shape = inverse_temperature(temperature), logits.shape
    k = min(whole_number(k, "confidence_k"), shape[-1])
    if tokens is not None:
        tokens = one_per_row(tokens, "tokens", shape[:-1], torch.int64)
        tokens = tokens.cpu() if logits.is_cpu else tokens
        check_token_ids(tokens, shape[-1])
        tokens = moved(tokens, logits.device).contiguous()
    return tokens, scale, k


def check_floats(
    tensors: Sequence[Tensor | None], count: int, shape: tuple[int, ...], device: torch.device
) -> None:
    """What a backward op is given about the forward one."""
    kinds = {(each.dtype, each.shape, each.device) for each in tensors if each is not None}
    if len(tensors) != count or not kinds <= {(torch.float32, shape, device)}:
        raise ValueError(
            f"the backward pass needs {count} float32 tensors of shape {list(shape)} on {device}, "
            f"got {len(tensors)}: {kinds}"
        )
