"""
How well confidences tell right answers from wrong ones.

`correct` is True for a right answer, and a higher `confidence` means more likely right.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import metrics

from stepdiv.toolkit.classifiers.labels import as_labels


def as_confidences(values: ArrayLike, name: str = "confidence") -> NDArray[np.float64]:
    try:
        numbers = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        numbers = np.zeros(0)
    if numbers.ndim != 1 or not len(numbers) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be a flat, non-empty list of finite numbers")
    return numbers


def as_probabilities(values: ArrayLike, name: str = "confidence") -> NDArray[np.float64]:
    numbers = as_confidences(values, name)
    if numbers.min() < 0 or numbers.max() > 1:
        raise ValueError(f"{name} must be in [0, 1], got {numbers.min()} to {numbers.max()}")
    return numbers


def _checked(
    correct: ArrayLike, confidence: ArrayLike, both_classes: bool = True
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    values = as_confidences(confidence)
    return as_labels(correct, len(values), "correct", both_classes), values


def auroc(correct: ArrayLike, confidence: ArrayLike) -> float:
    """The chance that a right answer has a higher confidence than a wrong one."""
    return float(metrics.roc_auc_score(*_checked(correct, confidence)))


def resampled_aurocs(
    correct: ArrayLike, confidence: ArrayLike, groups: Sequence[Any] | None, seed: int
) -> NDArray[np.float64]:
    """The AUROCs of 2,000 bootstrap samples of the groups. One seed gives the same samples."""
    right, values = _checked(correct, confidence)
    names = np.arange(len(right)) if groups is None else np.array([repr(g) for g in groups])
    if len(names) != len(right):
        raise ValueError(f"there are {len(names)} groups for {len(right)} confidences")
    group, level = (np.unique(x, return_inverse=True)[1] for x in (names, values))
    size, random, found = group.max() + 1, np.random.default_rng(seed), []
    for _ in range(2000):
        copies = np.bincount(random.integers(size, size=size), minlength=size)[group]
        good, bad = np.bincount(level, copies * right), np.bincount(level, copies * ~right)
        if pairs := good.sum() * bad.sum():
            found.append((good * (np.cumsum(bad) - bad / 2)).sum() / pairs)
    return np.array(found)


def auroc_interval(
    correct: ArrayLike, confidence: ArrayLike, groups: Sequence[Any] | None = None, seed: int = 0
) -> tuple[float, float]:
    """A 95% bootstrap interval. With `groups`, each answer's problem, whole problems are drawn."""
    low, high = np.quantile(resampled_aurocs(correct, confidence, groups, seed), [0.025, 0.975])
    return float(low), float(high)


def fpr_at_recall(correct: ArrayLike, confidence: ArrayLike, recall: float = 0.9) -> float:
    """The share of right answers that are flagged when `recall` of the wrong ones are caught."""
    right, values = _checked(correct, confidence)
    if not 0 <= recall <= 1:
        raise ValueError(f"recall must be from 0 to 1, got {recall}")
    flagged, caught, _ = metrics.roc_curve(~right, -values, drop_intermediate=False)
    return float(flagged[caught >= recall - 1e-12].min())


def bin_of(probabilities: NDArray[np.float64], bins: int) -> NDArray[np.intp]:
    """Among equal bins (lo, hi], with 0 in the first."""
    return np.searchsorted(np.arange(1, bins) / bins, probabilities)


def accepted_and_wrong(
    right: NDArray[np.bool_], confidence: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Counts at each threshold, from the highest down. None can part equal confidences."""
    level = np.unique(-confidence, return_inverse=True)[1]
    return np.cumsum(np.bincount(level)), np.cumsum(np.bincount(level, ~right))


def ece(correct: ArrayLike, confidence: ArrayLike, bins: int = 10) -> float:
    """Expected calibration error over equal bins (lo, hi] of confidence, weighted by their size."""
    right, values = _checked(correct, as_probabilities(confidence), both_classes=False)
    if bins < 1:
        raise ValueError(f"bins must be at least 1, got {bins}")
    return float(np.abs(np.bincount(bin_of(values, bins), right - values)).sum() / len(values))


def coverage_at_risk(correct: ArrayLike, confidence: ArrayLike, risk: float = 0.1) -> float:
    """
    The largest share of answers that a threshold accepts with at most `risk` of them wrong.

    The threshold is chosen with hindsight. `Gate` gives one that holds on new problems.
    """
    right, values = _checked(correct, confidence, both_classes=False)
    if not 0 <= risk <= 1:
        raise ValueError(f"risk must be from 0 to 1, got {risk}")
    accepted, errors = accepted_and_wrong(right, values)
    return float(accepted[errors / accepted <= risk].max(initial=0) / len(right))


def flawed_reasoning_recall(
    correct: ArrayLike, confidence: ArrayLike, flawed: ArrayLike, threshold: float = 0.5
) -> float:
    """Of the right answers that have a wrong step, the share that score under `threshold`."""
    right, values = _checked(correct, confidence, both_classes=False)
    lucky = right & as_labels(flawed, len(right), "flawed", both_classes=False)
    if not lucky.any():
        raise ValueError("no answer is both right and flawed, so there is nothing to recall")
    return float((values[lucky] < threshold).mean())
