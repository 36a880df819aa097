"""
The one private part of vLLM that stepdiv hooks: the samplers of its model runner.

A logits processor is not told which tokens were drawn, or which drafts were accepted. The runner's
`sampler`, and its `rejection_sampler` in a batch with drafts, get the model's raw logits and return
both. A drafter has no part in that call, so it is the same for n-grams, EAGLE, MTP and the rest.
"""

import dataclasses
import functools
import inspect
import pkgutil
from typing import Any

from torch import Tensor

from stepdiv.hosts.vllm_requests import Requests
from stepdiv.hosts.vllm_support import RESCORE

_RUNNER = "vllm.v1.worker.gpu"
_SAMPLERS = {
    "sampler": "sample.sampler:Sampler",
    "rejection_sampler": "spec_decode.rejection_sampler:RejectionSampler",
}
_ARGUMENTS = ["self", "logits", "input_batch"]
_FIELDS = {
    "input_batch:InputBatch": {"idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos"},
    "sample.output:SamplerOutput": {"sampled_token_ids", "num_sampled"},
}


def _moved(name: str) -> RuntimeError:
    from vllm import __version__

    return RuntimeError(
        f"stepdiv cannot follow vLLM {__version__}, whose {name} has moved or changed. Upgrade "
        f"stepdiv, install vLLM 0.36, or {RESCORE}"
    )


def _samplers(config: Any) -> list[str]:
    return ["sampler"] if config.speculative_config is None else list(_SAMPLERS)


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"{_RUNNER}.{name}")
    except (ImportError, AttributeError) as error:
        raise _moved(name) from error


def check_hook(config: Any) -> None:
    """Refuse, as the engine starts, a version that `hook` does not fit."""
    for name in map(_SAMPLERS.__getitem__, _samplers(config)):
        if list(inspect.signature(_find(name).__call__).parameters)[:3] != _ARGUMENTS:
            raise _moved(name)
    for name, needed in _FIELDS.items():
        kind = _find(name)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        if not needed <= {field.name for field in fields}:
            raise _moved(name)


def hook(runner: Any, requests: Requests) -> None:
    """Only these objects change, and each stays an instance of its class."""
    samplers = {name: getattr(runner, name, None) for name in _samplers(runner.vllm_config)}
    for name, sampler in samplers.items():
        if not callable(sampler):
            raise _moved(f"model_runner.{name}")
    for sampler in samplers.values():
        sampler.__class__ = _traced(type(sampler), requests)


def _traced(kind: type, requests: Requests) -> type:
    def call(self: Any, logits: Tensor, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        draw = functools.partial(kind.__call__, self, logits, input_batch, *args, **kwargs)
        return requests.sample(logits, input_batch, draw)

    return type(kind.__name__, (kind,), {"__call__": call})
