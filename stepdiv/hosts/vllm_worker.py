"""The two classes that vLLM loads by name: a logits processor, and the worker's way to reach it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from stepdiv.hosts.vllm_requests import Requests
from stepdiv.hosts.vllm_samplers import check_hook, hook
from stepdiv.hosts.vllm_support import check_config, check_version


def _reserve(config: Any, states: Any) -> Requests:
    """
    An engine that can sleep loads its processors inside a pool of memory, which it unmaps and may
    wipe, while it still answers calls. A pool takes only the allocations of its own thread.
    """
    arguments = cached_tokenizer_from_config(config.model_config), config, states
    if not (config.model_config.enable_sleep_mode or config.model_config.enable_cumem_allocator):
        return Requests(*arguments)
    with ThreadPoolExecutor(1) as thread:
        if states.device.type != "cpu":
            stream = torch.accelerator.current_stream(states.device)
            thread.submit(torch.accelerator.set_stream, stream).result()  # and its device
        return thread.submit(Requests, *arguments).result()


class Processor(LogitsProcessor):
    """Is made before the KV cache is sized, and is told of each request. It changes nothing."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        check_version()
        check_config(vllm_config)
        check_hook(vllm_config)
        self.requests = _reserve(vllm_config, req_states)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """True tells vLLM that the request needs its whole logits."""
        return self.requests.add(req_idx, sampling_params)

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        return logits


class Extension:
    """vLLM mixes this into its worker class. `collective_rpc` carries only builtins and bytes."""

    model_runner: Any
    _stepdiv_requests: Requests | None = None

    def stepdiv_begin(self) -> tuple[int, int, float] | None:
        """How many requests can be followed at once, their logits' width, and SFC's memory."""
        processors = getattr(getattr(self.model_runner, "sampler", None), "logits_processors", [])
        requests = next((x.requests for x in processors if isinstance(x, Processor)), None)
        if requests is None:
            return None
        if requests is not self._stepdiv_requests:
            hook(self.model_runner, requests)
            self._stepdiv_requests = requests
        requests.clear()
        return requests.rows, requests.width, requests.sfc_memory_mb

    def stepdiv_collect(self, ended: list[tuple[str, int]]) -> list[Any] | None:
        return None if self._stepdiv_requests is None else self._stepdiv_requests.collect(ended)

    def stepdiv_peek(self, known: list[tuple[str, int]], csd: bool) -> list[Any] | None:
        return None if self._stepdiv_requests is None else self._stepdiv_requests.peek(known, csd)

    def stepdiv_discard(self, keys: list[str]) -> int | None:
        """How many requests are still followed."""
        if self._stepdiv_requests is None:
            return None
        self._stepdiv_requests.discard(keys)
        return self._stepdiv_requests.in_use
