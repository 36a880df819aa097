"""Made-up logits that are shaped like a language model's, for checks and benchmarks."""

import torch
from torch import Tensor


def peaked_logits(*shape: int, seed: int = 0, device: torch.device | str = "cpu") -> Tensor:
    """A broad tail, and in each row up to eight entries that hold most of the probability."""
    random = torch.Generator(device).manual_seed(seed)
    logits = torch.randn(shape, generator=random, device=device).mul_(2.5)
    peaks = (*shape[:-1], min(8, shape[-1]))
    places = torch.randint(shape[-1], peaks, generator=random, device=device)
    heights = 18 + 3 * torch.randn(peaks, generator=random, device=device)
    return logits.scatter_reduce_(-1, places, heights, "amax")
