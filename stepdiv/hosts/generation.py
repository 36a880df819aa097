"""One call of transformers' `generate`, followed token by token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.pool import upload
from stepdiv.core.tracking.thinking import thinking_of
from stepdiv.core.tracking.tracker import Tracker

_REASONS = (None, "stop", "criterion", "confidence")


def tracker_for(tokenizer: Any, input_ids: Tensor, **options: Any) -> Tracker:
    """The prompts are read once, before the first token, to see whether they begin the thinking."""
    options["thinking"] = options.get("thinking") or thinking_of(tokenizer, input_ids.tolist())
    return Tracker(tokenizer, **options)


class Generation:
    """A logits processor sees each token one call after its logits, and never sees the last."""

    def __init__(self, tracker: Tracker, input_ids: Tensor) -> None:
        self.tracker, self.prompt = tracker, input_ids.clone()
        self.size, self.start = input_ids.shape
        self.length = 0
        """How many rows of logits each sequence has been shown."""
        self._waiting = False
        """Whether the newest logits still lack their tokens."""
        self._rows: Tensor | None = None
        self._reasons: Tensor | None = None
        self.obeys_on_step = False
        """Whether the loop has asked which rows `on_step` ends."""
        self._asked: dict[int, int] = {}
        self._stopped: Tensor | None = None

    def continues(self, input_ids: Tensor) -> bool:
        return input_ids.shape == (self.size, self.start + self.length)

    def stop(self, done: Tensor, reason: str) -> None:
        """Note the rows that the newest token ended, other than by being an end token."""
        if self._reasons is None:
            self._reasons = torch.zeros_like(done, dtype=torch.int8)
        self._reasons = self._reasons.masked_fill(
            done & (self._reasons == 0), _REASONS.index(reason)
        )

    def stopped_by_on_step(self, input_ids: Tensor) -> Tensor | None:
        """The rows that `on_step` has asked to end, if any. `generate` must end them."""
        self.obeys_on_step = True
        if (asked := self.tracker.stopped()).keys() - self._asked:
            self._asked |= asked
            rows = [row in self._asked for row in range(self.size)]
            self._stopped = upload(rows, input_ids.device).bool()
            self.stop(self._stopped, "criterion")
        return self._stopped

    def observe(self, input_ids: Tensor, scores: Tensor) -> None:
        tokens = input_ids[:, -1] if self._waiting else None
        self.tracker.observe(scores, self._rows, previous_tokens=tokens)
        self.length, self._waiting = self.length + 1, True
        if self._reasons is not None:
            slots = torch.arange(self.size, device=scores.device)
            self._rows = slots.masked_fill(self._reasons.to(scores.device) > 0, -1)

    def commit(self, input_ids: Tensor) -> None:
        """Give the newest logits their tokens now, rather than with the next logits."""
        if self._waiting:
            self.tracker.commit(input_ids[:, -1], self._rows)
            self._waiting = False

    def finish(
        self, sequences: Tensor, prompts: Sequence[NDArray[np.int64]], **settings: Any
    ) -> list[Trace]:
        """`sequences` may lack the last token, which `generate` drops if it ran one too far."""
        if self.continues(sequences):
            self.commit(sequences)
        self.tracker.settings.update(settings)
        traces = self.tracker.finish(prompts=prompts)
        reasons = [0] * self.size if self._reasons is None else self._reasons.tolist()
        for trace, reason in zip(traces, reasons, strict=True):
            if reason and trace.finish_reason not in ("stop", _REASONS[reason]):
                trace.meta.pop("stopped_at_step", None)  # it had ended before on_step asked
                trace.end(_REASONS[reason])
        return traces
