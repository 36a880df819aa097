"""What stepdiv's classifiers have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin

from stepdiv.core.trace import Floats, Trace, as_traces
from stepdiv.toolkit.predict.confidence import assess, probabilities
from stepdiv.toolkit.predict.labels import labels_of

_UNJUDGED = -1000.0  # a probability of 0, and finite, as scikit-learn's scorers need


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

    def _log_odds(self, traces: list[Trace]) -> Floats:
        """Of traces that `confidence` has checked."""
        raise NotImplementedError

    def decision_function(self, X: Iterable[Trace]) -> Floats:
        """The log-odds that each answer is right; −1000 for a trace that cannot be judged."""
        return np.nan_to_num(np.asarray(assess(X, self).log_odds), nan=_UNJUDGED)

    def predict_proba(self, X: Iterable[Trace]) -> Floats:
        """[traces, 2]: the probabilities of wrong and right; 1 and 0 if it cannot be judged."""
        return probabilities(X, self)

    def predict(self, X: Iterable[Trace]) -> NDArray[np.bool_]:
        return self.decision_function(X) > 0

    def score(self, X: Iterable[Trace], y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy, against `y` or the traces' labels."""
        traces = as_traces(X, "X")
        return super().score(traces, labels_of(traces, y, both_classes=False), sample_weight)
