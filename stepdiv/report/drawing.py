"""Draws a `Chart` with matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np

from stepdiv._extras import optional
from stepdiv.core.trace import palette, printable
from stepdiv.report.chart import Chart, Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_of(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    return optional("matplotlib.pyplot", "plot").subplots(figsize=(5, 4), layout="constrained")[1]


def literal(text: str) -> str:
    """matplotlib would typeset what stands between two dollar signs."""
    return printable(text).replace("$", r"\$")


def _draw_series(ax: "Axes", series: Series) -> None:
    pen, x, y = palette.PENS[series.pen], series.x, series.y
    style: dict[str, Any] = {"color": pen.colour, "label": literal(series.name)}
    if series.mark == "points":
        ax.vlines(x, series.low, series.high, color=pen.colour, alpha=0.55)
        face = "white" if pen.dashes else pen.colour
        ax.plot(x, y, "o", markerfacecolor=face, clip_on=False, **style)
        return
    if series.low is not None:
        ax.fill_between(x, series.low, series.high, color=pen.colour, alpha=0.15, linewidth=0)
    # A value with no known neighbour makes no line.
    known = np.pad(np.isfinite(y), 1)
    if (alone := known[1:-1] & ~known[:-2] & ~known[2:]).any():
        style |= {"marker": "o", "markersize": 4, "markevery": alone.tolist()}
    ax.plot(x, y, linestyle=(0, pen.dashes) if pen.dashes else "-", **style)


def draw(chart: Chart, ax: "Axes | None") -> "Axes":
    ax = axes_of(ax)
    for series in chart.series:
        _draw_series(ax, series)
    ax.set_title(literal(chart.title))
    ax.set(xlabel=literal(chart.x_label), ylabel=literal(chart.y_label))
    ax.set(xlim=chart.x_range, ylim=chart.y_range)
    if chart.categories:
        names = [literal(name[:30]) for name in chart.categories]
        crowded = max(map(len, names)) * len(names) > 36
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if crowded else {}
        ax.set_xticks(range(len(names)), names, **slant)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend()
    return ax
