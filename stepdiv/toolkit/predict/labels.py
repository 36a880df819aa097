"""Checks labels and weights, and splits traces so that no problem is on both sides."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import check_array

from stepdiv.core.trace import Trace, usable
from stepdiv.metrics.arguments import Indices, as_labels

Splits = list[tuple[Indices, Indices]]


def labels_of(traces: Sequence[Trace], y: Any, both_classes: bool = True) -> NDArray[np.bool_]:
    """`y`, or without it the traces' own labels."""
    if y is None:
        return as_labels([t.label for t in traces], len(traces), "trace labels", both_classes)
    return as_labels(y, len(traces), "y", both_classes)


NO_LABELS = (
    "no trace has a label; their file needs an answer or correct column. Without labels, fit on "
    'several samples a problem with labels="agreement" (--labels agreement)'
)


class Learnable:
    """The traces that can be learnt from, read anew in each loop. The first warns of the others."""

    def __init__(self, traces: Iterable[Trace], need_labels: bool = True) -> None:
        self._traces, self._need_labels = traces, need_labels
        self.count = 0

    def __iter__(self) -> Iterator[Trace]:
        kept = left_out = labels = 0
        for trace in self._traces:
            labels += trace.label is not None
            if usable(trace) and not (self._need_labels and trace.label is None):
                kept += 1
                yield trace
            else:
                left_out += 1
        if self._need_labels and not labels:
            raise ValueError(NO_LABELS)
        if left_out and not self.count:
            what = "unlabelled, " * self._need_labels + "empty or broken"
            warnings.warn(f"left out {left_out} traces that are {what}", stacklevel=4)
        self.count = kept


def labelled(traces: Iterable[Trace]) -> list[Trace]:
    return list(Learnable(traces))


def as_weights(sample_weight: Any, size: int | None = None) -> NDArray[np.float64]:
    weights = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    size = len(weights) if size is None else size
    if weights.shape != (size,) or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"sample_weight must be {size} numbers, none negative and not all zero; got "
            f"shape {list(weights.shape)}, from {weights.min()} to {weights.max()}"
        )
    return weights


def weighted(sample_weight: Any, right: NDArray[np.bool_], *lists: Sequence[Any]) -> list[Any]:
    """The weights, the labels and the lists, less the entries whose weight is 0."""
    weights = as_weights(
        np.ones(len(right)) if sample_weight is None else sample_weight, len(right)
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


def problem_key(trace: Trace, place: int) -> Any:
    """Traces share a problem if they share a group or, having none, a prompt."""
    if trace.group is not None:
        return "group", trace.group
    return trace.prompt_ids.tobytes() or trace.prompt or place


def problem_numbers(traces: Iterable[Trace]) -> Indices:
    seen: dict[Any, int] = {}
    keys = (problem_key(trace, i) for i, trace in enumerate(traces))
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
