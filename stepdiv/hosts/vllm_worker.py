"""The two classes that vLLM loads by name: a logits processor, and the worker's way to reach it."""

from typing import Any

from torch import Tensor
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from stepdiv.hosts.vllm_requests import KEY, Requests
from stepdiv.hosts.vllm_support import check_config, check_version


class Processor(LogitsProcessor):
    """Watches the logits of the requests that carry a key, and changes nothing."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        check_version()
        check_config(vllm_config)
        tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
        self.requests = Requests(tokenizer, vllm_config.additional_config[KEY], req_states)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self.requests.add(req_idx, sampling_params)

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        self.requests.observe(logits, ctx)
        return logits


class Extension:
    """vLLM mixes this into its worker class. `collective_rpc` carries only builtins and bytes."""

    model_runner: Any
    _stepdiv_requests: Requests | None = None

    def stepdiv_begin(self) -> tuple[int, int, float] | None:
        """How many requests can be followed at once, their logits' width, and SFC's memory."""
        # vLLM puts a user's processors after its penalties and biases. The first sees raw logits.
        processors = getattr(getattr(self.model_runner, "sampler", None), "logits_processors", [])
        processors.sort(key=lambda each: not isinstance(each, Processor))
        if not processors or not isinstance(processors[0], Processor):
            return None
        requests = self._stepdiv_requests = processors[0].requests
        requests.clear()
        return requests.rows, requests.width, requests.sfc_memory_mb

    def stepdiv_collect(self, ended: list[tuple[str, int, int]]) -> list[Any] | None:
        return None if self._stepdiv_requests is None else self._stepdiv_requests.collect(ended)

    def stepdiv_peek(self, known: list[tuple[str, int]]) -> list[bytes] | None:
        return None if self._stepdiv_requests is None else self._stepdiv_requests.peek(known)

    def stepdiv_discard(self, keys: list[str]) -> int | None:
        """How many requests are still followed."""
        if self._stepdiv_requests is None:
            return None
        self._stepdiv_requests.discard(keys)
        return self._stepdiv_requests.in_use
