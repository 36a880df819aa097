"""What a recording puts into one decoding loop: a first logits processor, and its criteria."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from stepdiv.core.scoring import input_device
from stepdiv.core.scoring.adapters import adapter_of
from stepdiv.core.trace.request_settings import SAMPLING_OPTIONS, sampling_setting
from stepdiv.core.trace.trace import Trace
from stepdiv.hosts.cutting import ConfidenceCut, Windows
from stepdiv.hosts.generation import Generation

_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "inputs_embeds")


def refuse(what: str) -> NoReturn:
    raise ValueError(
        f"stepdiv.record cannot follow {what}. Use greedy search or sampling, or generate without "
        "stepdiv and pass the text to stepdiv.score"
    )


def sampling_of(config: Any, overrides: Mapping[str, Any] | None = None) -> dict[str, float]:
    options = {name: getattr(config, name, None) for name in SAMPLING_OPTIONS} | {
        **(overrides or {})
    }
    setting = sampling_setting(options | ({} if config.do_sample else {"temperature": 0}))
    return setting | ({"num_beams": config.num_beams} if (config.num_beams or 1) > 1 else {})


def end_ids_of(criteria: list[Any]) -> list[int]:
    ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
    return [i for ids in ends for i in ids.flatten().tolist()]


def reason_of(criterion: Any) -> str | None:
    """None for an end token and the length limit, which the tokens themselves show."""
    if type(criterion) in (EosTokenCriteria, MaxLengthCriteria):
        return None
    return "stop" if isinstance(criterion, StopStringCriteria) else "criterion"


def unpadded_prompts(
    model: Any, ids: Tensor, source: Tensor | None, mask: Tensor | None
) -> list[np.ndarray]:
    """For each row of `ids`. The other two may have a row for each prompt, or for each beam."""

    def for_each_row(values: Tensor) -> Tensor:
        return values[torch.arange(len(ids)) * len(values) // len(ids)]

    if model.config.is_encoder_decoder:
        tokens = source is not None and source.ndim == 2 and not source.is_floating_point()
        ids = for_each_row(source) if source is not None and tokens else ids[:, :0]
    rows = ids.cpu().numpy()
    if mask is None or mask.ndim != 2 or not 0 < ids.shape[1] <= mask.shape[1]:
        return list(rows)
    real = for_each_row(mask)[:, -ids.shape[1] :].bool().cpu().numpy()
    return [row[keep] for row, keep in zip(rows, real, strict=True)]


class Call:
    def __init__(
        self,
        model: Any,
        begin: Callable[[Tensor, list[int]], Generation],
        arguments: dict[str, Any],
    ) -> None:
        """
        Args:
            begin: Starts following these prompts, whose sequences have these end tokens.
            arguments: Those of the model's `_get_logits_processor`.
        """
        self._model, self._new_generation = model, begin
        inputs, config = arguments.get("model_kwargs") or {}, arguments["generation_config"]
        self._mask = inputs.get("attention_mask")
        self._media = [inputs[name] for name in _MEDIA if isinstance(inputs.get(name), Tensor)]
        self._sampling = sampling_of(config)
        self._source = arguments.get("encoder_input_ids")
        self._samples = config.num_return_sequences or 1
        self._generation: Generation | None = None
        self._sequences: Tensor | None = None
        self._windows: dict[ConfidenceCut, Windows] = {}
        self.criteria: list[Any] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._generation is None:
            self._generation = self._begin(input_ids)
            cuts = [each for each in self.criteria if isinstance(each, ConfidenceCut)]
            settings = self._generation.tracker.settings
            self._windows = {cut: Windows(cut, settings, scores) for cut in cuts}
        elif not self._generation.continues(input_ids):
            refuse("a decoding method that does not add one token at a time")
        self._generation.observe(input_ids, scores)
        return scores

    def _begin(self, input_ids: Tensor) -> Generation:
        if input_ids.is_cpu and input_device(self._model).type != "cpu":
            warnings.warn(
                "input_ids are on the CPU, so generate copies every row of logits to the host; "
                "move the inputs with .to(model.device)",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._new_generation(input_ids, end_ids_of(self.criteria))

    def watch(self, criteria: list[Any]) -> StoppingCriteriaList:
        self.criteria = list(criteria)
        return _WatchedCriteria(criteria, self)

    def should_stop(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self._sequences = input_ids
        if self._windows and self._generation:
            self._generation.commit(input_ids)
            confidence = self._generation.tracker.committed("top_k_confidence")
            for windows in self._windows.values():
                windows.add(confidence)
        stopped = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        for criterion in self.criteria:
            reason = reason_of(criterion)
            if isinstance(criterion, ConfidenceCut):
                done, reason = self._windows[criterion].fallen(), "confidence"
            else:
                done = criterion(input_ids, scores, **kwargs)
            if self._generation and reason:
                self._generation.stop((torch.zeros_like(stopped) | done).bool(), reason)
            stopped = stopped | done
        asked = self._generation.stopped_by_on_step(input_ids) if self._generation else None
        return stopped if asked is None else stopped | asked

    def finish(self) -> list[Trace]:
        if self._generation is None or self._sequences is None:
            return []
        prompts = unpadded_prompts(self._model, self._generation.prompt, self._source, self._mask)
        name = self._model.config.name_or_path
        traces = self._generation.finish(
            self._sequences,
            prompts,
            model=name or None,
            adapter=adapter_of(self._model),
            logits="raw",
            sampling=self._sampling,
        )
        # Prompts with the same tokens are other problems if they come with other images or sounds.
        media = sum(float(values.detach().sum(dtype=torch.float32)) for values in self._media)
        for i, trace in enumerate(traces):
            trace.sample = i % self._samples
            if self._media:
                trace.meta["media"] = f"input {i // self._samples} of {media:.9g}"
        return traces


class _WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: list[Any], call: Call) -> None:
        super().__init__(criteria)
        self._call = call

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return self._call.should_stop(input_ids, scores, **kwargs)
