"""Sliding means over a trace's tokens."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def window_means(values: ArrayLike, window: int) -> NDArray[np.float64]:
    """
    The mean of each run of `window` values: entry i is of `values[i : i + window]`.

    Fewer values than the window give one mean of them all, and no values give no mean. A window
    that holds a value which is not finite is NaN.
    """
    if isinstance(window, bool) or not isinstance(window, int | np.integer) or window < 1:
        raise ValueError(f"window must be a whole number of at least 1, got {window!r}")
    numbers = np.asarray(values, np.float64)
    if numbers.ndim != 1:
        raise ValueError(f"values must have one dimension, got shape {list(numbers.shape)}")
    size = max(1, min(int(window), len(numbers)))
    finite = np.isfinite(numbers)
    totals = np.pad(np.cumsum([np.where(finite, numbers, 0), ~finite], 1), ((0, 0), (1, 0)))
    sums, faults = totals[:, size:] - totals[:, :-size]
    return np.where(faults > 0, np.nan, sums / size)
