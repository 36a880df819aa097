"""Computes every step's divergence from every other, of which a trace keeps only CSD and SFC."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv import pairwise_divergences, token_stats
from stepdiv.core.scoring import check_fits, evaluating, output_layer, teacher_force
from stepdiv.core.trace import Floats, Trace

_SAME_ENTROPY = 0.1
"""Half precision moves the tokens' entropies by a smaller share than this, another model more."""


def _check_same(trace: Trace, entropies: Tensor) -> None:
    own = trace.tokens["entropy"][trace.tokens["included"]]
    gap, size = np.nansum(abs(entropies.cpu().numpy() - own)), np.nansum(own) + 0.1
    if gap > _SAME_ENTROPY * size:
        made = {name: trace.settings.get(name) for name in ("model", "logits")}
        raise ValueError(
            f"this model's token entropies are {gap / size:.0%} off the trace's, which was made "
            f"with {made}; it takes the same model, raw logits, and a trace that was not joined"
        )


def _step_distributions(model: Any, trace: Trace) -> Tensor:
    """[S, V] ln p."""
    prompt, response = trace.prompt_ids.tolist(), trace.token_ids.tolist()
    temperature = trace.settings.get("temperature", 1.0)
    output_layer(model)  # refuses what is not a language model
    check_fits(model, prompt, response)
    forced = teacher_force(model, [prompt], [response])
    split, (states,) = forced.split, forced.predicting
    sums = torch.zeros(trace.n_steps, split.width, device=states.device)
    counted = torch.tensor(np.flatnonzero(trace.tokens["included"]), device=states.device)
    step = torch.tensor(trace.tokens["step"], device=states.device)
    entropies = []
    for chunk, logits in split.logits(states[counted]):
        stats = token_stats(logits, temperature=temperature)
        p = (logits.float() / temperature - stats.logsumexp[:, None]).exp()
        sums.index_add_(0, step[counted[chunk]], p.to(sums.device))
        entropies.append(stats.entropy)
    _check_same(trace, torch.cat(entropies))
    return (sums / sums.sum(-1, keepdim=True)).clamp(min=2.0**-126).log()


def recomputed(model: Any, trace: Trace, measure: str) -> Floats:
    """[S, S] from one pass of the model over the trace, which must give its token entropies."""
    if not trace.tokens["included"].any():
        raise ValueError("this trace has no token that the model chose")
    if not len(trace.prompt_ids):
        raise ValueError("this trace has no prompt_ids, so the model cannot be run over it again")
    with evaluating(model):
        pairs = pairwise_divergences(_step_distributions(model, trace))
    return getattr(pairs, measure).cpu().numpy()
