"""Feeds a tracker from one forward pass over text that already exists."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepdiv.core.ops.layout import PADDING
from stepdiv.core.scoring.forward import SplitModel, decoder_layers
from stepdiv.core.scoring.transcripts import Transcript
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.tracker import Tracker

LOGITS_AT_ONCE = 1 << 24


class Pass(NamedTuple):
    """What a forward pass leaves for the probes."""

    traces: list[Trace]
    cache: Any
    """The keys and values of the right-padded prompts and responses, if they were asked for."""
    hidden: list[Tensor]
    """For each trace, one layer's [T, H] output at its tokens, if it was asked for."""


def padded(rows: Sequence[Any], value: int, device: torch.device) -> Tensor:
    tensors = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value).to(device)


def model_inputs(
    model: Any, prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]]
) -> tuple[dict[str, Any], list[int]]:
    """Right-padded inputs, and in each row the position of the response's first token."""
    if not model.config.is_encoder_decoder:
        # A causal model never looks at the padding to its right, so it needs no mask.
        rows = [[*prompt, *response] for prompt, response in zip(prompts, responses, strict=True)]
        return {"input_ids": padded(rows, 0, model.device)}, [len(prompt) for prompt in prompts]
    start = model.generation_config.decoder_start_token_id
    inputs = {
        "input_ids": padded(prompts, 0, model.device),
        "attention_mask": padded([[1] * len(prompt) for prompt in prompts], 0, model.device),
        "decoder_input_ids": padded([[start, *ids] for ids in responses], 0, model.device),
    }
    return inputs, [1] * len(prompts)


def generation_inputs(
    model: Any, tokenizer: Any, prompts: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """What `generate` takes for a batch of prompts."""
    side = "right" if model.config.is_encoder_decoder else "left"
    pad = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    rows = [torch.tensor(ids, device=model.device) for ids in prompts]
    return {
        "input_ids": pad_sequence(rows, True, pad, side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
        "pad_token_id": pad,
    }


def _track(split: SplitModel, tracker: Tracker, batch: list[Transcript], states: Tensor) -> None:
    tokens = padded([each.response for each in batch], PADDING, states.device).T
    chosen = padded([each.chosen for each in batch], 0, states.device).bool().T.contiguous()
    opens = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, each in enumerate(batch):
        opens[[at for at in each.openings if at < len(each.response)], row] = True
    any_opens, opens = opens.any(1).tolist(), opens.to(states.device)
    chunk = max(1, LOGITS_AT_ONCE // (len(batch) * split.width))
    for start in range(0, len(tokens), chunk):
        logits = split.head(states[:, start : start + chunk])
        for t, column in enumerate(logits.unbind(1), start):
            new_step = opens[t] if any_opens[t] else None
            tracker.update(column, tokens[t], include=chosen[t], new_step=new_step)


def run_pass(
    split: SplitModel,
    tracker: Tracker,
    batch: list[Transcript],
    keep_cache: bool,
    layer: int | None,
) -> Pass:
    from transformers import Cache

    model, outputs = split.model, []
    inputs, starts = model_inputs(model, [t.prompt for t in batch], [t.response for t in batch])
    with ExitStack() as hooks:
        if layer is not None:
            watched = decoder_layers(model)[layer - 1]
            hooks.enter_context(watched.register_forward_hook(lambda m, x, y: outputs.append(y)))
        states, output = split.body(**inputs, use_cache=keep_cache)
    spans = [(start, start + len(each.response)) for start, each in zip(starts, batch, strict=True)]
    predicting = [states[row, a - 1 : b - 1] for row, (a, b) in enumerate(spans)]
    _track(split, tracker, batch, pad_sequence(predicting, batch_first=True))

    traces = tracker.finish(range(len(batch)), prompts=[each.prompt for each in batch])
    for trace, each in zip(traces, batch, strict=True):
        trace.settings |= {"model": model.config.name_or_path or None, "logits": "raw"}
        if not each.steps_given:
            trace.steps["turn"] = np.searchsorted(each.openings, trace.steps["start"], "right")
    hidden = []
    if outputs:
        whole = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
        hidden = [whole[row, a:b] for row, (a, b) in enumerate(spans)]
    cache = next((value for value in output.values() if isinstance(value, Cache)), None)
    return Pass(traces, cache, hidden)
