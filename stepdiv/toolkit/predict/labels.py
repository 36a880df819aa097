"""Checks labels and weights, and splits traces so that no problem is on both sides."""

import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import check_array

from stepdiv.core.trace import Trace
from stepdiv.core.trace.bootstrap import fewest_problems
from stepdiv.metrics.arguments import Indices, as_labels
from stepdiv.toolkit.predict.confidence import why_unjudged

Splits = list[tuple[Indices, Indices]]


def whole_labels(
    labels: Sequence[bool | None], y: Any, whole: Sequence[bool], both_classes: bool = True
) -> NDArray[np.bool_]:
    """`y`, or else the traces' `labels`. One that is not `whole` needs none, and is then wrong."""
    given = np.array(labels if y is None else y, object)
    if given.shape == (len(whole),):
        given[[x is None and not is_whole for x, is_whole in zip(given, whole, strict=True)]] = (
            False
        )
    return as_labels(given, len(whole), "trace labels" if y is None else "y", both_classes)


def labels_of(traces: Sequence[Trace], y: Any, both_classes: bool = True) -> NDArray[np.bool_]:
    """`y`, or without it the traces' own labels."""
    whole = [why_unjudged(trace) is None for trace in traces]
    return whole_labels([trace.label for trace in traces], y, whole, both_classes)


NO_LABELS = (
    "no trace has a label; their file needs an answer or correct column. Without labels, fit on "
    'several samples a problem with labels="agreement" (--labels agreement)'
)


def require_some_whole(whole: int, size: int) -> None:
    if size and not whole:
        raise ValueError(
            f"all {size} traces are cut off, empty or broken, so there is nothing to learn from; "
            "if they are cut off, let the model write more tokens"
        )


class Learnable:
    """The traces that can be learnt from, read anew in each loop. The first warns of the others."""

    def __init__(self, traces: Iterable[Trace], need_labels: bool = True) -> None:
        self._traces, self._need_labels = traces, need_labels
        self.count = 0

    def __iter__(self) -> Iterator[Trace]:
        kept, labels, left_out = 0, 0, Counter[str]()
        for trace in self._traces:
            labels += trace.label is not None
            unlabelled = self._need_labels and trace.label is None
            if reason := "unlabelled" if unlabelled else why_unjudged(trace):
                left_out[reason] += 1
            else:
                kept += 1
                yield trace
        if self._need_labels and not labels:
            raise ValueError(NO_LABELS)
        require_some_whole(kept, left_out.total() - left_out["unlabelled"])
        if left_out and not self.count:
            reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
            warnings.warn(f"left out {left_out.total()} traces: {reasons}", stacklevel=4)
        self.count = kept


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


def weighted(
    sample_weight: Any, right: NDArray[np.bool_], whole: Sequence[bool], *lists: Sequence[Any]
) -> list[Any]:
    """The weights, the labels and the lists, less the entries of weight 0 and those not `whole`."""
    given = np.ones(len(right)) if sample_weight is None else sample_weight
    weights = as_weights(given, len(right))
    kept = np.flatnonzero(weights * whole)
    require_some_whole(len(kept), len(right))
    name = "the labels whose sample_weight is not 0" if all(whole) else "the whole traces' labels"
    right = as_labels(right[kept], len(kept), name)
    return [weights[kept], right, *([values[i] for i in kept] for values in lists)]


def known_steps(given: Any, size: int, i: int) -> NDArray[np.bool_]:
    """The labels of response i's steps. Nothing is known of those after a first error."""
    if isinstance(given, bool) or not isinstance(given, numbers.Integral):
        return as_labels(given, size, f"step_labels[{i}]", both_classes=False)
    if not -1 <= int(given) < size:
        raise ValueError(f"response {i} has {size} steps, and its first error is {given}")
    return np.ones(size, bool) if given == -1 else np.arange(int(given) + 1) < int(given)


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
