"""Divergences between distributions that each name a few tokens of many, in linear memory."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace.trace import Columns, Floats

_FLOOR = 2.0**-126
"""The least that a probability counts for inside KL's logarithm."""


class Distributions(NamedTuple):
    """The entries of a matrix that are not 0, in order. Each row adds up to 1, or is empty."""

    places: NDArray[np.int64]
    """The row times the width, plus the column."""
    p: Floats
    shape: tuple[int, int]

    @classmethod
    def summed(
        cls,
        row: NDArray[np.int64],
        columns: NDArray[np.int32],
        masses: Floats,
        shape: tuple[int, int],
    ) -> Self:
        """From [T] rows, and [T, k] columns and masses."""
        present = masses > 0
        places, slots = np.unique((row[:, None] * shape[1] + columns)[present], return_inverse=True)
        sums, rows = np.bincount(slots, masses[present]), places // shape[1]
        return cls(places, sums / np.bincount(rows, sums)[rows], shape)


def between_rows(given: Distributions, partners: NDArray[np.int64]) -> Columns:
    """
    Each measure of row i, as p, against row `partners[i]`, for every row but the last.

    Only the entries that both rows have need a term each. The others enter through their total.
    """
    size, width = given.shape
    rows, logs = given.places // width, np.log(given.p.clip(_FLOOR))
    mass, entropy, squares = (
        np.bincount(rows, terms, size) for terms in (given.p, -given.p * logs, given.p**2)
    )
    rows = rows[: rows.searchsorted(size - 1)]
    wanted = given.places[: len(rows)] + (partners[rows] - rows) * width
    in_q = given.places.searchsorted(wanted).clip(max=len(given.places) - 1)
    in_p = np.flatnonzero(given.places[in_q] == wanted)
    in_q, rows = in_q[in_p], rows[in_p]
    p, q, log_p, log_q = given.p[in_p], given.p[in_q], logs[in_p], logs[in_q]

    def total(terms: Floats) -> Floats:
        return np.bincount(rows, terms, size - 1).astype(np.float64)

    only_p, only_q = (mass[:-1] - total(p)).clip(0), (mass[partners] - total(q)).clip(0)
    log_m, alone = np.log((p + q) / 2), only_p + only_q
    with np.errstate(invalid="ignore"):
        measures = {
            "kl": (-entropy[:-1] - total(p * log_q) - only_p * math.log(_FLOOR)).clip(0),
            "reverse_kl": (-entropy[partners] - total(q * log_p) - only_q * math.log(_FLOOR)).clip(
                0
            ),
            "js": (total(p * (log_p - log_m) + q * (log_q - log_m)) + alone * math.log(2)) / 2,
            "hellinger": np.sqrt((total((np.sqrt(p) - np.sqrt(q)) ** 2) + alone) / 2),
            "cosine": total(p * q) / np.sqrt(squares[:-1] * squares[partners]),
            "entropy_diff": entropy[partners] - entropy[:-1],
        }
    known = (mass[:-1] > 0) & (mass[partners] > 0)
    return {name: np.where(known, x, np.nan).astype(np.float32) for name, x in measures.items()}
