"""Generates with vLLM."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import stepdiv.vllm
from stepdiv import Trace
from stepdiv._extras import optional
from stepdiv.core.tracking import check_options
from stepdiv.hosts import check_config
from stepdiv.hosts.loading import check_dtype
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling

# What transformers takes where a generation config is silent. vLLM has no top-k by default.
_DEFAULTS = {"top_k": 50}

_FROM_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class VllmEngine:
    model = None

    def __init__(self, llm: Any) -> None:
        self._llm, self.tokenizer = llm, llm.get_tokenizer()
        self.dtype = str(llm.model_config.dtype).removeprefix("torch.")
        configured = llm.model_config.get_diff_sampling_param()
        self._defaults = _DEFAULTS | {k: x for k, x in configured.items() if k in _FROM_CONFIG}

    def generate(
        self, prompts: Sequence[list[int]], sampling: Sampling, seeds: Sequence[int]
    ) -> list[Trace]:
        from vllm import SamplingParams

        asked = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k")}
        options = self._defaults | {name: x for name, x in asked.items() if x is not None}
        options |= {"max_tokens": sampling.max_new_tokens, "detokenize": False}
        if not sampling.do_sample:
            options["temperature"] = 0
        params = [SamplingParams(seed=seed, **options) for seed in seeds]
        return stepdiv.vllm.generate(self._llm, prompts, params)


def _choose_device(device: str) -> None:
    """vLLM takes the first card that it can see, and runs on whatever it was built for."""
    kind, _, index = device.partition(":")
    if kind == "cuda" and index:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = None if visible is None else [card for card in visible.split(",") if card]
        if not index.isdecimal() or (cards is not None and int(index) >= len(cards)):
            raise ValueError(f"there is no device {device!r} here; `stepdiv doctor` lists them")
        os.environ["CUDA_VISIBLE_DEVICES"] = index if cards is None else cards[int(index)]
    if kind != (own := optional("vllm.platforms", "vllm").current_platform.device_type):
        raise ValueError(f"this vLLM runs on {own}, not on {device}")


def _checked_arguments(config: RunConfig) -> dict[str, Any]:
    """A fault that is left for vLLM's worker to find comes back only as "the engine failed"."""
    own = stepdiv.vllm.engine_arguments(**config.tracking) | {"model": config.model}
    own["dtype"] = check_dtype(config.dtype)
    if taken := sorted(own.keys() & config.arguments.keys()):
        raise ValueError(f"--engine-arg cannot set {taken[0]}, which stepdiv sets itself")
    return config.arguments | own


def load(config: RunConfig) -> VllmEngine:
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    if config.device is not None:
        _choose_device(config.device)
    arguments = _checked_arguments(config)
    from vllm import LLM, EngineArgs
    from vllm.tokenizers import cached_tokenizer_from_config

    try:
        engine_config = EngineArgs(**copy.deepcopy(arguments)).create_engine_config()
    except TypeError as error:
        raise ValueError(f"vLLM does not take this --engine-arg: {error}") from None
    check_config(engine_config)
    check_options(cached_tokenizer_from_config(engine_config.model_config), **config.tracking)
    return VllmEngine(LLM(**arguments))
