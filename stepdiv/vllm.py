"""
Traces from vLLM.

    llm = LLM(name, **stepdiv.vllm.engine_arguments(steps="line"))
    traces = stepdiv.vllm.generate(llm, prompts, SamplingParams(n=4, max_tokens=512))
"""

import copy
import json
import math
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Unpack

from stepdiv.core.integrations.vllm_requests import KEY
from stepdiv.core.integrations.vllm_support import (
    HOW_TO_START,
    check_config,
    check_version,
    hub_name,
)
from stepdiv.core.scoring.chat import Prompt, encode_prompt
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.config import SFC_MEMORY_MB
from stepdiv.core.tracking.distributions import warn_of_limit
from stepdiv.core.tracking.rules import parse_rule, parse_span
from stepdiv.core.tracking.tracker import Tracker, TrackerOptions

__all__ = ["engine_arguments", "generate"]

_WORKER = "stepdiv.core.integrations.vllm_worker"


class _Request(NamedTuple):
    key: str
    prompt: dict[str, Any]
    params: Any
    sample: int


def engine_arguments(
    *, max_rows: int | None = None, **options: Unpack[TrackerOptions]
) -> dict[str, Any]:
    """
    The arguments that make an `LLM` ready for `generate`. Memory is reserved as it starts.

    Args:
        max_rows: The most requests to follow at once. By default 1.25 × `max_num_seqs`, up to 320.
        **options: Those of `Tracker`. They travel to vLLM's worker as JSON.
    """
    check_version()
    if unknown := sorted(options.keys() - TrackerOptions.__optional_keys__):
        known = ", ".join(["max_rows", *TrackerOptions.__annotations__])
        raise TypeError(f"{unknown[0]} is not an option here; these are: {known}")
    if options.get("extra_stats"):
        raise ValueError(
            "extra_stats are functions, which cannot be sent to vLLM's worker; generate without "
            "them, and pass the text to stepdiv.score(..., extra_stats=...)"
        )
    parse_rule(options.get("steps", "line"))
    parse_span(options.get("exclude"))
    if math.isinf(options.get("sfc_memory_mb", 0)):
        raise ValueError("sfc_memory_mb is reserved when vLLM starts, so it must be finite")
    given = {**options} if max_rows is None else {**options, "max_rows": max_rows}
    try:
        plain = json.loads(json.dumps(given))
    except TypeError as error:
        raise TypeError(f"options for vLLM must be strings, numbers and lists: {error}") from None
    return {
        "logits_processors": [f"{_WORKER}:Processor"],
        "worker_extension_cls": f"{_WORKER}.Extension",
        "additional_config": {KEY: plain},
    }


def generate(
    llm: Any, prompts: Sequence[Prompt], sampling_params: Any = None, *, lora_request: Any = None
) -> list[Trace]:
    """
    Generate as `llm.generate` does, and return a trace of each sequence.

    Every prompt is checked before any is queued. A prompt's `n` samples are adjacent.

    Args:
        llm: A `vllm.LLM` that was given `engine_arguments()`.
        prompts: Each a string, taken as it is; chat messages; or token ids.
        sampling_params: A `SamplingParams`, or one for each prompt. By default, the model's.
        lora_request: The adapter for all of the prompts.
    """
    engine = llm.llm_engine
    check_config(engine.vllm_config)
    if engine.has_unfinished_requests():
        raise RuntimeError("the engine has unfinished requests; wait for them, or abort them")
    requests = list(_requests(llm, prompts, sampling_params, lora_request))
    options = engine.vllm_config.additional_config[KEY]
    tracker = Tracker(llm.get_tokenizer(), **options)
    rows, width = _ask(
        llm, "stepdiv_begin", f"its sampler lacks stepdiv's processor; {HOW_TO_START}"
    )
    names = {name: hub_name(getattr(llm.model_config, name)) for name in ("model", "tokenizer")}
    tracker.settings.update(names, logits="raw", width=width)
    by_key, traces = {request.key: request for request in requests}, {}
    try:
        for outputs in _run(engine, requests, rows, lora_request):
            ended = [by_key[output.request_id] for output in outputs]
            ids = [request.prompt["prompt_token_ids"] for request in ended]
            unpacked = tracker.unpack(_collect(llm, outputs), prompts=ids)
            for request, output, trace in zip(ended, outputs, unpacked, strict=True):
                traces[request.key] = _completed(trace, request, output.outputs[0])
    except BaseException:
        if engine.has_unfinished_requests():
            engine.abort_request(list(by_key))
        raise
    if any(trace.sfc_missing for trace in traces.values()):
        warn_of_limit(options.get("sfc_memory_mb", SFC_MEMORY_MB), stacklevel=3)
    return [traces[request.key] for request in requests]


