"""From a matrix with gaps to calibrated log-odds, with every choice made by cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from stepdiv.toolkit.classifiers.labels import Indices
from stepdiv.toolkit.classifiers.learners import KINDS, Fitted, Floats

Splits = Sequence[tuple[Indices, Indices]]


def medians(x: Floats) -> Floats:
    """Of each column's known values; 0 where there are none."""
    return np.nanmedian(np.where(np.isnan(x).all(0), 0, x), 0)


def fit_scaling(x: Floats) -> Fitted:
    fill = medians(x)
    whole = np.where(np.isnan(x), fill, x)
    spread = whole.std(0)
    return {"fill": fill, "mean": whole.mean(0), "scale": np.where(spread > 1e-9, spread, np.inf)}


def scaled(scaling: Fitted, x: Floats) -> Floats:
    """Standardised, and clipped so that one wild value cannot decide alone."""
    whole = np.where(np.isnan(x), scaling["fill"], x)
    return ((whole - scaling["mean"]) / scaling["scale"]).clip(-4, 4)


def fit_calibration(scores: Floats, y: NDArray[np.bool_]) -> list[float]:
    """Platt's slope and intercept, from held-out scores. The order of the scores is kept."""
    known = np.isfinite(scores)
    scores, y = scores[known], y[known]
    if len(set(y)) < 2 or np.ptp(scores) == 0:
        return [1.0, 0.0]
    spread = scores.std()
    model = LogisticRegression().fit((scores / spread)[:, None], y)
    slope = model.coef_[0, 0]
    if slope < 0.05:  # no better than chance: stay near the base rate
        return [0.05 / spread, float(logit(y.mean()) - 0.05 * scores.mean() / spread)]
    return [float(slope / spread), float(model.intercept_[0])]


def calibrated(calibration: Sequence[float], scores: Floats) -> Floats:
    return calibration[0] * scores + calibration[1]


def log_loss(log_odds: Floats, y: NDArray[np.bool_]) -> float:
    return float(np.logaddexp(0, np.where(y, -log_odds, log_odds))[np.isfinite(log_odds)].sum())


def fit_calibrated(
    name: str,
    x: Floats,
    y: NDArray[np.bool_],
    splits: Splits,
    seed: Any,
    choices_of_c: Sequence[float] | None = None,
    emphasis: Floats | float = 1.0,
) -> Fitted:
    if name not in KINDS:
        raise ValueError(f"model must be one of {list(KINDS)}, got {name!r}")
    kind, scaling = KINDS[name], fit_scaling(x)
    x = scaled(scaling, x) * emphasis
    tried = []
    for c in choices_of_c or kind.choices_of_c:
        scores = np.full(len(y), np.nan)
        for train, test in splits:
            scores[test] = kind.score(kind.fit(x[train], y[train], c, seed), x[test])
        calibration = fit_calibration(scores, y)
        tried.append((calibrated(calibration, scores), calibration, c))
    with np.errstate(invalid="ignore"):
        _, calibration, c = min(tried, key=lambda each: log_loss(each[0], y))
    model = {"kind": name, "arrays": kind.fit(x, y, c, seed), "c": c, "emphasis": emphasis}
    return model | {"scaling": scaling, "calibration": calibration}


def log_odds(model: Fitted, x: Floats) -> Floats:
    if not len(x):
        return np.zeros(0)
    x = scaled(model["scaling"], x) * model["emphasis"]
    scores = KINDS[model["kind"]].score(model["arrays"], x)
    return calibrated(model["calibration"], scores)
