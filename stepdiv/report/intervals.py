"""95% intervals that count a problem once, however many samples it has."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from stepdiv.core.trace import Floats
from stepdiv.metrics.arguments import Indices

Limits = tuple[float, float]
UNLIMITED, UNIT = (-np.inf, np.inf), (0.0, 1.0)


def mean_interval(
    values: Floats, problems: Indices, limits: Limits = UNLIMITED
) -> tuple[Floats, Floats, Floats]:
    """
    Each column's mean over its known values, and Student's interval, clustered by problem.

    The interval ends at the limits of what is averaged, since no mean lies beyond them.
    """
    known = np.isfinite(values)
    sums, counts = np.zeros((2, problems.max(initial=0) + 1, values.shape[1]))
    np.add.at(sums, problems, np.where(known, values, 0))
    np.add.at(counts, problems, known)
    clusters = (counts > 0).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = sums.sum(0) / counts.sum(0)
        spread = ((sums - counts * mean) ** 2).sum(0) * clusters / (clusters - 1)
        half = stats.t.ppf(0.975, clusters - 1) * np.sqrt(spread) / counts.sum(0)
    low, high = np.clip([mean - half, mean + half], *limits)
    return mean, np.minimum(low, mean), np.maximum(high, mean)


def share_interval(right: NDArray[np.bool_], problems: Indices) -> tuple[float, float, float]:
    """The share that is right, and Wilson's interval as if each problem's samples all agreed."""
    if not len(right):
        return np.nan, np.nan, np.nan
    share, z = right.mean(), stats.norm.ppf(0.975)
    weight = z**2 * (np.bincount(problems) ** 2).sum() / len(right) ** 2
    centre = (share + weight / 2) / (1 + weight)
    half = np.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return share, min(centre - half, share), max(centre + half, share)
