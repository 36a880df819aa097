"""The colours of every picture. They are Okabe and Ito's, chosen for colour-blind readers."""

from typing import NamedTuple


class Pen(NamedTuple):
    colour: str
    on_dark: str
    dashes: tuple[float, ...] = ()
    """Lengths of ink and gap, in line widths, so that no two curves differ by colour alone."""


PENS = {
    "right": Pen("#0072b2", "#56b4e9"),
    "wrong": Pen("#d55e00", "#f08a3c", (3, 1.5)),
    "plain": Pen("#22303c", "#dbe4ec"),
    "second": Pen("#009e73", "#2fc49b", (5, 1.5)),
    "third": Pen("#cc79a7", "#e09cc2", (1, 1.5)),
    "fourth": Pen("#e69f00", "#f0c442", (5, 1.5, 1, 1.5)),
    "baseline": Pen("#76828d", "#8f9ba6", (2, 2)),
    "guide": Pen("#b9c2ca", "#4a5561", (1, 3)),
}

STEP_PENS = ("plain", "second", "third", "fourth")
"""For the curves of one trace, where the pens of right and wrong would mislead."""

SHADE = "#e69f00"
"""Behind a token, more opaque the higher its entropy, or in a comparison its KL."""
DARKEST_AT = 4.0
"""The entropy, in nats, of the darkest shade. It is fixed, so that traces can be compared."""
MOST_OPAQUE = 0.75
