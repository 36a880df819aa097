"""Traces from a server's reply, which holds a few log-probabilities and no logits."""

import base64
import copy
import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from stepdiv.core.answers.markers import KNOWN, Markers
from stepdiv.core.trace import packing
from stepdiv.core.trace.storage import FORMAT_VERSION
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.assembly import step_means, text_columns
from stepdiv.core.tracking.classes import TokenClasses, class_patterns
from stepdiv.core.tracking.rules import Rule, Steps, parse_rule, rule_settings
from stepdiv.core.tracking.text_steps import steps_of
from stepdiv.core.tracking.thinking import given_markers, mark_thinking
from stepdiv.hosts.chat_requests import prompt_of, prompt_text, settings_of
from stepdiv.hosts.replies import read_choices
from stepdiv.hosts.reply_choice import Choice
from stepdiv.hosts.reply_text import reply_text
from stepdiv.hosts.spelling import Spelling
from stepdiv.hosts.top_k import TopK, at_sources, drawn_logprobs


def as_json(trace: Trace) -> dict[str, Any]:
    """An exact trace as a server sends it."""
    content = safetensors.numpy.save(packing.pack([trace]))
    return {"format_version": FORMAT_VERSION, "trace": base64.b64encode(content).decode()}


def _exact(given: Mapping[str, Any], rule: Rule) -> Trace:
    if given.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError("the server runs a newer stepdiv, whose traces this one cannot read")
    try:
        (trace,) = packing.unpack(safetensors.numpy.load(base64.b64decode(given["trace"])))
    except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise ValueError(f"the trace in the reply is damaged ({error})") from None
    if rule.setting not in ("line", trace.settings["steps"]):
        raise ValueError(
            f"the server made this trace with steps={trace.settings['steps']!r}; for others, "
            "start it with --steps"
        )
    trace.meta |= {
        name: given[name] for name in ("probability", "accepted", "refused") if name in given
    }
    return trace


@functools.lru_cache(16)
def _matcher(pattern: re.Pattern[str]) -> Any:
    return functools.lru_cache(200_000)(lambda piece: bool(piece and pattern.search(piece)))


def _means(columns: Mapping[str, Any], weights: NDArray[Any], step: Any, prefix: str) -> Any:
    return {prefix + name: step_means(x, weights * (x == x), step) for name, x in columns.items()}


def _why_no_tokens(choice: Choice) -> str:
    if choice.filtered:
        return "the server's content filter withheld the reply"
    if choice.content.strip():
        why = f"the reply has no log-probabilities; ask for them with {choice.option}"
        if choice.finish_reason == "interrupted":
            why += ". It also ends before its last chunk, which is where stepdiv serve puts a trace"
        return why
    if choice.calls:
        names = ", ".join(call.name for call in choice.calls.values())
        return f"the reply is only a tool call ({names}), which came with no log-probabilities"
    return "the reply is empty, so it has no log-probabilities"


def _cut_off_before_its_text(choice: Choice, prompt: str, settings: dict[str, Any]) -> Trace:
    """Many servers score no thinking. To leave such a reply out would raise a run's accuracy."""
    ended_early = choice.finish_reason in ("length", "interrupted")
    if not ended_early or choice.filtered or choice.content.strip() or choice.calls:
        raise ValueError(_why_no_tokens(choice))
    tokens, steps = text_columns([], np.zeros(0, np.int64), np.zeros(0, bool))
    unscored = {"logprob": np.zeros(0, np.float32)}
    return Trace(
        prompt=prompt,
        finish_reason=choice.finish_reason,
        tokens=tokens | unscored,
        steps=steps | unscored | {"thinking": np.zeros(0, bool)},
        answer_start=0,
        settings=settings,
        meta={"unscored_thinking": choice.reasoning} if choice.reasoning.strip() else {},
    )


def measured(
    choice: Choice,
    sources: Sequence[int],
    spelling: Spelling,
    step: NDArray[np.int64],
    classes: Mapping[str, re.Pattern[str]],
) -> Trace:
    """A trace with only its tokens and its numbers, given each row's source and step."""
    (pieces, texts, _), included = spelling, np.ones(len(sources), bool)
    logprobs = at_sources(drawn_logprobs(choice), sources, np.nan)
    listed = at_sources(np.diff(choice.tops.bounds), sources, 0).any()
    top = TopK(choice, sources, logprobs) if listed else None
    stats = {"logprob": logprobs.astype(np.float32)} | (top.columns() if top else {})
    ids = choice.ids if len(choice.ids) == len(choice.tokens) else [-1] * len(choice.tokens)
    tokens, steps = text_columns(texts, step, included)
    trace = Trace(
        text="".join(texts),
        token_ids=at_sources(np.array(ids), sources, -1).astype(np.int64),
        tokens=tokens | stats,
        steps=steps,
        settings={"source": "logprobs", "top_k": top.k if top else 0},
    )
    broken = np.array([value is not None and value != value for value in choice.logprobs])
    if (broken := at_sources(broken, sources, 0) > 0).any():
        trace.tokens["broken"] = broken  # its logits were NaN, and not merely withheld
    weights: dict[str, NDArray[Any]] = {"": included}
    for name, pattern in classes.items():
        weight = weights[f"{name}/"] = np.fromiter(map(_matcher(pattern), pieces), np.float32)
        trace.tokens[f"{name}/weight"] = weight
        steps[f"{name}/weight"] = np.bincount(step, weight).astype(np.float32)
    for prefix, weight in weights.items():
        steps |= _means(stats, weight, step, prefix)
        if top:
            csd, sfc = top.between_steps(step, weight, prefix)
            trace.csd, trace.sfc = trace.csd | csd, trace.sfc | sfc
    return trace


