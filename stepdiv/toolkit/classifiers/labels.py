"""Checks labels and weights, and splits traces so that no problem is on both sides."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import check_array

from stepdiv.core.trace import Trace, usable

Indices = NDArray[np.intp]
Splits = list[tuple[Indices, Indices]]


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


def labelled(traces: Sequence[Trace]) -> list[Trace]:
    """Those that can be learnt from, with a warning if that is not all."""
    if all(trace.label is None for trace in traces):
        raise ValueError("no trace has a label; their file needs an answer or correct column")
    kept = [trace for trace in traces if trace.label is not None and usable(trace)]
    if count := len(traces) - len(kept):
        warnings.warn(f"left out {count} traces that are unlabelled, empty or broken", stacklevel=3)
    return kept


def weighted(sample_weight: Any, right: NDArray[np.bool_], *lists: Sequence[Any]) -> list[Any]:
    """The weights, the labels and the lists, less the entries whose weight is 0."""
    given = np.ones(len(right)) if sample_weight is None else sample_weight
    weights = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != right.shape or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"sample_weight must be {len(right)} numbers, none negative and not all zero; got "
            f"shape {list(weights.shape)}, from {weights.min()} to {weights.max()}"
        )
    kept = np.flatnonzero(weights)
    right = as_labels(right[kept], len(kept), "the labels whose sample_weight is not 0")
    return [weights[kept], right, *([each[i] for i in kept] for each in lists)]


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
        ("group", t.group) if t.group is not None else t.prompt_ids.tobytes() or t.prompt or i
        for i, t in enumerate(traces)
    )
    return np.array([seen.setdefault(key, len(seen)) for key in keys], np.intp)


def fewest_problems(labels: NDArray[np.bool_], problems: Indices) -> int:
    """How many problems the rarer class occurs in."""
    return min(len(set(problems[labels])), len(set(problems[~labels])))


def folds(labels: NDArray[np.bool_], problems: Indices, most: int, seed: Any) -> Splits:
    """Up to `most` splits, each with both classes to train on. None if a class has one problem."""
    if (count := min(most, fewest_problems(labels, problems))) < 2:
        return []
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    splits = splitter.split(labels, labels, problems)
    return [(train, test) for train, test in splits if len(test) and len(set(labels[train])) == 2]


def out_of_fold(
    predict: Callable[[Indices, Indices], Iterable[Any]],
    splits: Splits,
    size: int,
    dtype: Any = float,
) -> NDArray[Any]:
    """What `predict(train, test)` gives for each row of `test`; NaN for a row in no test fold."""
    found = np.full(size, np.nan, dtype)
    for train, test in splits:
        found[test] = np.fromiter(predict(train, test), dtype, len(test))
    return found
