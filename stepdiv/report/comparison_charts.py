"""The top of a comparison's page: `Comparison`'s figures, and where its KL lies."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from stepdiv import Comparison
from stepdiv.core.trace import Trace, comparison, departures, printable
from stepdiv.report.chart import Chart, Series
from stepdiv.report.listing import shown_steps
from stepdiv.report.split_charts import difficulty_column, split_by

_AXES = {
    "position": ("position", "token of the response"),
    "token_class": ("token class", "token class"),
    "thinking": ("thinking and answer", "part of the response"),
}
"""For each of `comparison.SPLITS`, its words in a title and under the axis."""


def _figure(value: float, form: str = ".4g") -> str:
    if math.isfinite(value):
        return format(value, form)
    return "NaN" if math.isnan(value) else "∞"


def _parts_by_column(traces: Sequence[Trace], column: str) -> list[comparison.Part]:
    """A column of many values is cut as for the other figures, so that its parts can be drawn."""
    parts = []
    for name, among in split_by(traces, column).parts.items():
        x = Comparison(list(compress(traces, among)))
        parts.append(comparison.Part(name, x.tokens, x.kl, x.kl_interval, x.same_top))
    return parts


def kl_split(compared: Comparison, by: str) -> Chart:
    if by in comparison.SPLITS:
        parts = compared.split(by)
    else:
        parts = _parts_by_column([*filter(departures.is_compared, compared.traces)], by)
    names = [printable(part.name) for part in parts]
    kl, low, high = np.array([(part.kl, *part.kl_interval) for part in parts]).T
    unbounded = ~np.isfinite(high)
    low[unbounded] = high[unbounded] = np.nan
    notes = [f"{x.tokens:,} tokens, same top {_figure(x.same_top, '.1%')}" for x in parts]
    series = Series("mean KL", "plain", np.arange(len(parts)), kl, low, high, "points", notes)
    caption = "With a 95% interval where five texts or more have such tokens."
    if undrawn := [f"{x} ({_figure(y)})" for x, y in zip(names, kl, strict=True) if not y < np.inf]:
        caption += f" Not drawn: {', '.join(undrawn)}."
    words, axis = _AXES.get(by, (printable(by),) * 2)
    top = 1.08 * np.max([kl, high], initial=0, where=np.isfinite([kl, high]))
    ranges = (-0.5, len(parts) - 0.5), (0, float(top) or 1)
    return Chart(f"KL by {words}", axis, "nats", [series], caption, *ranges, names)


def _headlines(compared: Comparison) -> list[list[str]]:
    """Each a name, a number and a remark."""
    interval = comparison.interval_in_words(*compared.kl_interval)
    if compared.broken:
        interval = f"broken logits at {compared.broken:,} of the tokens"
    elif math.isinf(compared.kl):
        interval = "the other model rules out a token that the first allows"
    first_perplexity = _figure(compared.perplexity)
    return [
        ["mean KL", _figure(compared.kl), interval],
        ["same top token", _figure(compared.same_top, ".1%"), f"of {compared.tokens:,} tokens"],
        ["perplexity", _figure(compared.other_perplexity), f"against {first_perplexity}"],
    ]


def overview(traces: Sequence[Trace], by: Sequence[str]) -> dict[str, Any] | None:
    """None if no trace is a comparison's."""
    places = [i for i, trace in enumerate(traces) if departures.is_compared(trace)]
    if not places:
        return None
    held = [traces[i] for i in places]
    compared = Comparison(held)
    named = by or [*filter(None, [difficulty_column(held)])]
    charts = {x: kl_split(compared, x) for x in dict.fromkeys([*comparison.SPLITS, *named])}
    first, other = map(printable, departures.model_names(held))
    account = (
        f"KL({first} ‖ {other}) is taken at each token over the whole vocabulary, in nats. "
        "Intervals are 95%, from a bootstrap over the texts."
    )
    if not compared.broken:
        levels = (f"{_figure(kl, '.3g')} at {at:g}%" for at, kl in compared.kl_percentiles.items())
        account += f" The tokens' percentiles are {', '.join(levels)}."
    if left_out := len(traces) - len(held):
        account += f" Nothing was compared in {left_out:,} of the traces."
    columns = dict.fromkeys(name for trace in held for name in shown_steps(trace))
    return {
        "models": printable(departures.models_in_words(held)),
        "account": account,
        "headlines": _headlines(compared),
        "charts": [chart for x, chart in charts.items() if x in by or chart.categories[1:]],
        "worstSteps": [
            [
                departures.kl_text(x.kl).replace("inf", "∞"),
                places[x.trace],
                x.step,
                printable(x.text)[:200],
            ]
            for x in compared.worst_steps
        ],
        "scalars": [name for name in columns if name != departures.KL],
        "darkestAt": departures.darkest_kl(held),
    }
