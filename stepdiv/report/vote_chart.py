"""Accuracy against the tokens that it took, for each way of spending samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepdiv.report.chart import Chart, Series

# A curve's name, how its rows' names begin, and its pen.
_CURVES = (
    ("majority", ("one sample", "majority"), "baseline"),
    ("Beta rule", ("settled by counts",), "second"),
    ("DeepConf", ("deepconf, top 90%", "online cut"), "third"),
    ("log-odds until settled, no labels", ("settled by log_odds", "log_odds, no labels"), "right"),
)


def accuracy_by_tokens(rows: Sequence[Mapping[str, Any]]) -> Chart:
    """Of the rows of `study votes`."""
    series = []
    for name, starts, pen in _CURVES:
        if own := sorted(
            (x["tokens"], *x["accuracy"]) for x in rows if x["vote"].startswith(starts)
        ):
            series.append(Series(name, pen, *np.transpose(own)))
    return Chart("Spending samples", "tokens a problem", "accuracy, with 95% intervals", series)
