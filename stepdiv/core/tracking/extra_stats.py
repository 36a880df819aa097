"""The user's own statistics of each token: their names, and their results."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.tracking.callbacks import Step
from stepdiv.core.tracking.log import record_type

ExtraStats = Mapping[str, Callable[[Tensor], Tensor]]
Function = TypeVar("Function")

_TAKEN = {
    *(record_type().names or ()),
    *(field.name for field in dataclasses.fields(Step)),
    *("included", "offset", "thinking", "token_id", "turn", "weight"),
}


def parse_functions(
    given: Mapping[str, Function] | None, option: str, taken: Container[str], form: str
) -> dict[str, Function]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f'{option} must be a dict of functions, such as {{"mine": f}}; got {given!r}'
        )
    for name, function in given.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"each of {option} needs a name without a slash, got {name!r}")
        if name in taken:
            raise ValueError(f"stepdiv uses the name {name!r}; choose another in {option}")
        if not callable(function):
            raise TypeError(f"{option}[{name!r}] must be a function from {form}, got {function!r}")
    return dict(given)


def parse_extra_stats(given: ExtraStats | None) -> ExtraStats:
    return parse_functions(given, "extra_stats", _TAKEN, "[B, V] logits to [B] numbers")


def one_for_each_row(values: object, rows: Tensor, name: str) -> Tensor:
    """What the function of that name returned for the rows, as float32 on their device."""
    if not isinstance(values, Tensor) or values.is_complex():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} must return a tensor of real numbers, got {kind}")
    if values.shape != rows.shape[:1]:
        raise ValueError(
            f"{name} must return shape [{len(rows)}], one number for each row, got "
            f"{list(values.shape)}; reduce over dim=-1"
        )
    return checks.moved(values.detach().to(torch.float32), rows.device)


def compute(extra_stats: ExtraStats, logits: Tensor) -> list[Tensor]:
    return [
        one_for_each_row(function(logits), logits, f"extra_stats[{name!r}]")
        for name, function in extra_stats.items()
    ]
