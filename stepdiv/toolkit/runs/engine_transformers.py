"""Generates with transformers' own `generate`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from stepdiv import Trace, record
from stepdiv.core.scoring import check_fits, context_length, input_device
from stepdiv.core.tracking import check_options
from stepdiv.hosts import loading
from stepdiv.hosts.finished_rows import skipping_finished_rows
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling


class TransformersEngine:
    def __init__(self, model: Any, tokenizer: Any, **tracking: Any) -> None:
        check_options(tokenizer, **tracking)  # a wrong option is no row's fault
        self.model, self.tokenizer, self._tracking = model, tokenizer, tracking
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.on_token: Callable[[], None] | None = None

    def generate(
        self, prompts: Sequence[list[int]], sampling: Sampling, seeds: Sequence[int]
    ) -> list[Trace]:
        for prompt in prompts:
            check_fits(self.model, prompt, room=1)
        limit = context_length(self.model)
        if limit and not self.model.config.is_encoder_decoder:
            room = limit - max(map(len, prompts))
            if room < sampling.max_new_tokens and len(prompts) > 1:
                # One long prompt must not cut the rest short.
                pairs = zip(prompts, seeds, strict=True)
                return [self.generate([ids], sampling, [seed])[0] for ids, seed in pairs]
            sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        options = {name: value for name, value in asdict(sampling).items() if value is not None}
        if on_token := self.on_token:
            options["logits_processor"] = [lambda ids, scores: on_token() or scores]
        with (
            record(self.model, self.tokenizer, **self._tracking) as recording,
            skipping_finished_rows(self.model, input_device(self.model)),
        ):
            loading.generate(self.model, self.tokenizer, prompts, seeds[0], **options)
        return recording.traces


def load(config: RunConfig) -> TransformersEngine:
    model, tokenizer = loading.load_model(
        config.model, config.device, config.dtype, config.device_map
    )
    return TransformersEngine(model, tokenizer, **config.tracking)
