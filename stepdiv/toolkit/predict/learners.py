"""
The kinds of classifier. Each is fitted by its own library, and kept and applied as plain arrays,
so that a saved model needs no pickle and does not depend on that library's version.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from sklearn.utils import check_random_state

from stepdiv._extras import optional
from stepdiv.core.trace import Floats

Fitted = dict[str, Any]


class Kind(NamedTuple):
    fit: Callable[[Floats, NDArray[np.bool_], Floats, float, Any], Fitted]
    """Takes standardised features, labels, sample weights, a regularisation C and a seed."""
    score: Callable[[Fitted, Floats], Floats]
    """Higher for right answers. It is calibrated afterwards."""
    choices_of_c: tuple[float, ...] = (1.0,)


def _fit_logistic(x: Floats, y: NDArray[np.bool_], weights: Floats, c: float, seed: Any) -> Fitted:
    model = LogisticRegression(C=c, max_iter=1000).fit(x, y, weights)
    return {"weights": model.coef_[0], "intercept": float(model.intercept_[0])}


def _score_logistic(fitted: Fitted, x: Floats) -> Floats:
    return x @ fitted["weights"] + fitted["intercept"]


def _fit_svm(x: Floats, y: NDArray[np.bool_], weights: Floats, c: float, seed: Any) -> Fitted:
    gamma = 0.25 / x.shape[1]
    balanced = weights * (weights.sum() / (2 * np.bincount(y, weights)))[y.astype(int)]
    model = SVC(C=c, gamma=gamma).fit(x, y, balanced)
    linear = {"weights": model.dual_coef_[0], "intercept": float(model.intercept_[0])}
    return linear | {"vectors": model.support_vectors_, "gamma": gamma}


def _score_svm(fitted: Fitted, x: Floats) -> Floats:
    return _score_logistic(fitted, rbf_kernel(x, fitted["vectors"], gamma=fitted["gamma"]))


def _fit_forest(x: Floats, y: NDArray[np.bool_], weights: Floats, c: float, seed: Any) -> Fitted:
    forest = RandomForestClassifier(100, min_samples_leaf=max(1, min(5, len(y) // 10)))
    # A forest that is given weights draws other samples from its seed, even if they are all 1.
    forest.set_params(random_state=seed).fit(x, y, None if (weights == 1).all() else weights)
    trees = [each.tree_ for each in forest.estimators_]
    sizes = [tree.node_count for tree in trees]
    roots = np.cumsum(sizes) - sizes
    nodes = {
        name: np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("feature", "threshold", "children_left", "children_right", "value")
    }
    children = np.stack([nodes["children_left"], nodes["children_right"]])
    # A leaf is its own child, so that every tree can be walked for the same number of levels.
    children = np.where(children < 0, np.arange(sum(sizes)), children + np.repeat(roots, sizes))
    return {
        "roots": roots,
        "children": children,
        "feature": nodes["feature"].clip(0),
        "threshold": nodes["threshold"],
        "right": nodes["value"][:, 0, 1],
        "depth": max(tree.max_depth for tree in trees),
    }


def _score_forest(fitted: Fitted, x: Floats) -> Floats:
    at = np.tile(fitted["roots"], (len(x), 1))
    for _ in range(fitted["depth"]):
        values = np.take_along_axis(x.astype(np.float32), fitted["feature"][at], 1)
        at = fitted["children"][(values > fitted["threshold"][at]).astype(int), at]
    return logit(fitted["right"][at].mean(1).clip(0.005, 0.995))


def _fit_xgboost(x: Floats, y: NDArray[np.bool_], weights: Floats, c: float, seed: Any) -> Fitted:
    xgboost = optional("xgboost", "xgboost")
    seed = seed if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31)
    settings = {"objective": "binary:logistic", "max_depth": 2, "eta": 0.05, "seed": seed}
    settings |= {"subsample": 0.7, "colsample_bytree": 0.5, "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(x, y, weight=weights), 150)
    return {"ubjson": np.frombuffer(booster.save_raw("ubj"), np.uint8)}


def _score_xgboost(fitted: Fitted, x: Floats) -> Floats:
    booster = optional("xgboost", "xgboost").Booster(
        {"nthread": 1}, model_file=bytearray(fitted["ubjson"])
    )
    return booster.inplace_predict(x, predict_type="margin").astype(np.float64)


KINDS = {
    "logistic": Kind(_fit_logistic, _score_logistic, (0.01, 0.03, 0.1, 1.0)),
    "svm": Kind(_fit_svm, _score_svm, (0.3, 1.0, 3.0)),
    "forest": Kind(_fit_forest, _score_forest),
    "xgboost": Kind(_fit_xgboost, _score_xgboost),
}
