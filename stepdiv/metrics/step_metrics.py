"""How well the first wrong step is found."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def first_error_f1(
    first_error: ArrayLike, predicted: ArrayLike, *, sample_weight: Any = None
) -> float:
    """
    ProcessBench's F1: the harmonic mean of the accuracies on flawed solutions and on clean ones.

    Each entry is the first wrong step, counted from 0, or −1 if there is none.
    """
    truth, guess = np.asarray(first_error), np.asarray(predicted)
    if truth.shape != guess.shape:
        raise ValueError(f"there are {truth.size} true first errors and {guess.size} predicted")
    if (truth < 0).all() or (truth >= 0).all():
        raise ValueError("first_error must hold both flawed solutions and clean ones (-1)")
    weights = np.ones(truth.shape) if sample_weight is None else np.asarray(sample_weight)
    flawed = np.average(truth == guess, weights=weights * (truth >= 0))
    clean = np.average(guess < 0, weights=weights * (truth < 0))
    return float(2 * flawed * clean / (flawed + clean)) if flawed + clean else 0.0
