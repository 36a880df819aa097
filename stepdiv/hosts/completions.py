"""Traces from a server's reply, which holds a few log-probabilities and no logits."""

import base64
import codecs
import copy
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from stepdiv.core.answers.markers import KNOWN, Markers, Thinking, find_thinking, opened_by
from stepdiv.core.trace import packing
from stepdiv.core.trace.storage import FORMAT_VERSION
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.assembly import step_means, text_columns
from stepdiv.core.tracking.classes import TokenClasses, class_patterns
from stepdiv.core.tracking.rules import Rule, Steps, parse_rule, rule_settings
from stepdiv.core.tracking.text_steps import steps_of
from stepdiv.core.tracking.thinking import given_markers, mark_thinking
from stepdiv.hosts.chat_requests import prompt_of, prompt_text, settings_of
from stepdiv.hosts.replies import Choice, read_choices
from stepdiv.hosts.top_k import TopK, as_logprobs

_SPECIAL = re.compile(
    r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|</?s>|<(?:[be]os|pad|\w+_of_turn)>|\[/?(?:THINK|INST)\]"
)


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


def _drop_echo(choice: Choice, prompt: str) -> str:
    """With `echo` the prompt comes first, and its first token has no log-probability."""
    texts = _texts(choice.tokens)[1]
    lengths = np.cumsum([*map(len, texts)])
    if prompt and (at := "".join(texts).find(prompt)) >= 0:
        size = int(lengths.searchsorted(at + len(prompt), "right"))
    elif choice.echoed is not None and choice.echoed <= len(texts):
        size = choice.echoed
    else:
        raise ValueError(
            "the reply echoes its prompt, and does not say where that ends; pass prompt="
        )
    for column in (choice.tokens, choice.logprobs, choice.tops):
        del column[:size]
    return prompt or "".join(texts[:size])


def _texts(tokens: Sequence[Any]) -> tuple[list[str], list[str]]:
    """As a vocabulary's pieces, and with each character in the token that completes it."""
    if bytes not in set(map(type, tokens)):
        return list(tokens), list(tokens)
    parts = [x if isinstance(x, bytes) else x.encode(errors="replace") for x in tokens]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    texts = list(map(decoder.decode, parts))
    texts[-1] += decoder.decode(b"", final=True)
    return [part.decode(errors="surrogateescape") for part in parts], texts


def _thinking(choice: Choice, text: str, prompt: str, forms: Sequence[Markers]) -> Thinking:
    """Where the tokens hold no marker, the reply's own division into thinking and answer counts."""
    thought, content = choice.reasoning.strip(), choice.content.strip()
    covered = bool(thought) and text.lstrip().startswith(thought[:50]) and text.strip() != content
    found = find_thinking(text, forms, covered or bool(opened_by(prompt, forms)))
    if covered and content and not found.markers and (at := text.rfind(content)) > 0:
        end = len(text[:at].rstrip())
        return Thinking([(0, end)], end, False, [(end, end, "closing")])
    return found


@functools.lru_cache(16)
def _matcher(pattern: re.Pattern[str]) -> Any:
    return functools.lru_cache(200_000)(lambda piece: bool(piece and pattern.search(piece)))


def _means(columns: Mapping[str, Any], weights: NDArray[Any], step: Any, prefix: str) -> Any:
    return {prefix + name: step_means(x, weights * (x == x), step) for name, x in columns.items()}


def trace_of(
    choice: Choice,
    rule: Rule,
    prompt: str = "",
    classes: Mapping[str, re.Pattern[str]] = {},
    forms: Sequence[Markers] = KNOWN,
    asked: Mapping[str, Any] = {},
) -> Trace:
    """`asked` are the settings that its request shows. The caller ends it."""
    if choice.exact:
        return _exact(choice.exact, rule)
    if not choice.tokens:
        raise ValueError(f"the reply has no log-probabilities; ask for them with {choice.option}")
    if choice.logprobs[0] is None and choice.tops[:1] in ([], [[]]) and choice.content:
        prompt = _drop_echo(choice, prompt)
    pieces, spelled = _texts(choice.tokens)
    whole, texts = "".join(spelled), spelled
    if whole.startswith("token_id:"):
        raise ValueError("the reply's tokens are ids; leave out return_tokens_as_token_ids")
    if hidden := {x for x in _SPECIAL.findall(whole) if x not in choice.content or "|" in x}:
        pieces, texts = (["" if x in hidden else x for x in own] for own in (pieces, spelled))
    thinking = _thinking(choice, whole, prompt, forms)
    step, logprobs = steps_of(rule, pieces, spelled, thinking), as_logprobs(choice.logprobs)
    top, included = (
        TopK(choice.tops, logprobs, choice.drawn_first) if any(choice.tops) else None,
        np.ones(len(step), bool),
    )
    stats = {"logprob": logprobs.astype(np.float32)} | (top.columns() if top else {})
    tokens, steps = text_columns(texts, step, included)
    trace = Trace(
        text="".join(texts),
        token_ids=np.array(choice.ids)
        if len(choice.ids) == len(step) > 0
        else np.full(len(step), -1),
        prompt=prompt,
        finish_reason=choice.finish_reason,
        tokens=tokens | stats,
        steps=steps,
        settings={"model": choice.model, "source": "logprobs", "top_k": top.k if top else 0}
        | copy.deepcopy(dict(asked))
        | rule_settings(rule.setting)
        | {"token_classes": {name: pattern.pattern for name, pattern in classes.items()}},
    )
    if any(broken := [value is not None and value != value for value in choice.logprobs]):
        trace.tokens["broken"] = np.array(broken)  # its logits were NaN, and not merely withheld
    weights: dict[str, NDArray[Any]] = {"": included}
    for name, pattern in classes.items():
        own = weights[f"{name}/"] = np.fromiter(map(_matcher(pattern), pieces), np.float32)
        trace.tokens[f"{name}/weight"] = own
        steps[f"{name}/weight"] = np.bincount(step, own).astype(np.float32)
    for prefix, own in weights.items():
        steps |= _means(stats, own, step, prefix)
        if top and len(step):
            csd, sfc = top.between_steps(step, own, prefix)
            trace.csd, trace.sfc = trace.csd | csd, trace.sfc | sfc
    mark_thinking(trace, spelled, thinking)
    return trace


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

    Args:
        reply: A dict or an SDK's object, or a stream of them: of OpenAI's chat, completions,
            Responses or batch API, or of vLLM, SGLang, llama.cpp, Ollama or Gemini. A dict of
            "tokens" and "logprobs" is one too.
        steps: As for `Tracker`.
        prompt: The request's text or messages, which the trace keeps.
        token_classes: As for `Tracker`, by name or pattern.
        thinking: As for `Tracker`.
        request: The request's arguments. The trace keeps its prompt and its sampling, which a gate
            then checks.
    """
    rule, classes, traces = parse_rule(steps), class_patterns(token_classes), []
    forms = KNOWN if thinking is None else (given_markers(thinking),)
    prompt = prompt_of(request or {}) if prompt is None else prompt
    text, asked = prompt_text(prompt), settings_of(prompt, request)
    for index, choice in read_choices(reply).items():
        traces.append(trace := trace_of(choice, rule, text, classes, forms, asked))
        trace.sample = index
        trace.end(trace.finish_reason)
    return traces
