"""Checks the labels that a metric or a fit is given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


class OneClass(ValueError):
    """The labels are all right or all wrong."""


def as_labels(y: Any, size: int, name: str = "y", both_classes: bool = True) -> NDArray[np.bool_]:
    values = np.asarray(y, object)
    if values.shape != (size,):
        raise ValueError(f"{name} must have length {size}, got shape {list(values.shape)}")
    for i, value in enumerate(values):
        if value not in (True, False):
            raise ValueError(f"{name}[{i}] is {value!r}; it must be True (right) or False (wrong)")
    labels = values.astype(bool)
    if both_classes and labels.all() == labels.any():
        raise OneClass(
            f"{name}: all {size} are of one class "
            f"({'right' if labels.all() else 'wrong'}); both right and wrong ones are needed"
        )
    return labels
