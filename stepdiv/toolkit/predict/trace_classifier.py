"""What stepdiv's classifiers have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.trace import Trace, as_traces
from stepdiv.toolkit.predict.drift import Reservoir, warn_of_drift
from stepdiv.toolkit.predict.labels import labels_of


class TakesTraces:
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.two_d_array = False
        if tags.classifier_tags:
            tags.classifier_tags.multi_class = False
        return tags


class TraceClassifier(TakesTraces, ClassifierMixin, BaseEstimator):
    """A classifier of right (True) and wrong (False), defined by its log-odds."""

    @property
    def classes_(self) -> NDArray[np.bool_]:
        return np.array([False, True])

    def decision_function(self, X: Iterable[Trace]) -> NDArray[np.float64]:
        raise NotImplementedError

    def predict_proba(self, X: Iterable[Trace]) -> NDArray[np.float64]:
        """[traces, 2]: the probabilities that the answer is wrong, and that it is right."""
        right = expit(self.decision_function(X))
        return np.column_stack([1 - right, right])

    def predict(self, X: Iterable[Trace]) -> NDArray[np.bool_]:
        check_is_fitted(self)
        traces = as_traces(X, "X")
        right = self.decision_function(traces) > 0
        warn_of_drift(self, Reservoir(traces))
        return right

    def score(self, X: Iterable[Trace], y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy, against `y` or the traces' labels."""
        traces = as_traces(X, "X")
        return super().score(traces, labels_of(traces, y, both_classes=False), sample_weight)
