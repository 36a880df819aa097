"""Every row against every other, from a backend's row-by-row divergences."""

import torch
from torch import Tensor

from stepdiv.core.ops.dispatch import Backend
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.rows import as_rows


def exchanged(measures: Tensor) -> Tensor:
    """[len(MEASURES), ...] values for (p, q), as those for (q, p)."""
    kl, reverse_kl, js, hellinger, cosine, entropy_diff = measures
    return torch.stack([reverse_kl, kl, js, hellinger, cosine, -entropy_diff])


def compare_all(backend: Backend, logits: Tensor) -> Tensor:
    """The [len(MEASURES), ..., S, S] divergences of [..., S, V] logits."""
    leading, size, device = logits.shape[:-2], logits.shape[-2], logits.device
    # Only pairs with i <= j are computed; the rest mirror them.
    i, j = torch.triu_indices(size, size, device=device)
    starts = torch.arange(leading.numel(), device=device)[:, None] * size
    rows = as_rows(logits)
    p, q = rows.select((starts + i).flatten()), rows.select((starts + j).flatten())
    upper = backend.divergences(p, q).view(len(MEASURES), len(starts), len(i))
    out = upper.new_empty((len(MEASURES), len(starts), size, size))
    out[:, :, j, i] = exchanged(upper)
    out[:, :, i, j] = upper
    return out.view(len(MEASURES), *leading, size, size)
