"""Traces for text that already exists."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepdiv.core.ops.checks import whole_number
from stepdiv.core.scoring.answer_probe import CUE, probe_answers
from stepdiv.core.scoring.answers import final_expression
from stepdiv.core.scoring.forward import SplitModel, context_length, evaluating
from stepdiv.core.scoring.hidden import choose_layer, pool
from stepdiv.core.scoring.teacher_forcing import run_pass
from stepdiv.core.scoring.transcripts import Prompt, Response, Transcriber, Transcript
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.classes import compiled
from stepdiv.core.tracking.tracker import Tracker

Extract = Callable[[str], str | None]


def check_fits(
    model: Any, prompt: Sequence[int], response: Sequence[int] = (), room: int = 0
) -> None:
    limit, size = context_length(model), len(prompt) + len(response)
    if model.config.is_encoder_decoder:
        size = max(len(prompt), len(response) + 1)
    if limit is not None and size + room > limit:
        what = "prompt and response have" if response else "prompt has"
        raise ValueError(f"the {what} {size} tokens, and the model's context holds {limit}")
    known = model.get_input_embeddings().weight.shape[0]
    if wrong := [i for i in (*prompt, *response) if not 0 <= i < known]:
        raise ValueError(f"token id {wrong[0]} is outside the model's vocabulary of {known}")


def _transcribe(
    model: Any, transcriber: Transcriber, prompts: Sequence[Any], responses: Sequence[Any]
) -> list[Transcript]:
    if isinstance(prompts, str) or isinstance(responses, str):
        raise TypeError(
            "prompts and responses must be lists; for one text, pass [prompt], [response]"
        )
    if len(prompts) != len(responses):
        raise ValueError(f"there are {len(prompts)} prompts and {len(responses)} responses")
    transcripts = []
    for i, pair in enumerate(zip(prompts, responses, strict=True)):
        try:
            transcripts.append(transcriber(*pair))
            check_fits(model, transcripts[-1].prompt, transcripts[-1].response)
        except (TypeError, ValueError) as error:
            error.args = (f"text {i}: {error}" if len(prompts) > 1 else str(error),)
            raise
    return transcripts


def score(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    responses: Sequence[Response],
    *,
    batch_size: int = 8,
    exclude: str | re.Pattern[str] | Sequence[str] | None = None,
    answer_probe: bool | str = False,
    hidden_states: bool | int = False,
    extract_answer: Extract | Sequence[Extract] = final_expression,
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
            steps, which get a newline where no
            whitespace parts them; or messages, of which the assistant's words count.
        batch_size: How many texts share a forward pass.
        exclude: What the model did not choose: a regular expression, or `Tracker`'s two markers.
        answer_probe: Whether to ask for the answer after each step, or the cue to ask with.
        hidden_states: Whether to keep each step's pooled hidden states, from five eighths up the
            model; or the layer to take it from, counted from 1.
        extract_answer: Finds `trace.answer` in a response's text; or one such function for each.
        chat_template_kwargs: For the chat template, such as `tools` or `enable_thinking`.
        **options: Those of `Tracker`.
    """
    split, layer = SplitModel(model), choose_layer(model, hidden_states)
    batch_size = whole_number(batch_size, "batch_size", least=1)
    if options.get("on_step"):
        raise TypeError("on_step follows generation; for text that exists, read trace.steps")
    pattern = compiled(exclude, "exclude") if isinstance(exclude, str | re.Pattern) else None
    options = options | {"eos_token_id": [], "exclude": None if pattern else exclude}
    by_rule = Tracker(tokenizer, **options)
    end_ids = np.append(model.generation_config.eos_token_id, tokenizer.eos_token_id)
    transcriber = Transcriber(tokenizer, chat_template_kwargs or {}, pattern, end_ids.tolist())
    transcripts = _transcribe(model, transcriber, prompts, responses)
    extracts = [extract_answer] * len(prompts) if callable(extract_answer) else extract_answer

    traces: dict[int, Trace] = {}
    sizes = [len(each.prompt) + len(each.response) for each in transcripts]
    for given in (False, True):
        # Texts of like length share a batch. The longest go first, so a lack of memory shows early.
        order = [i for i in np.argsort(sizes)[::-1].tolist() if transcripts[i].steps_given == given]
        as_given: dict[str, Any] = options | {"steps": "given"}
        tracker = Tracker(tokenizer, **as_given) if given and order else by_rule
        for start in range(0, len(order), batch_size):
            which = order[start : start + batch_size]
            with evaluating(model):
                batch = [transcripts[i] for i in which]
                found = run_pass(split, tracker, batch, bool(answer_probe), layer)
                for i, trace in zip(which, found.traces, strict=True):
                    ended = trace.n_tokens and trace.token_ids[-1] in end_ids
                    trace.finish_reason = "stop" if ended else None
                    trace.answer = extracts[i](trace.text)
                    if pattern:
                        trace.settings["exclude"] = pattern.pattern
                if layer is not None:
                    for trace, states in zip(found.traces, found.hidden, strict=True):
                        pool(trace, states, layer)
                if answer_probe:
                    cue = answer_probe if isinstance(answer_probe, str) else CUE
                    probe_answers(split, tokenizer, found.cache, found.traces, cue)
            traces.update(zip(which, found.traces, strict=True))
    return [traces[i] for i in range(len(transcripts))]
