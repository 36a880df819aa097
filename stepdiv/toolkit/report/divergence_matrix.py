"""Computes every step's divergence from every other, of which a trace keeps only CSD and SFC."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv import entropy, pairwise_divergences
from stepdiv.core.scoring.forward import SplitModel, evaluating
from stepdiv.core.scoring.score import check_fits
from stepdiv.core.scoring.teacher_forcing import LOGITS_AT_ONCE, model_inputs
from stepdiv.core.trace import Trace
from stepdiv.toolkit.classifiers.learners import Floats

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
    split, temperature = SplitModel(model), trace.settings.get("temperature", 1.0)
    check_fits(model, prompt, response)
    inputs, (start,) = model_inputs(model, [prompt], [response])
    states, _ = split.body(**inputs, use_cache=False)
    sums = torch.zeros(trace.n_steps, split.width, device=states.device)
    counted = torch.tensor(np.flatnonzero(trace.tokens["included"]), device=states.device)
    step = torch.tensor(trace.tokens["step"], device=states.device)
    entropies = []
    for some in counted.split(max(1, LOGITS_AT_ONCE // split.width)):
        logits = split.head(states[:, start - 1 + some])[0].float() / temperature
        entropies.append(entropy(logits))
        sums.index_add_(0, step[some], logits.softmax(-1).to(sums.device))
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
