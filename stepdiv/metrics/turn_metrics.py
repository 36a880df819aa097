"""How confidence behaves over the turns of dialogues. Each argument has a list a dialogue."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from stepdiv.core.ops import whole_number
from stepdiv.metrics.answer_metrics import as_confidences, as_probabilities
from stepdiv.metrics.arguments import as_labels


def info_ece(correct: Sequence[ArrayLike], confidence: Sequence[ArrayLike], bins: int = 5) -> float:
    """
    Calibration by how much has been told. Turn i of L has the level i/L, and levels fall in equal
    bins (lo, hi]. This is the plain mean of |accuracy − mean confidence| over the bins in use.
    """
    bins = whole_number(bins, "bins", least=1)
    if len(correct) != len(confidence) or not len(correct):
        raise ValueError(
            f"correct has {len(correct)} dialogues and confidence {len(confidence)}; "
            "they must have the same number, and at least one"
        )
    gaps, turns = np.zeros((2, bins))
    for i, (labels, given) in enumerate(zip(correct, confidence, strict=True)):
        values = as_probabilities(given, f"confidence[{i}]")
        right = as_labels(labels, len(values), f"correct[{i}]", both_classes=False)
        which = (np.arange(1, len(values) + 1) * bins - 1) // len(values)  # exact on a bin's edge
        gaps += np.bincount(which, right - values, bins)
        turns += np.bincount(which, None, bins)
    return float(np.abs(gaps[turns > 0] / turns[turns > 0]).mean())


def monotonicity(confidence: Sequence[ArrayLike]) -> float:
    """
    The mean over dialogues of Kendall's tau-a between confidence and turn: 1 if it always rises,
    and 0 if it stays level. A dialogue of one turn has no order, and is left out.
    """
    taus = []
    for i, given in enumerate(confidence):
        values = as_confidences(given, f"confidence[{i}]")
        if len(values) > 1:
            earlier, later = np.triu_indices(len(values), 1)
            taus.append(np.sign(values[later] - values[earlier]).mean())
    if not taus:
        raise ValueError("confidence must hold a dialogue of at least two turns")
    return float(np.mean(taus))
