"""Reads open requests' numbers out of vLLM's worker, for a callback and a confidence cut."""

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from stepdiv.core.trace.windows import window_means
from stepdiv.core.tracking.tracker import Tracker
from stepdiv.hosts.vllm_support import NO_PROCESSOR, first_answer

if TYPE_CHECKING:
    from stepdiv.hosts.cutting import ConfidenceCut

_EVERY = 4
"""Of the engine's steps. Reading waits for the device."""


class Watcher:
    """
    Attributes:
        fallen: The keys of the requests that had a window below the cut's threshold.
    """

    def __init__(
        self, llm: Any, tracker: Tracker, keys: list[str], cut: "ConfidenceCut | None"
    ) -> None:
        if cut:
            cut._check_tracker(tracker.settings, "this engine", "engine_arguments")
        self._llm, self._tracker, self._cut = llm, tracker, cut
        self._rows = {key: row for row, key in enumerate(keys)}
        self._records, self._bytes, self._steps = Counter[str](), Counter[str](), 0
        self._recent: dict[str, Any] = {}
        self.fallen: set[str] = set()

    def poll(self, running: Collection[str]) -> list[str]:
        """Call after each step of the engine. Gives the requests to abort."""
        self._steps += 1
        if self._steps % _EVERY or not running:
            return []
        known = [(key, self._records[key]) for key in running]
        news = first_answer(self._llm.collective_rpc("stepdiv_peek", args=(known,)), NO_PROCESSOR)
        for (key, _), packed in zip(known, news, strict=True):
            self._read(key, packed)
        return [key for key in running if key in self.fallen]

    def end(self, key: str, records: bytes) -> None:
        self._read(key, records[self._bytes[key] :], last=True)
        self._recent.pop(key, None)

    def _read(self, key: str, packed: bytes, last: bool = False) -> None:
        columns = self._tracker.follow_packed(self._rows[key], packed, last=last)
        self._records[key] += len(columns["entropy"])
        self._bytes[key] += len(packed)
        if cut := self._cut:
            recent = np.append(self._recent.get(key, ()), columns["top_k_confidence"])
            if (
                len(recent) >= cut.window
                and (window_means(recent, cut.window) < cut.threshold).any()
            ):
                self.fallen.add(key)
            self._recent[key] = recent[-cut.window :]
