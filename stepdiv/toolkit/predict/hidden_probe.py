"""A linear probe that turns thousands of hidden-state values into one feature."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from stepdiv.core.trace import Floats, Trace
from stepdiv.metrics.arguments import Indices
from stepdiv.toolkit.predict import fitting
from stepdiv.toolkit.predict.feature_groups import pooled_hidden_states
from stepdiv.toolkit.predict.features import missing_signal
from stepdiv.toolkit.predict.labels import Splits, out_of_fold
from stepdiv.toolkit.predict.learners import Fitted


def _states(traces: Sequence[Trace], size: int | None = None) -> Floats:
    rows: list[NDArray[np.float32]] = []
    for i, trace in enumerate(traces):
        try:
            rows.append(pooled_hidden_states(trace))
        except KeyError as column:
            raise missing_signal(i, "hidden", column) from None
        if len(rows[-1]) != (size := size or len(rows[0])):
            raise ValueError(
                f"trace {i} has hidden states of size {len(rows[-1]) // 3}, and {size // 3} was "
                "expected: they come from another model"
            )
    return np.array(rows, np.float64).reshape(len(rows), size or 0)


def fit_probe(
    traces: Sequence[Trace], right: NDArray[np.bool_], weights: Floats, splits: Splits
) -> tuple[Fitted, Floats]:
    """The probe, and each trace's score from a probe that did not see its problem."""
    states = _states(traces)
    scaling = fitting.fit_scaling(states, weights)
    x = fitting.scaled(scaling, states)

    def slopes(rows: Indices | slice) -> Floats:
        return Ridge(1.5 * x.shape[1]).fit(x[rows], right[rows].astype(float), weights[rows]).coef_

    def predict(train: Indices, test: Indices) -> Floats:
        return (x[test] - np.average(x[train], 0, weights[train])) @ slopes(train)

    probe = {"scaling": scaling, "weights": slopes(slice(None))}
    return probe, out_of_fold(predict, splits, len(x))


def apply_probe(probe: Fitted, traces: Sequence[Trace]) -> Floats:
    states = _states(traces, len(probe["weights"]))
    return fitting.scaled(probe["scaling"], states) @ probe["weights"]
