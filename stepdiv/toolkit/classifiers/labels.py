"""Checks labels, and splits traces so that no problem is on both sides."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold

from stepdiv.core.trace import Trace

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


def labels_of(traces: Sequence[Trace], y: Any, both_classes: bool = True) -> NDArray[np.bool_]:
    """`y`, or without it the traces' own labels."""
    if y is None:
        return as_labels([t.label for t in traces], len(traces), "trace labels", both_classes)
    return as_labels(y, len(traces), "y", both_classes)


def known_steps(given: Any, size: int, i: int) -> NDArray[np.bool_]:
    """The labels of response i's steps. Nothing is known of those after a first error."""
    if isinstance(given, bool) or not isinstance(given, numbers.Integral):
        return as_labels(given, size, f"step_labels[{i}]", both_classes=False)
    if not -1 <= int(given) < size:
        raise ValueError(f"response {i} has {size} steps, and its first error is {given}")
    return np.ones(size, bool) if given == -1 else np.arange(int(given) + 1) < int(given)


def problem_numbers(traces: Sequence[Trace]) -> Indices:
    """Traces share a problem if they share a group or, having none, a prompt."""
    seen: dict[Any, int] = {}
    keys = (
        ("group", t.group) if t.group is not None else t.prompt_ids.tobytes() or i
        for i, t in enumerate(traces)
    )
    return np.array([seen.setdefault(key, len(seen)) for key in keys], np.intp)


def folds(
    labels: NDArray[np.bool_], problems: Indices, most: int, seed: Any
) -> Iterator[tuple[Indices, Indices]]:
    """Up to `most` splits, each with both classes to train on. None if a class has one problem."""
    count = min(most, *(len(set(problems[labels == value])) for value in (False, True)))
    if count > 1:
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        for train, test in splitter.split(labels, labels, problems):
            if len(test) and labels[train].any() and not labels[train].all():
                yield train, test
