"""Traces for text that already exists."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from stepdiv.core.answers.extraction import final_answer
from stepdiv.core.answers.grading import Grade
from stepdiv.core.ops.checks import whole_number
from stepdiv.core.ops.layout import PADDING
from stepdiv.core.scoring.chat import Prompt
from stepdiv.core.scoring.model_reader import ModelReader, Reader
from stepdiv.core.scoring.splitting import Splitter, setting_of, step_starts
from stepdiv.core.scoring.teacher_forcing import padded
from stepdiv.core.scoring.tokenization import Response, Tokenized, tokenize
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.classes import compiled
from stepdiv.core.tracking.rules import Steps, parse_span
from stepdiv.core.tracking.thinking import thinking_of
from stepdiv.core.tracking.tracker import Tracker, check_options

Extract = Callable[[str], str | None]
Prepared = TypeVar("Prepared")


def _extracted(extract: Extract, trace: Trace, text: str, cut_off: bool) -> Grade:
    """A response that ends in its thinking has no answer."""
    return Grade(extract(text) if text or not trace.text else None, None)


def each_text(
    prompts: Sequence[Any], responses: Sequence[Any], prepare: Callable[[int, Any, Any], Prepared]
) -> list[Prepared]:
    """`prepare(number, prompt, response)` of each, with errors that say which text it was."""
    if isinstance(prompts, str) or isinstance(responses, str):
        raise TypeError(
            "prompts and responses must be lists; for one text, pass [prompt], [response]"
        )
    if len(prompts) != len(responses):
        raise ValueError(f"there are {len(prompts)} prompts and {len(responses)} responses")
    texts = []
    for i, pair in enumerate(zip(prompts, responses, strict=True)):
        try:
            texts.append(prepare(i, *pair))
        except (TypeError, ValueError) as error:
            error.args = (f"text {i}: {error}" if len(prompts) > 1 else str(error),)
            raise
    return texts


def tokenized(
    reader: Reader,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    responses: Sequence[Response],
    exclude: str | re.Pattern[str] | None,
    template: Mapping[str, Any] | None,
) -> list[Tokenized]:
    """The texts, each checked to be one that the reader can read."""
    pattern = None if exclude is None else compiled(exclude, "exclude")
    end_ids = [*reader.end_ids, tokenizer.eos_token_id]

    def prepare(number: int, prompt: Prompt, response: Response) -> Tokenized:
        options = (template or {}, pattern, end_ids)
        text = tokenize(tokenizer, prompt, response, *options, continues=reader.continues)
        reader.check(text, number)
        return text

    return each_text(prompts, responses, prepare)


def longest_first(texts: Sequence[Tokenized]) -> list[int]:
    """So that texts of like length share a batch, and a lack of memory shows early."""
    return np.argsort([len(text.prompt) + len(text.response) for text in texts])[::-1].tolist()


def _track(
    tracker: Tracker, reader: Reader, batch: list[Tokenized], predicting: list[torch.Tensor]
) -> list[Trace]:
    """Feed the tracker as generation would have."""
    states = pad_sequence(predicting, batch_first=True)
    tokens = padded([text.response for text in batch], PADDING, states.device).T
    chosen = padded([text.chosen for text in batch], 0, states.device).bool().T.contiguous()
    opens = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, text in enumerate(batch):
        starts = text.turns if text.steps is None else text.steps
        opens[[at for at in starts if at < len(text.response)], row] = True
    any_opens, opens = opens.any(1).tolist(), opens.to(states.device)
    for chunk, logits in reader.logits(states):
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

    The logits are the model's own, after any soft cap or scale, and are made about 17 million at a
    time. Text is tokenized with the checkpoint's own rule for digits, which transformers 5 drops
    for SmolLM2.

    Args:
        model: A transformers model.
        tokenizer: Its tokenizer.
        prompts: Each a string, taken as it is; chat messages; or token ids.
        responses: Each a string; token ids, less the padding after an end token; a list of
            steps, which get a newline where no whitespace parts them; or messages, of which the
            assistant's words count.
        steps: A rule of `Tracker`; a function from a response's text to strings that join to it;
            or a compiled pattern. A match with a letter or digit starts a step, and any other ends
            one. A token that a boundary cuts goes to the later step. A piece with no token that
            the model chose makes no step, nor does a pattern's piece with no letter or digit.
        batch_size: How many texts share a forward pass.
        exclude: What the model did not choose: `Tracker`'s two markers, or a regular expression,
            which leaves out every token that it touches.
        answer_probe: Whether to ask for the answer after each step, or the cue to ask with.
        hidden_states: Whether to keep each step's pooled hidden states, from layer ⌊5L/8⌋ of
            the model's L; or the layer to take them from, counted from 1.
        extract_answer: Finds `trace.answer` in `trace.answer_text`, which follows the thinking; or
            one such function for each response.
        chat_template_kwargs: For the chat template, such as `tools` or `enable_thinking`.
        **options: The others of `Tracker`.
    """
    reader = model if isinstance(model, Reader) else ModelReader(model)
    reader.probe(tokenizer, hidden_states, answer_probe)
    batch_size = whole_number(batch_size, "batch_size", least=1)
    if options.get("on_step"):
        raise TypeError("on_step follows generation; for text that exists, read trace.steps")
    settings = reader.settings | {"logits": "raw"}
    pattern = None
    if isinstance(exclude, str | re.Pattern):
        pattern, exclude = compiled(exclude, "exclude"), None
        settings["exclude"] = pattern.pattern
    splitter = steps if callable(steps) or isinstance(steps, re.Pattern) else None
    rule = setting_of(splitter) if splitter else ""
    options |= {"eos_token_id": [], "exclude": exclude}
    steps = "given" if splitter else steps
    check_options(tokenizer, steps=steps, **options)  # a wrong option is no text's fault
    end_ids = [*reader.end_ids, tokenizer.eos_token_id]

    def split(number: int, prompt: Prompt, text: Tokenized) -> Tokenized:
        if not splitter or text.steps is not None:
            return text
        starts = step_starts(splitter, tokenizer, text, parse_span(exclude))
        return replace(text, steps=starts, rule=rule)

    texts = tokenized(reader, tokenizer, prompts, responses, pattern, chat_template_kwargs)
    texts = each_text(prompts, texts, split)
    extracts = [extract_answer] * len(texts) if callable(extract_answer) else extract_answer
    traces: dict[int, Trace] = {}

    def run(tracker: Tracker, which: list[int]) -> None:
        batch = [texts[i] for i in which]
        made = _track(tracker, reader, batch, reader.read(batch, which))
        for i, trace in zip(which, made, strict=True):
            traces[i] = trace
            trace.settings |= settings
            ended = trace.n_tokens and trace.token_ids[-1] in end_ids
            grade = functools.partial(_extracted, extracts[i], trace)
            trace.end("stop" if ended else None, grade=grade)
        reader.add_columns(batch, made)

    kinds: dict[tuple[bool, Any], list[int]] = {}
    for i in longest_first(texts):
        thinking = options.get("thinking") or thinking_of(tokenizer, [texts[i].prompt])
        kinds.setdefault((texts[i].steps is not None, thinking and tuple(thinking)), []).append(i)
    for (given, thinking), some in kinds.items():
        kind: dict[str, Any] = {"steps": "given" if given else steps, "thinking": thinking}
        tracker = Tracker(tokenizer, **{**options, **kind})
        with reader.running():
            for start in range(0, len(some), batch_size):
                run(tracker, some[start : start + batch_size])
    return [traces[i] for i in range(len(texts))]
