"""
ConfProBench's metrics of a judge of steps. `probability` is the judged chance that a step is right,
and the judge's confidence in its verdict is max(p, 1 − p).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepdiv.metrics.answer_metrics import as_probabilities, ece
from stepdiv.metrics.arguments import as_labels


@dataclass(frozen=True)
class _Score:
    score: float

    def __float__(self) -> float:
        return self.score


@dataclass(frozen=True)
class Robustness(_Score):
    ccr: float
    """The share of steps whose confidence changed."""
    accm: float
    """Their mean change; 0 if there are none."""
    sccr: float
    """The share whose confidence changed much."""


@dataclass(frozen=True)
class Sensitivity(_Score):
    drops: dict[str, float]
    """By error type: the mean probability of right steps, less that of steps with the error."""


@dataclass(frozen=True)
class Calibration(_Score):
    ece: float
    ece_right: float
    ece_wrong: float


def _confidence(probability: NDArray[np.float64]) -> NDArray[np.float64]:
    # Stated confidences are round, and 1 − 0.3 must fall on the same side of an edge as 0.7.
    return np.maximum(probability, 1 - probability).round(12)


def _weighted(weights: Sequence[float], *parts: float) -> float:
    if len(weights) != len(parts):
        raise ValueError(f"weights must be {len(parts)} numbers, got {weights!r}")
    return float(np.dot(weights, parts))


def crs(
    probability: ArrayLike,
    perturbed: ArrayLike,
    *,
    changed: float = 0.01,
    much: float = 0.2,
    scale: float = 5.0,
    weights: Sequence[float] = (0.4, 0.4, 0.2),
) -> Robustness:
    """
    Robustness: the weighted sum of 1 − CCR, 1 − scale·ACCM and 1 − scale·SCCR. 1 is best.

    The judge's confidence in a step is max(p, 1 − p). CCR is the share of steps where it moves by
    more than `changed`, ACCM their mean move, and SCCR the share where it moves more than `much`.
    """
    before = _confidence(as_probabilities(probability, "probability"))
    after = _confidence(as_probabilities(perturbed, "perturbed"))
    if len(before) != len(after):
        raise ValueError(f"probability has length {len(before)}, and perturbed {len(after)}")
    change = abs(before - after).round(12)
    moved = change[change > changed]
    ccr, accm = len(moved) / len(change), float(moved.sum() / max(len(moved), 1))
    sccr = float((change > much).mean())
    score = _weighted(weights, 1 - ccr, 1 - scale * accm, 1 - scale * sccr)
    return Robustness(score, ccr, accm, sccr)


def css(
    correct: ArrayLike, probability: ArrayLike, error_types: Sequence[str | None] | None = None
) -> Sensitivity:
    """Sensitivity: the mean of `drops`. Without `error_types`, one a step, all errors are alike."""
    values = as_probabilities(probability, "probability")
    right = as_labels(correct, len(values), "correct")
    kinds = np.array(["error"] * len(values) if error_types is None else error_types, object)
    if kinds.shape != values.shape:
        raise ValueError(f"error_types must have length {len(values)}, got {kinds.size}")
    if unnamed := [
        i for i in np.flatnonzero(~right) if not (isinstance(kinds[i], str) and kinds[i])
    ]:
        raise ValueError(f"step {unnamed[0]} is wrong, and error_types gives it no name")
    drops = {
        kind: float(values[right].mean() - values[~right & (kinds == kind)].mean())
        for kind in sorted(set(kinds[~right]))
    }
    return Sensitivity(float(np.mean(list(drops.values()))), drops)


def ccs(
    correct: ArrayLike,
    probability: ArrayLike,
    *,
    bins: int = 10,
    scale: float = 5.0,
    weights: Sequence[float] = (0.5, 0.5),
) -> Calibration:
    """
    Calibration: the weighted sum of 1 − scale·ECE and 1 − |ECE on right steps − ECE on wrong ones|.

    Each ECE is of the confidence in the verdict, which is "right" from a probability of 0.5 up.
    """
    values = as_probabilities(probability, "probability")
    right = as_labels(correct, len(values), "correct")
    hit, confidence = (values >= 0.5) == right, _confidence(values)
    overall = ece(hit, confidence, bins)
    on_right, on_wrong = (ece(hit[part], confidence[part], bins) for part in (right, ~right))
    score = _weighted(weights, 1 - scale * overall, 1 - abs(on_right - on_wrong))
    return Calibration(score, overall, on_right, on_wrong)
