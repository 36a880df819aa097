"""One layer's hidden states, pooled by step."""

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.trace.trace import Trace, holds_digit


def pool(trace: Trace, states: Tensor, layer: int) -> None:
    """Add [S, H] means of each step's included tokens, of those with a digit, and of its last."""
    step, included = trace.tokens["step"], trace.tokens["included"]
    counted = np.flatnonzero(included)
    last = np.zeros_like(included)
    last[counted[np.diff(step[counted], append=-1) != 0]] = True
    kinds = {
        "hidden": included,
        "hidden/digits": included & holds_digit(trace),
        "hidden/last": last,
    }
    lengths = trace.steps["length"].tolist()
    for name, chosen in kinds.items():
        weights = torch.from_numpy(chosen).to(states.device, torch.float32).split(lengths)
        pairs = zip(weights, states.split(lengths), strict=True)
        means = [weight @ own.float() / weight.sum() for weight, own in pairs]
        trace.steps[name] = (torch.stack(means) if means else states.float()).cpu().numpy()
    trace.settings["hidden_layer"] = layer
