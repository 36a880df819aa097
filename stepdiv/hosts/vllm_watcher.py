"""Reads open requests' numbers out of vLLM's worker, for a callback and a confidence cut."""

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from stepdiv.core.trace.trace import Trace
from stepdiv.core.trace.windows import window_means
from stepdiv.core.tracking.callbacks import CallbackThread, end_as_stopped
from stepdiv.core.tracking.tracker import Tracker
from stepdiv.hosts.vllm_support import NO_PROCESSOR, first_answer

if TYPE_CHECKING:
    from stepdiv.hosts.cutting import ConfidenceCut

_EVERY = 4
"""Of the engine's steps. Reading waits for the device."""


class Watcher:
    """`tracker` gives its steps to `callback`, if there is one."""

    def __init__(
        self,
        llm: Any,
        tracker: Tracker,
        keys: list[str],
        callback: CallbackThread | None,
        cut: "ConfidenceCut | None",
    ) -> None:
        if cut:
            cut._check_tracker(tracker.settings, "this engine", "engine_arguments")
        self._llm, self._tracker, self._callback, self._cut = llm, tracker, callback, cut
        self._keys, self._rows = keys, {key: row for row, key in enumerate(keys)}
        self._records, self._steps = Counter[str](), 0
        self._recent: dict[str, Any] = {}
        self._fallen: set[str] = set()
        """The requests that had a window below the cut's threshold."""
        self._stopped: dict[str, int] = {}
        """Those that the callback ended, and at which step."""
        backend = llm.llm_engine.vllm_config.parallel_config.distributed_executor_backend
        self._ranks_must_agree = backend == "external_launcher"

    def poll(self, running: Collection[str]) -> list[str]:
        """Call after each step of the engine. Gives the requests to abort."""
        self._steps += 1
        if running and self._steps % _EVERY == 0:
            known = [(key, self._records[key]) for key in running]
            answers = self._llm.collective_rpc("stepdiv_peek", args=(known, bool(self._callback)))
            for (key, _), packed in zip(known, first_answer(answers, NO_PROCESSOR), strict=True):
                self._read(key, packed)
        if self._callback and self._ranks_must_agree:  # each has a scheduler of its own
            self._callback.wait()
        stops = ((self._keys[row], index) for row, index in self._tracker.stopped().items())
        self._stopped |= {key: index for key, index in stops if key in running}
        return [key for key in running if key in self._fallen or key in self._stopped]

    def end(self, key: str, packed: Any, trace: Trace) -> None:
        """Report the last steps of a request that was collected, and say if it was ended here."""
        self._read(key, packed, last=True)
        self._recent.pop(key, None)
        if key in self._fallen:
            trace.end("confidence")
        elif key in self._stopped:
            end_as_stopped(trace, self._stopped[key])

    def _read(self, key: str, packed: Any, last: bool = False) -> None:
        columns = self._tracker.follow_packed(self._rows[key], packed, last=last)
        self._records[key] += len(columns["entropy"])
        if cut := self._cut:
            recent = np.append(self._recent.get(key, ()), columns["top_k_confidence"])
            if (
                len(recent) >= cut.window
                and (window_means(recent, cut.window) < cut.threshold).any()
            ):
                self._fallen.add(key)
            self._recent[key] = recent[-cut.window :]
