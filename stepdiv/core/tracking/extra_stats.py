"""The user's own statistics of each token: their names, and their results."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.tracking.callbacks import Step
from stepdiv.core.tracking.log import record_type

ExtraStats = Mapping[str, Callable[[Tensor], Tensor]]

_TAKEN = {
    *(record_type().names or ()),
    *(field.name for field in dataclasses.fields(Step)),
    *("included", "offset", "thinking", "token_id", "turn", "weight"),
}


def parse_extra_stats(given: ExtraStats | None) -> ExtraStats:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f'extra_stats must be a dict of functions, such as {{"mine": f}}; got {given!r}'
        )
    for name, function in given.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"an extra statistic needs a name without a slash, got {name!r}")
        if name in _TAKEN:
            raise ValueError(f"stepdiv uses the name {name!r}; give the extra statistic another")
        if not callable(function):
            raise TypeError(
                f"extra_stats[{name!r}] must be a function from [B, V] logits to [B] numbers, "
                f"got {function!r}"
            )
    return dict(given)


def compute(extra_stats: ExtraStats, logits: Tensor) -> list[Tensor]:
    """Each function's float32 [B] result, on the logits' device."""
    columns = []
    for name, function in extra_stats.items():
        values = function(logits)
        if not isinstance(values, Tensor) or values.is_complex():
            kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
            raise TypeError(
                f"extra_stats[{name!r}] must return a tensor of real numbers, got {kind}"
            )
        if values.shape != logits.shape[:1]:
            raise ValueError(
                f"extra_stats[{name!r}] must return shape [{len(logits)}], one number for each row "
                f"of logits, got {list(values.shape)}; reduce over dim=-1"
            )
        columns.append(checks.moved(values.detach().to(torch.float32), logits.device))
    return columns
