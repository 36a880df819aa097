"""Every check of an op's arguments. The kernels trust what has passed here."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops.layout import (
    ALL_MEASURES,
    DTYPES,
    MEASURES,
    PADDING,
    PLAIN_PAIR,
    PairOptions,
    Scale,
)
from stepdiv.core.ops.sharding import refuse_dtensor

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# The builtin types come first because they are much quicker to test for.
_WHOLE, _REAL = (int, numbers.Integral), (float, int, numbers.Real)
# Beyond these temperatures the kernels' float32 sums could overflow.
_COLDEST, _HOTTEST = 1e-10, 1e10


def _check_dense_floats(logits: Any, name: str) -> None:
    if type(logits) is not Tensor:
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"{name} must be a torch.Tensor, got {type(logits).__name__}; "
                "convert it with torch.as_tensor"
            )
        refuse_dtensor(logits, name)
    if logits.dtype not in DTYPES:
        raise TypeError(
            f"{name} must have dtype float32, bfloat16 or float16, got {logits.dtype}; "
            "convert it with .float()"
        )
    if logits.layout is not torch.strided or logits.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")


def check_logits(logits: Tensor, name: str = "logits") -> None:
    _check_dense_floats(logits, name)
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
    _check_dense_floats(q, "q_logits")
    p_shape, q_shape = p.shape, q.shape
    if p_shape == q_shape and p.device == q.device:
        return
    check_logits(q, "q_logits")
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
    raise ValueError(
        f"p_logits and q_logits must be on the same device, got {p.device} and {q.device}"
    )


def check_head(side: str, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`side` is the prefix of the arguments' names."""
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is not None or name != "bias":
            _check_dense_floats(tensor, side + name)
    if weight.ndim != 2 or 0 in weight.shape or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{side}hidden must have shape [..., H] and {side}weight [V, H], as in "
            f"torch.nn.Linear; got {list(hidden.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{side}bias must have shape [{len(weight)}], got {list(bias.shape)}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != hidden.device:
            advice = f"move {side}hidden to the head's device"
            if tensor.is_meta:
                advice = "read an offloaded head in with accelerate.utils.align_module_device"
            raise ValueError(
                f"{side}hidden is on {hidden.device} and {side}{name} on {tensor.device}; {advice}"
            )


def inverse_temperature(temperature: float) -> float:
    if isinstance(temperature, bool) or not isinstance(temperature, _REAL):
        raise TypeError(f"temperature must be a number, got {type(temperature).__name__}")
    if not _COLDEST <= temperature <= _HOTTEST:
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


def as_tensor(values: Any, name: str, dtype: torch.dtype) -> Tensor:
    """`values` as int64 or bool, left on their own device."""
    refuse_dtensor(values, name)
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
    return values


def ids_by_row(logits: Tensor, ids: Tensor) -> Tensor:
    """[..., k] ids as [rows, k]."""
    leading = logits.shape[:-1]
    if ids.ndim != logits.ndim or ids.shape[:-1] != leading:
        raise ValueError(
            f"ids must have the logits' leading shape {list(leading)} and then k, got "
            f"{list(ids.shape)}; for one id a row, pass ids[..., None]"
        )
    return as_tensor(ids, "ids", torch.int64).reshape(leading.numel(), ids.shape[-1])


def one_per_row(values: Any, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`values` as a flat tensor of int64 or bool, left on its own device."""
    if type(values) is not Tensor or values.dtype is not dtype:
        values = as_tensor(values, name, dtype)
    if values.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, one entry for each row of logits, "
            f"got {list(values.shape)}"
        )
    return values if values.ndim == 1 else values.flatten()


def check_token_ids(tokens: Tensor, width: int) -> None:
    """Check ids that are on the host. On a GPU that would mean waiting; the kernels guard there."""
    if tokens.is_cpu:
        suspects = tokens if tokens.numel() < 256 else tokens[(tokens < 0) | (tokens >= width)]
        for token in suspects.tolist():
            if not 0 <= token < width and token != PADDING:
                raise ValueError(
                    f"token id {token} is outside the logits' width of {width}: "
                    f"tokens must be from 0 to {width - 1}, or {PADDING} for padding"
                )


def moved(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`, without waiting for a CUDA device. The caller may then reuse them."""
    if values.device == device:
        return values
    if values.is_cpu and device.type == "cuda":
        # Pinned memory would be read after this returns. A clone is not pinned.
        return values.clone().to(device, non_blocking=True)
    return values.to(device)


def _check_constant(temperature: Tensor) -> None:
    refuse_dtensor(temperature, "temperature")
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "temperature requires a gradient, and gets none here; to learn it, pass "
            "logits / temperature[..., None] as the logits, or else detach it"
        )


