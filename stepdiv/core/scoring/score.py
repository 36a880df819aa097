"""Traces for text that already exists."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from stepdiv.core.answers.extraction import final_answer
from stepdiv.core.answers.grading import Grade
from stepdiv.core.ops.checks import whole_number
from stepdiv.core.ops.layout import PADDING
from stepdiv.core.scoring.adapters import adapter_of
from stepdiv.core.scoring.answer_probe import CUE, probe_answers
from stepdiv.core.scoring.chat import Prompt
from stepdiv.core.scoring.pooling import pool
from stepdiv.core.scoring.sharing import evaluating
from stepdiv.core.scoring.split_model import check_fits, output_layer
from stepdiv.core.scoring.splitting import Splitter, setting_of, step_starts
from stepdiv.core.scoring.teacher_forcing import ForcedPass, choose_layer, padded, teacher_force
from stepdiv.core.scoring.tokenization import Response, Tokenized, tokenize
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.classes import compiled
from stepdiv.core.tracking.rules import Steps, parse_span
from stepdiv.core.tracking.thinking import thinking_of
from stepdiv.core.tracking.tracker import Tracker, check_options

Extract = Callable[[str], str | None]


def _extracted(extract: Extract, trace: Trace, text: str, cut_off: bool) -> Grade:
    """A response that ends in its thinking has no answer."""
    return Grade(extract(text) if text or not trace.text else None, None)


def _each_text(
    prompts: Sequence[Any], responses: Sequence[Any], prepare: Callable[[Any, Any], Tokenized]
) -> list[Tokenized]:
    if isinstance(prompts, str) or isinstance(responses, str):
        raise TypeError(
            "prompts and responses must be lists; for one text, pass [prompt], [response]"
        )
    if len(prompts) != len(responses):
        raise ValueError(f"there are {len(prompts)} prompts and {len(responses)} responses")
    texts = []
    for i, pair in enumerate(zip(prompts, responses, strict=True)):
        try:
            texts.append(prepare(*pair))
        except (TypeError, ValueError) as error:
            error.args = (f"text {i}: {error}" if len(prompts) > 1 else str(error),)
            raise
    return texts


def _force(model: Any, batch: list[Tokenized], layer: bool | int, keep_cache: bool) -> ForcedPass:
    """The states of a text that takes several rows are put end to end."""
    rows = [text.rows() for text in batch]
    prompts, responses = zip(*chain.from_iterable(rows), strict=True)
    if len(prompts) == len(batch):
        return teacher_force(model, prompts, responses, hidden_states=layer, keep_cache=keep_cache)
    forced = teacher_force(model, prompts, responses, hidden_states=layer)
    bounds = list(pairwise(accumulate(map(len, rows), initial=0)))

    def joined(states: list[torch.Tensor]) -> list[torch.Tensor]:
        return [torch.cat(states[start:stop]) for start, stop in bounds if states]

    predicting, final, hidden = map(joined, (forced.predicting, forced.final, forced.hidden))
    return ForcedPass(forced.split, predicting, final, hidden, None)


def _track(tracker: Tracker, forced: ForcedPass, batch: list[Tokenized]) -> list[Trace]:
    """Feed the tracker as generation would have."""
    states = pad_sequence(forced.predicting, batch_first=True)
    tokens = padded([text.response for text in batch], PADDING, states.device).T
    chosen = padded([text.chosen for text in batch], 0, states.device).bool().T.contiguous()
    opens = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, text in enumerate(batch):
        starts = text.turns if text.steps is None else text.steps
        opens[[at for at in starts if at < len(text.response)], row] = True
    any_opens, opens = opens.any(1).tolist(), opens.to(states.device)
    for chunk, logits in forced.split.logits(states):
        for t, column in enumerate(logits.unbind(1), chunk.start):
            new_step = opens[t] if any_opens[t] else None
            tracker.update(column, tokens[t], include=chosen[t], new_step=new_step)
    traces = tracker.finish(range(len(batch)), prompts=[text.prompt for text in batch])
    for trace, text in zip(traces, batch, strict=True):
        trace.steps["turn"] = np.searchsorted(text.turns, trace.steps["start"], "right")
        if text.steps is not None:
            trace.settings["steps"] = text.rule
        if text.turns:
            last_turn = len("".join(trace.tokens["text"][: text.turns[-1]]))
            trace.answer_start = max(trace.answer_start or 0, last_turn)
    return traces


def score(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    responses: Sequence[Response],
    *,
    steps: Steps | Splitter = "line",
    batch_size: int = 8,
    exclude: str | re.Pattern[str] | Sequence[str] | None = None,
    answer_probe: bool | str = False,
    hidden_states: bool | int = False,
    extract_answer: Extract | Sequence[Extract] = final_answer,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Trace]:
    """
    The traces that `record` would have made, had the model generated these responses.

    Args:
        model: A transformers model.
        tokenizer: Its tokenizer.
        prompts: Each a string, taken as it is; chat messages; or token ids.
        responses: Each a string; token ids, less the padding after an end token; a list of
            steps, which get a newline where no whitespace parts them; or messages, of which the
            assistant's words count.
        steps: A rule of `Tracker`; a function from a response's text to strings that join to it;
            or a compiled pattern. A match with a letter or digit starts a step, and any other ends
            one. A token that a boundary cuts goes to the later step.
        batch_size: How many texts share a forward pass.
        exclude: What the model did not choose: a regular expression, or `Tracker`'s two markers.
        answer_probe: Whether to ask for the answer after each step, or the cue to ask with.
        hidden_states: Whether to keep each step's pooled hidden states, from layer ⌊5L/8⌋ of
            the model's L; or the layer to take them from, counted from 1.
        extract_answer: Finds `trace.answer` in `trace.answer_text`, which follows the thinking; or
            one such function for each response.
        chat_template_kwargs: For the chat template, such as `tools` or `enable_thinking`.
        **options: The others of `Tracker`.
    """
    output_layer(model)  # refuses what is not a language model
    layer = choose_layer(model, hidden_states)
    batch_size = whole_number(batch_size, "batch_size", least=1)
    if options.get("on_step"):
        raise TypeError("on_step follows generation; for text that exists, read trace.steps")
    settings = {"model": model.config.name_or_path or None, "logits": "raw"}
    settings["adapter"] = adapter_of(model)
    pattern = None
    if isinstance(exclude, str | re.Pattern):
        pattern, exclude = compiled(exclude, "exclude"), None
        settings["exclude"] = pattern.pattern
    splitter = steps if callable(steps) or isinstance(steps, re.Pattern) else None
    rule = setting_of(splitter) if splitter else ""
    options |= {"eos_token_id": [], "exclude": exclude}
    steps = "given" if splitter else steps
    check_options(tokenizer, steps=steps, **options)  # a wrong option is no text's fault
    end_ids = np.append(model.generation_config.eos_token_id, tokenizer.eos_token_id).tolist()

    def prepare(prompt: Prompt, response: Response) -> Tokenized:
        template, continues = chat_template_kwargs or {}, not model.config.is_encoder_decoder
        text = tokenize(
            tokenizer, prompt, response, template, pattern, end_ids, continues=continues
        )
        for row in text.rows():
            check_fits(model, *row)
        if splitter and text.steps is None:
            text.steps = step_starts(splitter, tokenizer, text, parse_span(exclude))
            text.rule = rule
        return text

    texts = _each_text(prompts, responses, prepare)
    extracts = [extract_answer] * len(texts) if callable(extract_answer) else extract_answer
    traces: dict[int, Trace] = {}

    def run(tracker: Tracker, which: list[int]) -> None:
        batch = [texts[i] for i in which]
        forced = _force(model, batch, hidden_states, keep_cache=bool(answer_probe))
        made = _track(tracker, forced, batch)
        for row, (i, trace) in enumerate(zip(which, made, strict=True)):
            traces[i] = trace
            trace.settings |= settings
            ended = trace.n_tokens and trace.token_ids[-1] in end_ids
            grade = functools.partial(_extracted, extracts[i], trace)
            trace.end("stop" if ended else None, grade=grade)
            if layer is not None:
                pool(trace, forced.hidden[row], layer)
        if answer_probe:
            cue = answer_probe if isinstance(answer_probe, str) else CUE
            probe_answers(forced, tokenizer, batch, made, cue)

    # Texts of like length share a batch. The longest go first, so a lack of memory shows early.
    order = np.argsort([len(text.prompt) + len(text.response) for text in texts])[::-1].tolist()
    kinds: dict[tuple[bool, Any], list[int]] = {}
    for i in order:
        thinking = options.get("thinking") or thinking_of(tokenizer, [texts[i].prompt])
        kinds.setdefault((texts[i].steps is not None, thinking and tuple(thinking)), []).append(i)
    for (given, thinking), some in kinds.items():
        kind: dict[str, Any] = {"steps": "given" if given else steps, "thinking": thinking}
        tracker = Tracker(tokenizer, **{**options, **kind})
        with evaluating(model):
            for start in range(0, len(some), batch_size):
                run(tracker, some[start : start + batch_size])
    return [traces[i] for i in range(len(texts))]