def _requests(llm: Any, prompts: Any, params: Any, lora_request: Any) -> Iterator[_Request]:
    """vLLM's own samples of a prompt would share a key, so each is a request to itself."""
    from vllm.exceptions import VLLMValidationError
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    if isinstance(prompts, str):
        raise TypeError("prompts must be a list; for one text, pass [prompt]")
    params = llm.get_default_sampling_params() if params is None else params
    params = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(params) != len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts and {len(params)} sampling_params")
    tokenizer, check = llm.get_tokenizer(), llm.llm_engine.input_processor
    for i, (given, shared) in enumerate(zip(prompts, params, strict=True)):
        try:
            ids = encode_prompt(tokenizer, given, {})
            prompt: Any = tokens_input(ids)
            check.process_inputs("", prompt, shared, ("generate",), lora_request=lora_request)
        except (TypeError, ValueError, VLLMValidationError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"prompt {i}: {error}" if len(prompts) > 1 else str(error)) from None
        for sample in range(shared.n):
            own, key = copy.copy(shared), uuid.uuid4().hex
            own.n, own.output_kind = 1, RequestOutputKind.FINAL_ONLY
            own.seed = None if shared.seed is None else shared.seed + sample
            own.extra_args = {**(shared.extra_args or {}), KEY: key}
            yield _Request(key, prompt, own, sample)


def _run(
    engine: Any, requests: list[_Request], rows: int, lora_request: Any
) -> Iterator[list[Any]]:
    """
    Keeps at most `rows` requests in the engine, and yields the outputs of those that have ended.

    Collecting them waits for the device, so they come in groups of a fifth of the rows.
    """
    waiting, running = deque(requests), 0
    ended: list[Any] = []
    while waiting or running:
        while waiting and running + len(ended) < rows:
            key, prompt, params, _ = waiting.popleft()
            engine.add_request(key, prompt, params, lora_request=lora_request)
            running += 1
        outputs = [output for output in engine.step() if output.finished]
        running -= len(outputs)
        ended += outputs
        if ended and (len(ended) >= rows // 5 or not running):
            yield ended
            ended = []


def _collect(llm: Any, outputs: list[Any]) -> list[Any]:
    drawn = [(output.request_id, output.outputs[0].token_ids) for output in outputs]
    if not all(ids for _, ids in drawn):
        raise RuntimeError("vLLM ended a request with no token; its log says why")
    ended = [(key, len(ids), ids[-1]) for key, ids in drawn]
    return _ask(llm, "stepdiv_collect", "its sampler never showed a request", ended)


def _ask(llm: Any, method: str, otherwise: str, *arguments: Any) -> Any:
    """The first answer from the workers. Under tensor parallelism, all give the same."""
    for answer in llm.collective_rpc(method, args=arguments):
        if answer is not None:
            return answer
    raise RuntimeError(f"stepdiv cannot follow this engine: {otherwise}")


def _completed(trace: Trace, request: _Request, completion: Any) -> Trace:
    """The trace, checked against what vLLM returned, and with what only that can say."""
    seen, returned = trace.token_ids.tolist(), list(completion.token_ids)
    reason = completion.finish_reason
    # vLLM notices a stop string late if the token that completes it ends inside a character.
    if len(seen) < len(returned) and any(s in trace.text for s in request.params.stop or ()):
        returned, reason = returned[: len(seen)], "stop"
    if seen != returned:
        raise RuntimeError(
            f"vLLM returned {len(returned)} tokens that differ from the {len(seen)} that it showed "
            "stepdiv; generate without stepdiv, and pass the text to stepdiv.score"
        )
    trace.finish_reason = reason if reason in ("stop", "length") else "criterion"
    trace.sample = request.sample
    if request.params.structured_outputs is not None:
        trace.settings["logits"] = "processed"  # a grammar's mask comes before every processor
    return trace