def row_temperatures(temperature: Tensor, leading: torch.Size) -> Tensor:
    _check_constant(temperature)
    shape = temperature.shape
    fits = len(shape) == len(leading) and all(
        a in (1, b) for a, b in zip(shape, leading, strict=True)
    )
    if (shape and not fits) or temperature.dtype is torch.bool or temperature.is_complex():
        raise ValueError(
            f"temperature must be a number, or a tensor of numbers of shape {list(leading)}, one "
            f"for each row of logits; got {temperature.dtype} of shape {list(shape)}"
        )
    return temperature.float().expand(leading).flatten()


def row_scales(logits: Tensor, temperature: float | Tensor, mask: Any) -> Scale:
    """The temperature and the mask as a backend takes them."""
    if not isinstance(temperature, Tensor) and mask is None:
        return inverse_temperature(temperature)
    leading, device = logits.shape[:-1], logits.device
    if mask is not None:
        mask = moved(one_per_row(mask, "mask", leading, torch.bool), device)
    if not isinstance(temperature, Tensor):
        return (mask.float() * inverse_temperature(temperature)).contiguous()
    temperature = moved(row_temperatures(temperature, leading), device)
    usable = (temperature >= _COLDEST) & (temperature <= _HOTTEST)
    scales = temperature.reciprocal().where(usable, math.nan)
    scales = scales if mask is None else scales.where(mask, 0)
    if scales.is_cpu and scales.isnan().any():
        inverse_temperature(temperature[scales.isnan()][0].item())
    return scales.contiguous()


def token_ids(logits: Tensor, ids: Tensor, scale: Scale) -> Tensor:
    """[rows] or [rows, k] ids as a backend takes them. Those of a skipped row may be anything."""
    if isinstance(scale, Tensor):
        skipped = scale == 0 if ids.ndim == 1 else scale[:, None] == 0
        ids = moved(ids, logits.device).masked_fill(skipped, PADDING)
    ids = ids.cpu() if logits.is_cpu else ids
    check_token_ids(ids if ids.ndim == 1 else ids.flatten(), logits.shape[-1])
    return moved(ids, logits.device).contiguous()


def stats_options(
    logits: Tensor, tokens: Any, temperature: float | Tensor, k: int, mask: Any
) -> tuple[Tensor | None, Scale, int]:
    """The tokens, scale and k that a backend takes."""
    scale, shape = row_scales(logits, temperature, mask), logits.shape
    k = min(whole_number(k, "confidence_k"), shape[-1])
    if tokens is not None:
        tokens = token_ids(logits, one_per_row(tokens, "tokens", shape[:-1], torch.int64), scale)
    return tokens, scale, k


def measure_names(measures: str | Iterable[str] | None) -> list[str] | None:
    if measures is None:
        return None
    names = [measures] if isinstance(measures, str) else list(measures)
    if not names or any(name not in MEASURES for name in names):
        raise ValueError(f"measures must be one or more of {MEASURES}, got {measures!r}")
    return names


def mixture_weight(beta: float) -> float:
    if isinstance(beta, bool) or not isinstance(beta, _REAL):
        raise TypeError(f"beta must be a number, got {type(beta).__name__}")
    if not 0 < beta < 1:
        raise ValueError(
            f"beta must be above 0 and below 1, got {beta}; for TRL's beta=0 take the measure "
            '"kl", and for its beta=1 "reverse_kl", with the teacher as p'
        )
    return float(beta)


def pair_options(
    p: Tensor, measures: Iterable[str] | None, temperature: float | Tensor, beta: float, mask: Any
) -> PairOptions:
    usual = (type(temperature), type(beta), temperature, beta) == (float, float, 1.0, 0.5)
    if usual and measures is None and mask is None:
        return PLAIN_PAIR
    names = measure_names(measures)
    bits = ALL_MEASURES if names is None else sum({1 << MEASURES.index(name) for name in names})
    return PairOptions(row_scales(p, temperature, mask), bits, mixture_weight(beta))


def op_options(
    logits: Tensor, temperature: float | Tensor, mask: Any
) -> tuple[float, Tensor | None, Tensor | None]:
    """
    The `temperature`, `row_temperatures` and `mask` of a registered op, which checks the rest.
    These are what its schema would convert, or refuse less clearly.
    """
    if mask is not None:
        mask = one_per_row(mask, "mask", logits.shape[:-1], torch.bool).view(logits.shape[:-1])
    if not isinstance(temperature, Tensor):
        inverse_temperature(temperature)
        return float(temperature), None, mask
    _check_constant(temperature)
    return 1.0, temperature, mask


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
