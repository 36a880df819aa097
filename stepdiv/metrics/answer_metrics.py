"""
How well confidences tell right answers from wrong ones.

`correct` is True for a right answer, and a higher `confidence` means more likely right.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import metrics

from stepdiv.core.trace.bootstrap import Interval, Metric, bootstrap, known
from stepdiv.metrics.arguments import Indices, as_labels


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


def auroc_of_rows(right: NDArray[np.bool_], confidences: ArrayLike) -> Metric:
    """The mean AUROC of one or more lists of confidences. It sorts once, for all the draws."""
    levels = [np.unique(each, return_inverse=True)[1] for each in np.atleast_2d(confidences)]

    def area(level: Indices, labels: NDArray[np.bool_]) -> float:
        good, bad = np.bincount(level, labels), np.bincount(level, ~labels)
        pairs = good.sum() * bad.sum()
        return (good * (np.cumsum(bad) - bad / 2)).sum() / pairs if pairs else np.nan

    return lambda rows: sum(area(level[rows], right[rows]) for level in levels) / len(levels)


def group_keys(groups: Iterable[Any]) -> list[str]:
    """Text for each, so that groups of any types can be sorted."""
    return [repr(group) for group in groups]


def auroc_interval(
    correct: ArrayLike, confidence: ArrayLike, groups: Sequence[Any] | None = None, seed: int = 0
) -> tuple[float, float]:
    """
    A 95% bootstrap interval. With `groups`, each answer's problem, whole problems are drawn.

    It is NaN unless five problems have a right answer and five a wrong one.
    """
    right, values = _checked(correct, confidence)
    keys = range(len(right)) if groups is None else group_keys(groups)
    if len(keys) != len(right):
        raise ValueError(f"there are {len(keys)} groups for {len(right)} confidences")
    return bootstrap(auroc_of_rows(right, values), keys, seed, classes=right)[1:]


def mean_auroc(right: NDArray[np.bool_], confidences: ArrayLike, groups: NDArray[Any]) -> Interval:
    """Of one or more lists of confidences, none of them missing."""
    return bootstrap(auroc_of_rows(right, confidences), group_keys(groups.tolist()), classes=right)


def auroc_with_interval(correct: ArrayLike, confidence: ArrayLike, groups: ArrayLike) -> Interval:
    """Of the confidences that are not missing; NaN if they are of one class."""
    values, right, own = known(confidence, correct, groups)
    return mean_auroc(right.astype(bool), values, own)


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
    """Of the right answers that have a wrong step, the share that are under `threshold`."""
    right, values = _checked(correct, confidence, both_classes=False)
    lucky = right & as_labels(flawed, len(right), "flawed", both_classes=False)
    if not lucky.any():
        raise ValueError("no answer is both right and flawed, so there is nothing to recall")
    return float((values[lucky] < threshold).mean())
