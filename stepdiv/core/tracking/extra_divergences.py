"""The user's own divergences between steps: their names, and their results."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.rows import Rows
from stepdiv.core.tracking.extra_stats import one_for_each_row, parse_functions

ExtraDivergences = Mapping[str, Callable[[Tensor, Tensor], Tensor]]

_PAIRS_AT_ONCE = 16


def parse_extra_divergences(given: ExtraDivergences | None) -> ExtraDivergences:
    form = "two [N, V] tensors of probabilities to [N] numbers"
    return parse_functions(given, "extra_divergences", MEASURES, form)


def compute(functions: ExtraDivergences, log_p: Rows, log_q: Rows) -> Tensor:
    """[functions, pairs]. A pair whose distributions are NaN gives NaN, whatever they say."""
    results = []
    for start in range(0, log_p.size, _PAIRS_AT_ONCE):
        p, q = (side.take(slice(start, start + _PAIRS_AT_ONCE)).exp() for side in (log_p, log_q))
        values = [
            one_for_each_row(function(p, q), p, f"extra_divergences[{name!r}]")
            for name, function in functions.items()
        ]
        results.append(torch.stack(values).masked_fill((p[:, 0] + q[:, 0]).isnan(), torch.nan))
    return torch.cat(results, 1)


def try_out(functions: ExtraDivergences, width: int, device: torch.device) -> None:
    """Before the first token, since a function that raised between two steps would lose them."""
    uniform = Rows(torch.full((2, width), 1 / width, device=device).log())
    compute(functions, uniform, uniform)
