"""The kernel that turns a step's sums into ln p."""

import numpy as np
import pytest
import torch

from stepdiv.core.ops import choose, peaked_logits
from stepdiv.core.ops.layout import SUM_SCALE
from stepdiv.core.ops.rows import Rows


@pytest.mark.parametrize("width", [1, 37, 4096, 9008, 20_001])
def test_sums_become_log_probabilities_at_their_places(on, width):
    sums = peaked_logits(5, width).softmax(-1) * 7 * SUM_SCALE
    sums[1, 1::2] = 0  # masked throughout the step
    sums[2] *= 1e-20  # of a class with tiny weights
    sums[3] = 0  # of a class with no token in the step
    sums[4, -1] = torch.nan
    picks, places = [4, 0, 3, 2, 1], [0, 6, 2, 3, 5]
    out = on(torch.ones(7, width))
    backend = choose(on.backend, out)
    backend.log_normalise(Rows(on(sums), on(picks)), Rows(out, on(places)))

    expected = torch.ones(7, width, dtype=torch.float64)
    shares = sums.double() / sums.double().sum(-1, keepdim=True)
    expected[places] = shares.clamp(min=2.0**-126).log()[picks]
    np.testing.assert_allclose(out.cpu(), expected, rtol=2e-7, atol=5e-7, equal_nan=True)
