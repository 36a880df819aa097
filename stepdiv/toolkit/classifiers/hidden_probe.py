"""A linear probe that turns thousands of hidden-state values into one feature."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from stepdiv.core.trace import Trace
from stepdiv.toolkit.classifiers import fitting
from stepdiv.toolkit.classifiers.feature_groups import pooled_hidden_states
from stepdiv.toolkit.classifiers.features import MissingSignal
from stepdiv.toolkit.classifiers.learners import Fitted, Floats


def _states(traces: Sequence[Trace], size: int | None = None) -> Floats:
    rows: list[NDArray[np.float32]] = []
    for i, trace in enumerate(traces):
        try:
            rows.append(pooled_hidden_states(trace))
        except KeyError as column:
            raise MissingSignal(i, "hidden", column) from None
        if len(rows[-1]) != (size := size or len(rows[0])):
            raise ValueError(
                f"trace {i} has hidden states of size {len(rows[-1]) // 3}, and {size // 3} was "
                "expected: they come from another model"
            )
    return np.array(rows, np.float64).reshape(len(rows), size or 0)


def fit_probe(
    traces: Sequence[Trace], right: NDArray[np.bool_], splits: fitting.Splits
) -> tuple[Fitted, Floats]:
    """The probe, and each trace's score from a probe that did not see its problem."""
    states = _states(traces)
    scaling = fitting.fit_scaling(states)
    x = fitting.scaled(scaling, states)

    def weights(rows: fitting.Indices | slice) -> Floats:
        return Ridge(alpha=1.5 * x.shape[1]).fit(x[rows], right[rows].astype(float)).coef_

    held_out = np.full(len(x), np.nan)
    for train, test in splits:
        held_out[test] = (x[test] - x[train].mean(0)) @ weights(train)
    return {"scaling": scaling, "weights": weights(slice(None))}, held_out


def apply_probe(probe: Fitted, traces: Sequence[Trace]) -> Floats:
    states = _states(traces, len(probe["weights"]))
    return fitting.scaled(probe["scaling"], states) @ probe["weights"]
