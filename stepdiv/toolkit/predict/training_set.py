"""What a fit needs of its traces besides their features, noted as they go by."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace import Trace, in_batches
from stepdiv.toolkit.predict.agreement import Same, agreement, answer_of
from stepdiv.toolkit.predict.confidence import can_be_judged
from stepdiv.toolkit.predict.drift import Reservoir
from stepdiv.toolkit.predict.grouping import Grouping
from stepdiv.toolkit.predict.labels import (
    NO_LABELS,
    as_weights,
    require_some_whole,
    weighted,
    whole_labels,
)
from stepdiv.toolkit.predict.provenance import SeenSettings
from stepdiv.toolkit.predict.selection_bias import is_selected, require_random_sample


class TrainingSet:
    """
    Yields, once, the traces that can be judged and whose weight is not 0.

    Attributes:
        hidden: Those traces, if their hidden states are to be probed.
        settings: How they were made.
        sample: What drift is measured against.
    """

    def __init__(
        self,
        traces: Iterable[Trace],
        sample_weight: Any,
        by_agreement: bool,
        same: Same | None,
        groups: Sequence[str] | None,
    ) -> None:
        self._weights = None if sample_weight is None else as_weights(sample_weight)
        self._by_agreement, self._same, self._groups = by_agreement, same, groups
        self._labels: list[bool | None] = []
        self._answers: list[str | None] = []
        self._whole: list[bool] = []
        self._grouping, self._selected = Grouping(), 0
        self.hidden: list[Trace] | None = [] if groups is None or "hidden" in groups else None
        self.settings = SeenSettings()
        self.sample = Reservoir()
        self._rest = self._noted(traces)

    def __iter__(self) -> Iterator[Trace]:
        return self._rest

    def _noted(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        for batch in in_batches(traces, "X"):
            start, kept = len(self._labels), []
            self._labels += [trace.label for trace in batch]
            self._whole += map(can_be_judged, batch)
            for i, trace in enumerate(batch, start):
                if self._whole[i] and (self._weights is None or self._weights[i : i + 1].all()):
                    kept.append(trace)
                    self._grouping.add(trace)
            self._selected += sum(map(is_selected, kept))
            self.sample.add(kept)
            self._answers += [answer_of(trace, self._same) for trace in kept if self._by_agreement]
            self.settings.add(kept)
            if self._groups is None and not all("hidden/last" in trace.steps for trace in kept):
                self.hidden = None
            if self.hidden is not None:
                self.hidden += kept
            yield from kept
        require_some_whole(sum(self._whole), len(self._whole))

    def targets(self, y: Any) -> tuple[Any, Any, Any, Any]:
        """Which of the traces each row is, and its label, weight and problem."""
        for _ in self._rest:
            pass
        size, problems = len(self._labels), self._grouping.problems()
        if not self._by_agreement:
            if y is None and size and self._labels.count(None) == size:
                raise ValueError(NO_LABELS)
            require_random_sample(self._selected, len(problems))
            weights, right = weighted(
                self._weights, whole_labels(self._labels, y, self._whole), self._whole
            )
            return slice(None), right, weights, problems
        weights = np.ones(size) if self._weights is None else as_weights(self._weights, size)
        shares = agreement(self._answers, self._grouping.questions(), self._same)
        # A trace counts as right by its share, and as wrong by the rest.
        both = np.nan_to_num([1 - shares, shares]) * weights[weights * self._whole > 0]
        right, rows = np.nonzero(both)
        return rows, right.astype(bool), both[right, rows], problems[rows]
