"""A stopping criterion that gives up on a sequence once its confidence falls, as DeepConf does."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteria

from stepdiv.core.ops import checks
from stepdiv.core.trace.trace import Trace
from stepdiv.core.trace.windows import window_means

# Windows are summed in fixed point: the sums never drift, and some devices have no float64.
_UNIT, _HIGHEST, _LONGEST = 2.0**32, 2.0**13, 2**17

_MUST_AGREE = ("confidence_k", "temperature")


class ConfidenceCut(StoppingCriteria):
    """
    Ends a sequence at the first token where the mean `top_k_confidence` of its last `window`
    tokens is below `threshold`. Its trace has the `finish_reason` "confidence".

        cut = ConfidenceCut.from_traces(warm_up, keep=0.9)
        with stepdiv.record(model, tokenizer, confidence_k=20) as recording:
            model.generate(**inputs, stopping_criteria=[cut])

    `generate` shows a criterion no logits, so it works only inside `record`, or as the `cut` of
    `stepdiv.vllm.generate`. It keeps no state, and can serve any number of calls.
    """

    def __init__(self, threshold: float, *, window: int = 2048) -> None:
        self.threshold = float(threshold)
        self.window = checks.whole_number(window, "window", least=1)
        if math.isnan(self.threshold):
            raise ValueError("threshold must be a number, got NaN")
        if self.window > _LONGEST:
            raise ValueError(f"window must be at most {_LONGEST} tokens, got {window}")
        self._warm_up_settings: dict[str, Any] = {}

    @classmethod
    def from_traces(cls, traces: Iterable[Trace], *, keep: float = 0.9, window: int = 2048) -> Self:
        """
        The cut that the share `keep` of these uncut warm-up traces would have passed.

        Its threshold is the 1 − `keep` quantile of their lowest windows. Broken and empty traces
        are left out.
        """
        if not 0 < keep <= 1:
            raise ValueError(f"keep must be a share above 0 and at most 1, got {keep}")
        usable = [trace for trace in traces if trace.n_tokens and not trace.broken]
        if not usable or any("top_k_confidence" not in trace.tokens for trace in usable):
            raise ValueError(
                "the warm-up needs at least one whole trace, and each must have top_k_confidence; "
                "record them with confidence_k=20"
            )
        lowest = [window_means(trace.tokens["top_k_confidence"], window).min() for trace in usable]
        cut = cls(float(np.quantile(lowest, 1 - keep)), window=window)
        cut._warm_up_settings = {name: usable[0].settings.get(name) for name in _MUST_AGREE}
        for trace in usable:
            cut._check_settings(trace.settings, "another warm-up trace")
        if (longest := max(trace.n_tokens for trace in usable)) < window:
            warnings.warn(
                f"Only a full window is cut, and window={window} is longer than every warm-up "
                f"trace (at most {longest} tokens). Pass a shorter window.",
                RuntimeWarning,
                stacklevel=2,
            )
        return cut

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "generate shows a stopping criterion no logits, so a ConfidenceCut works only inside "
            "`with stepdiv.record(model, tokenizer, confidence_k=20):`"
        )

    def __repr__(self) -> str:
        return f"ConfidenceCut({self.threshold!r}, window={self.window})"

    def _check_tracker(self, settings: dict[str, Any], whose: str, maker: str) -> None:
        self._check_settings(settings, whose)
        if not settings["confidence_k"]:
            raise ValueError(
                f"a ConfidenceCut needs top_k_confidence: pass confidence_k=20 to {maker}"
            )

    def _check_settings(self, settings: dict[str, Any], whose: str) -> None:
        for name, value in self._warm_up_settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"the threshold comes from traces with {name}={value}, and {whose} has "
                    f"{name}={settings.get(name)}; their confidences cannot be compared"
                )


class Windows:
    """A cut's state in one `generate` call. All of it stays on the logits' device."""

    def __init__(self, cut: ConfidenceCut, settings: dict[str, Any], logits: Tensor) -> None:
        cut._check_tracker(settings, "this recording", "record")
        self._limit = round(min(max(cut.threshold, 0), _HIGHEST) * cut.window * _UNIT)
        self._recent = logits.new_zeros((cut.window, len(logits)), dtype=torch.int64)
        self._sums, self._unbroken = logits.new_zeros((2, len(logits)), dtype=torch.int64)
        self._seen = 0

    def add(self, confidence: Tensor) -> None:
        """Take each row's newest `top_k_confidence`."""
        newest = (confidence.nan_to_num(0).clamp(max=_HIGHEST) * _UNIT).long()
        oldest = self._recent[self._seen % len(self._recent)]
        self._sums += newest - oldest
        oldest.copy_(newest)
        self._unbroken = (self._unbroken + 1).masked_fill(confidence.isnan(), 0)
        self._seen += 1

    def fallen(self) -> Tensor:
        """Which rows' newest window is full, holds no broken token, and is below the threshold."""
        return (self._unbroken >= len(self._recent)) & (self._sums < self._limit)