def trace_of(
    choice: Choice,
    rule: Rule,
    prompt: str = "",
    classes: Mapping[str, re.Pattern[str]] = {},
    forms: Sequence[Markers] = KNOWN,
    asked: Mapping[str, Any] = {},
) -> Trace:
    """`asked` are the settings that its request shows. The caller ends it."""
    if choice.failure:
        raise choice.failure
    if choice.exact:
        return _exact(choice.exact, rule)
    settings = (
        {"model": choice.model, "source": "logprobs"}
        | copy.deepcopy(dict(asked))
        | rule_settings(rule.setting)
        | {"token_classes": {name: pattern.pattern for name, pattern in classes.items()}}
    )
    if not choice.tokens:
        return _cut_off_before_its_text(choice, prompt, settings)
    reply = reply_text(choice, prompt, forms)
    (pieces, _, spelled), thinking = reply.spelling, reply.thinking
    step = steps_of(rule, pieces, spelled, thinking)
    trace = measured(choice, reply.sources, reply.spelling, step, classes)
    trace.prompt, trace.settings = reply.prompt, settings | trace.settings
    trace.finish_reason = "interrupted" if choice.filtered else choice.finish_reason
    if choice.filtered:
        trace.meta["content_filter"] = True
    if reply.unscored_calls:
        trace.meta["unscored_tool_calls"] = reply.unscored_calls
    if reply.unscored_thinking.strip():
        trace.meta["unscored_thinking"] = reply.unscored_thinking
    mark_thinking(trace, spelled, thinking)
    return trace


def traces_of(
    choices: Mapping[int, Choice], make: Callable[[Choice], Trace], report: Callable[[str], None]
) -> list[Trace]:
    """A choice that gives no trace is reported and costs only itself, unless none gives one."""
    traces, faults = [], dict[int, ValueError]()
    for index, choice in choices.items():
        try:
            traces.append(trace := make(choice))
            trace.sample = index
        except ValueError as error:
            faults[index] = error
    if not traces:
        raise next(iter(faults.values()))
    for index, fault in faults.items():
        report(f"choice {index} has no trace: {fault}")
    return traces


class Reading(NamedTuple):
    """The options of `from_completion`, checked, as `trace_of` takes them."""

    rule: Rule
    prompt: str
    classes: Mapping[str, re.Pattern[str]]
    forms: Sequence[Markers]
    asked: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        steps: Steps,
        prompt: str | Sequence[Mapping[str, Any]] | None,
        token_classes: TokenClasses,
        thinking: Sequence[str] | None,
        request: Mapping[str, Any] | None,
    ) -> Self:
        rule, classes = parse_rule(steps), class_patterns(token_classes)
        forms = KNOWN if thinking is None else (given_markers(thinking),)
        prompt = prompt_of(request or {}) if prompt is None else prompt
        return cls(rule, prompt_text(prompt), classes, forms, settings_of(prompt, request))

    def trace(self, choice: Choice) -> Trace:
        return trace_of(choice, *self)

    def traces(self, choices: Mapping[int, Choice]) -> list[Trace]:
        traces = traces_of(choices, self.trace, lambda fault: warnings.warn(fault, stacklevel=5))
        for trace in traces:
            trace.end(trace.finish_reason)
        return traces


def from_completion(
    reply: Any,
    *,
    steps: Steps = "line",
    prompt: str | Sequence[Mapping[str, Any]] | None = None,
    token_classes: TokenClasses = (),
    thinking: Sequence[str] | None = None,
    request: Mapping[str, Any] | None = None,
) -> list[Trace]:
    """
    A trace for each choice in a server's reply. It needs no model and no tokenizer.

    A reply from `stepdiv serve` holds exact traces. Any other gives the columns that its
    log-probabilities support, and never `entropy`, `self_certainty` or the plain CSD and SFC.
    The text is the reply's own, and what has no log-probability is NaN. A failure of the server
    raises a ValueError. Beside a choice that gives a trace, one that does not gives a warning.

    A tool call with no tokens is added to the text as JSON, and named in `unscored_tool_calls`. A
    reply that a content filter ended has `meta["content_filter"]`. A NaN from the server makes
    the trace broken, and a list of the top tokens that adds up to over 1 counts as unknown.

    Args:
        reply: A dict or an SDK's object, or a stream of them: of OpenAI's chat, completions,
            Responses or batch API, or of vLLM, SGLang, TGI, llama.cpp, Ollama, Gemini or LangChain.
            A dict of "tokens" and "logprobs" is one too. A stream is used up; `watch` passes one
            on, and takes an async one too.
        steps: As for `Tracker`.
        prompt: The request's text or messages, which the trace keeps.
        token_classes: As for `Tracker`, by name or pattern.
        thinking: As for `Tracker`.
        request: The request's arguments. The trace keeps its prompt and its sampling, which a gate
            then checks.
    """
    return Reading.of(steps, prompt, token_classes, thinking, request).traces(read_choices(reply))
