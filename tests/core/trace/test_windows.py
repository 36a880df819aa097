from math import nan

import numpy as np
import pytest

from stepdiv.core.trace.windows import window_means


@pytest.mark.parametrize(
    ("values", "window", "means"),
    [
        ([1, 2, 6, 8], 2, [1.5, 4, 7]),
        ([1, 2, 6], 3, [3]),
        ([1, 2], 2048, [1.5]),
        ([], 2, []),
        ([1, nan, 3, 5], 2, [nan, nan, 4]),
    ],
)
def test_means(values, window, means):
    np.testing.assert_array_equal(window_means(values, window), np.array(means, float), strict=True)


@pytest.mark.parametrize("window", [0, 2.5, True])
def test_a_wrong_window(window):
    with pytest.raises(ValueError, match="window must be"):
        window_means([1, 2], window)
