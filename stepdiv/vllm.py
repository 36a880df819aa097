"""
Traces from vLLM.

    llm = LLM(name, **stepdiv.vllm.engine_arguments(steps="line"))
    traces = stepdiv.vllm.generate(llm, prompts, SamplingParams(n=4, max_tokens=512))
"""

import json
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from stepdiv.core.scoring.chat import Prompt, encode_prompt
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.callbacks import CallbackThread, OnStep, SharedCallback
from stepdiv.core.tracking.distributions import warn_of_limit
from stepdiv.core.tracking.rules import parse_rule, parse_span
from stepdiv.core.tracking.tracker import Tracker, TrackerOptions
from stepdiv.hosts.vllm_requests import KEY
from stepdiv.hosts.vllm_support import (
    NO_PROCESSOR,
    NO_ROW,
    check_config,
    check_version,
    complete,
    first_answer,
    keyed,
    request_settings,
    worker_settings,
)
from stepdiv.hosts.vllm_watcher import Watcher

if TYPE_CHECKING:
    from stepdiv.hosts.cutting import ConfidenceCut

__all__ = ["engine_arguments", "generate"]

_WORKER = "stepdiv.hosts.vllm_worker"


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
        **options: Those of `Tracker`. They travel to vLLM's worker as JSON, so a token class is a
            name, a pattern as a string, or a list of weights. They are part of the key of vLLM's
            compile cache. By default `sfc_memory_mb` has room for 64 steps a row, up to 2,000 MB.
    """
    check_version()
    if unknown := sorted(options.keys() - TrackerOptions.__optional_keys__):
        known = ", ".join(["max_rows", *TrackerOptions.__annotations__])
        raise TypeError(f"{unknown[0]} is not an option here; these are: {known}")
    for option in ("extra_stats", "extra_divergences"):
        if options.get(option):
            raise ValueError(
                f"{option} are functions, which cannot be sent to vLLM's worker; generate without "
                f"them, and pass the text to stepdiv.score(..., {option}=...)"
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
    llm: Any,
    prompts: Sequence[Prompt],
    sampling_params: Any = None,
    *,
    lora_request: Any = None,
    on_step: OnStep | None = None,
    cut: "ConfidenceCut | None" = None,
) -> list[Trace]:
    """
    Generate as `llm.generate` does, and return a trace of each sequence.

    Every prompt is checked before any is queued. A prompt's `n` samples are adjacent.

    Args:
        llm: A `vllm.LLM` that was given `engine_arguments()`.
        prompts: Each a string, taken as it is; chat messages; or token ids.
        sampling_params: A `SamplingParams`, or one for each prompt. By default, the model's.
        lora_request: The adapter for all of the prompts.
        on_step: Called with each finished `Step`, on another thread. If it returns
            `stepdiv.STOP`, that sequence ends within a few tokens. Its exception is raised at the
            end, with the traces as its attribute `traces`.
        cut: Ends a sequence within a few tokens of where its confidence falls.
    """
    engine = llm.llm_engine
    check_config(engine.vllm_config)
    if engine.get_num_unfinished_requests():
        raise RuntimeError("the engine has unfinished requests; wait for them, or abort them")
    if engine.is_sleeping():
        raise RuntimeError("the engine is asleep, and would never answer; call llm.wake_up()")
    requests = list(_requests(llm, prompts, sampling_params, lora_request))
    callback = None if on_step is None else CallbackThread(on_step)
    options = engine.vllm_config.additional_config[KEY]
    shared = SharedCallback(callback.send, 0) if callback else None
    tracker = Tracker(llm.get_tokenizer(), **options, eos_token_id=[], on_step=shared)
    rows, width, sfc_memory_mb = first_answer(llm.collective_rpc("stepdiv_begin"), NO_PROCESSOR)
    tracker.settings.update(worker_settings(llm.model_config, width))
    by_key, traces = {request.key: request for request in requests}, dict[str, Trace]()
    watcher = Watcher(llm, tracker, list(by_key), callback, cut) if on_step or cut else None

    def collect(ended: dict[str, Any]) -> None:
        lengths = [(key, len(output.token_ids) if output else 0) for key, output in ended.items()]
        answer = first_answer(llm.collective_rpc("stepdiv_collect", args=(lengths,)), NO_ROW)
        prompt_ids = [by_key[key].prompt["prompt_token_ids"] for key in ended]
        made = tracker.unpack([packed for packed, _ in answer], prompts=prompt_ids)
        for key, (packed, stopped), trace in zip(ended, answer, made, strict=True):
            traces[key], trace.sample = trace, by_key[key].sample
            trace.settings |= request_settings(by_key[key].params, lora_request)
            if output := ended[key]:
                complete(trace, stopped, list(output.token_ids), output.finish_reason)
            if watcher:
                watcher.end(key, packed, trace)

    try:
        for ended in _run(engine, requests, rows, lora_request, watcher):
            collect(ended)
    except BaseException:
        if engine.get_num_unfinished_requests():
            engine.abort_request(list(by_key))
        raise
    if any(trace.sfc_missing for trace in traces.values()):
        warn_of_limit(sfc_memory_mb, stacklevel=3)
    ordered = [traces[request.key] for request in requests]
    if callback:
        callback.wait()
        callback.raise_error("they are this exception's `traces`", traces=ordered)
    return ordered


def _requests(llm: Any, prompts: Any, params: Any, lora_request: Any) -> Iterator[_Request]:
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
            key, own = keyed(shared, sample)
            own.output_kind = RequestOutputKind.FINAL_ONLY
            yield _Request(key, prompt, own, sample)


def _run(
    engine: Any, requests: list[_Request], rows: int, lora_request: Any, watcher: Watcher | None
) -> Iterator[dict[str, Any]]:
    """
    Keeps at most `rows` requests in the engine. Yields, by key, the `CompletionOutput` of those
    that have ended, or None for those that the watcher ended.

    Collecting them waits for the device, so they come in groups of a fifth of the rows.
    """
    waiting, running = deque(requests), set[str]()
    ended: dict[str, Any] = {}
    while True:
        while waiting and len(running) + len(ended) < rows:
            key, prompt, params, _ = waiting.popleft()
            engine.add_request(key, prompt, params, lora_request=lora_request)
            running.add(key)
        # Data-parallel ranks ask this together before each step, and step until all are done.
        if not engine.has_unfinished_requests():
            return
        for output in engine.step():
            if output.finished:
                if not output.outputs[0].token_ids:
                    raise RuntimeError("vLLM ended a request with no token; its log says why")
                (ended[output.request_id],) = output.outputs
                running.remove(output.request_id)
        if fallen := watcher.poll(running) if watcher else []:
            engine.abort_request(fallen)
            running.difference_update(fallen)
            ended |= dict.fromkeys(fallen)
        if ended and (watcher or len(ended) >= rows // 5 or not running):
            yield ended
            ended = {}
