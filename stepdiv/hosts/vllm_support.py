"""Which versions and configurations of vLLM can be followed."""

import copy
import re
import uuid
from collections.abc import Iterable
from typing import Any

from stepdiv._extras import optional
from stepdiv.core.trace.request_settings import SAMPLING_OPTIONS, sampling_setting
from stepdiv.core.trace.trace import Trace
from stepdiv.hosts.replies import finish_reason_of
from stepdiv.hosts.vllm_requests import KEY

OLDEST = (0, 31)

HOW_TO_START = "start it as LLM(model, **stepdiv.vllm.engine_arguments())"

NO_PROCESSOR = f"its sampler lacks stepdiv's processor; {HOW_TO_START}"
NO_ROW = "a request found no free row in the tracker, or its sampler did not show its logits"

RESCORE = "generate without stepdiv and pass the text to stepdiv.score"


def check_version() -> None:
    version = optional("vllm", "vllm").__version__
    # A build from source without git tags calls itself "dev", and gets the benefit of the doubt.
    if (found := re.match(r"(\d+)\.(\d+)", version)) and (int(found[1]), int(found[2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise ImportError(
            f'stepdiv needs vLLM {oldest} or later, and this is {version}; run: pip install "vllm>='
            f'{oldest}"'
        )


def check_config(config: Any) -> None:
    unsupported = {
        "batch-sharded sampling, which moves a request between ranks": (
            config.parallel_config.enable_batch_sharded_sampling
        ),
        "vLLM's older model runner, which its log says that a setting here needs": (
            not getattr(config, "use_v2_model_runner", True)
        ),
    }
    for what, present in unsupported.items():
        if present:
            raise ValueError(f"stepdiv cannot follow {what}. Turn it off, or {RESCORE}")
    if config.model_config.is_diffusion:
        raise ValueError("stepdiv cannot follow a diffusion model, which has no next token")
    if not isinstance(config.additional_config, dict) or KEY not in config.additional_config:
        raise ValueError(f"the engine's additional_config lacks {KEY!r}; {HOW_TO_START}")


def hub_name(name: str) -> str:
    """Offline, vLLM renames a model to its folder in the cache. Traces keep the name it goes by."""
    cached = re.search(r"models--([^/]+)/snapshots/[^/]+/?$", name)
    return cached[1].replace("--", "/") if cached else name


def keyed(shared: Any, sample: int) -> tuple[str, Any]:
    """vLLM's own samples of a prompt would share a key, so each is a request to itself."""
    own, key = copy.copy(shared), uuid.uuid4().hex
    own.n, own.seed = 1, None if shared.seed is None else shared.seed + sample
    own.extra_args = {**(shared.extra_args or {}), KEY: key}
    return key, own


def first_answer(answers: Iterable[Any], otherwise: str) -> Any:
    """Of the workers' answers. Under tensor parallelism, all give the same."""
    for answer in answers:
        if answer is not None:
            return answer
    raise RuntimeError(f"stepdiv cannot follow this engine: {otherwise}")


def worker_settings(model_config: Any, width: int) -> dict[str, Any]:
    names = {name: hub_name(getattr(model_config, name)) for name in ("model", "tokenizer")}
    masked = getattr(model_config, "masked_token_ids", None)
    return names | {"logits": "processed" if masked else "raw", "width": width}


def request_settings(params: Any, lora_request: Any) -> dict[str, Any]:
    options = {name: getattr(params, name, None) for name in SAMPLING_OPTIONS}
    adapter = None if lora_request is None else hub_name(lora_request.lora_path)
    settings: dict[str, Any] = {"sampling": sampling_setting(options), "adapter": adapter}
    if params.structured_outputs is not None:
        settings["logits"] = "processed"  # a grammar's mask comes before the sampler
    return settings


def complete(trace: Trace, stopped: bool, returned: list[int], reason: str | None) -> None:
    """Check the trace against what vLLM returned, and end it as that did."""
    seen = trace.token_ids.tolist()
    # vLLM notices a stop string late if the token that completes it ends inside a character, and
    # older versions also return the drafts that were accepted after it.
    if stopped and len(seen) < len(returned):
        returned, reason = returned[: len(seen)], "stop"
    if seen != returned:
        raise RuntimeError(
            f"vLLM returned {len(returned)} tokens that differ from the {len(seen)} that it showed "
            f"stepdiv; {RESCORE}"
        )
    trace.end(finish_reason_of(reason) or "interrupted")
