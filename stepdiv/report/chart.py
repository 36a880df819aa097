"""A figure as numbers and words. The page and `stepdiv.plot` each draw these, and compute none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


class Undefined(ValueError):
    """These traces do not define the figure. The message says why."""


@dataclass
class Series:
    """`pen` is a key of `PENS`. A series with no name is left out of the legend."""

    name: str
    pen: str
    x: Any
    y: Any
    low: Any = None
    high: Any = None
    mark: Literal["line", "points"] = "line"
    """Between `low` and `high`, a line has a band and points have bars."""
    notes: Sequence[str] = ()
    """Of each point."""


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    caption: str = ""
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    categories: Sequence[str] = ()
    """The names of x = 0, 1, …"""
