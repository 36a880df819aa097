"""One call of transformers' `generate`, followed token by token."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.assembly import attach_prompt
from stepdiv.core.tracking.callbacks import CallbackThread
from stepdiv.core.tracking.tracker import Tracker

_REASONS = (None, "stop", "criterion", "confidence")

RESCORE = (
    "Generate with greedy search or sampling, or generate without stepdiv and pass the text to "
    "stepdiv.score"
)


class Generation:
    """A logits processor sees each token one call after its logits, and never sees the last."""

    def __init__(self, tracker: Tracker, input_ids: Tensor) -> None:
        self.tracker, self.prompt = tracker, input_ids.clone()
        self.size, self.start = input_ids.shape
        self.length = 0
        """How many rows of logits each sequence has been shown."""
        self._rows: Tensor | None = None
        self._reasons: Tensor | None = None

    def report_steps(self, callback: CallbackThread, first_row: int) -> None:
        self.tracker._send = functools.partial(callback.send, first_row=first_row)

    def continues(self, input_ids: Tensor) -> bool:
        return input_ids.shape == (self.size, self.start + self.length)

    def stop(self, done: Tensor, reason: str) -> None:
        """Note the rows that the newest token ended, other than by being an end token."""
        if self._reasons is None:
            self._reasons = torch.zeros_like(done, dtype=torch.int8)
        self._reasons = self._reasons.masked_fill(
            done & (self._reasons == 0), _REASONS.index(reason)
        )

    def observe(self, input_ids: Tensor, scores: Tensor) -> None:
        tokens = input_ids[:, -1] if self.length else None
        self.tracker._advance(scores, tokens, self._rows, late=True)
        self.length += 1
        if self._reasons is not None:
            slots = torch.arange(self.size, device=scores.device)
            self._rows = slots.masked_fill(self._reasons.to(scores.device) > 0, -1)

    def finish(
        self, sequences: Tensor, prompts: Sequence[NDArray[np.int64]], **settings: Any
    ) -> list[Trace]:
        """`sequences` may lack the last token, which `generate` drops if it ran one too far."""
        if self.continues(sequences):
            self.tracker._advance(None, sequences[:, -1], self._rows, late=True)
        traces = self.tracker.finish()
        reasons = [0] * self.size if self._reasons is None else self._reasons.tolist()
        for trace, prompt, reason in zip(traces, prompts, reasons, strict=True):
            attach_prompt(trace, prompt, self.tracker._config)
            trace.settings |= settings
            if reason and trace.finish_reason == "length":
                trace.finish_reason = _REASONS[reason]
        return traces
