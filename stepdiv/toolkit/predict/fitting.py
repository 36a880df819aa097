"""From a matrix with gaps to calibrated log-odds, with every choice made by cross-validation."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from stepdiv.core.trace import Floats
from stepdiv.metrics.arguments import Indices
from stepdiv.toolkit.predict.labels import Splits, out_of_fold
from stepdiv.toolkit.predict.learners import KINDS, Fitted

_PRIOR_SPREADS = np.array([0.3, 1.0])


def medians(x: Floats) -> Floats:
    """Of each column's known values; 0 where there are none."""
    return np.nanmedian(np.where(np.isnan(x).all(0), 0, x), 0)


def _mean_and_spread(x: Floats, weights: Floats | None) -> tuple[Any, Any]:
    mean = np.average(x, 0, weights)
    return mean, np.sqrt(np.average((x - mean) ** 2, 0, weights))


def fit_scaling(x: Floats, weights: Floats | None = None) -> Fitted:
    fill = medians(x)
    mean, spread = _mean_and_spread(np.where(np.isnan(x), fill, x), weights)
    return {"fill": fill, "mean": mean, "scale": np.where(spread > 1e-9, spread, np.inf)}


def scaled(scaling: Fitted, x: Floats) -> Floats:
    """Standardised, and clipped so that one wild value cannot decide alone."""
    whole = np.where(np.isnan(x), scaling["fill"], x)
    return ((whole - scaling["mean"]) / scaling["scale"]).clip(-4, 4)


def fit_calibration(
    scores: Floats, y: NDArray[np.bool_], weights: Floats | None = None
) -> list[float]:
    """Platt's slope and intercept, from held-out scores. The order of the scores is kept."""
    known = np.isfinite(scores)
    scores, y, weights = scores[known], y[known], None if weights is None else weights[known]
    if len(set(y)) < 2:
        return [1.0, 0.0]
    if np.ptp(scores) == 0:  # they say nothing, so they stand for the base rate
        return [1.0, float(logit(np.average(y, 0, weights)) - scores[0])]
    mean, spread = _mean_and_spread(scores, weights)
    model = LogisticRegression().fit((scores / spread)[:, None], y, weights)
    slope = model.coef_[0, 0]
    if slope < 0.05:  # no better than chance: stay near the base rate
        return [0.05 / spread, float(logit(np.average(y, 0, weights)) - 0.05 * mean / spread)]
    return [float(slope / spread), float(model.intercept_[0])]


def fit_correction(log_odds: Floats, y: NDArray[np.bool_]) -> list[float]:
    """
    A slope and an intercept for log-odds that are roughly right, from few labels.

    Fifty labels say little of the slope, so a prior holds it near 1.
    """

    def loss(change: Floats) -> float:
        corrected = np.exp(change[0]) * log_odds + change[1]
        return log_loss(corrected, y, np.ones(len(y))) + ((change / _PRIOR_SPREADS) ** 2).sum() / 2

    log_slope, intercept = minimize(loss, np.zeros(2)).x
    return [float(np.exp(log_slope)), float(intercept)]


def calibrated(calibration: Sequence[float], scores: Floats) -> Floats:
    return calibration[0] * scores + calibration[1]


def log_loss(log_odds: Floats, y: NDArray[np.bool_], weights: Floats) -> float:
    known = np.isfinite(log_odds)
    return float((np.logaddexp(0, np.where(y, -log_odds, log_odds)[known]) * weights[known]).sum())


def fit_calibrated(
    name: str,
    x: Floats,
    y: NDArray[np.bool_],
    weights: Floats,
    splits: Splits,
    seed: Any,
    choices_of_c: Sequence[float] | None = None,
    emphasis: Floats | float = 1.0,
) -> Fitted:
    if name not in KINDS:
        raise ValueError(f"model must be one of {list(KINDS)}, got {name!r}")
    kind, scaling = KINDS[name], fit_scaling(x, weights)
    x = scaled(scaling, x) * emphasis

    def predict(c: float, train: Indices, test: Indices) -> Floats:
        return kind.score(kind.fit(x[train], y[train], weights[train], c, seed), x[test])

    tried = []
    for c in choices_of_c or kind.choices_of_c:
        scores = out_of_fold(functools.partial(predict, c), splits, len(y))
        calibration = fit_calibration(scores, y, weights)
        tried.append((log_loss(calibrated(calibration, scores), y, weights), calibration, c))
    _, calibration, c = min(tried, key=lambda each: each[0])
    model = {"kind": name, "arrays": kind.fit(x, y, weights, c, seed), "c": c, "emphasis": emphasis}
    return model | {"scaling": scaling, "calibration": calibration}


def log_odds(model: Fitted, x: Floats) -> Floats:
    if not len(x):
        return np.zeros(0)
    x = scaled(model["scaling"], x) * model["emphasis"]
    scores = KINDS[model["kind"]].score(model["arrays"], x)
    return calibrated(model["calibration"], scores)
