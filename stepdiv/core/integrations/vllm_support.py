"""Which versions and configurations of vLLM can be followed."""

import re
from typing import Any

from stepdiv._extras import optional
from stepdiv.core.integrations.vllm_requests import KEY

OLDEST = (0, 31)

HOW_TO_START = "start it as LLM(model, **stepdiv.vllm.engine_arguments())"

_RESCORE = "Turn it off, or generate without stepdiv and pass the text to stepdiv.score"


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
        "speculative decoding, which shows it positions that are then rejected": (
            config.speculative_config is not None
        ),
        "batch-sharded sampling, which moves a request between ranks": (
            config.parallel_config.enable_batch_sharded_sampling
        ),
    }
    for what, present in unsupported.items():
        if present:
            raise ValueError(f"stepdiv cannot follow {what}. {_RESCORE}")
    if not isinstance(config.additional_config, dict) or KEY not in config.additional_config:
        raise ValueError(f"the engine's additional_config lacks {KEY!r}; {HOW_TO_START}")


def hub_name(name: str) -> str:
    """Offline, vLLM renames a model to its folder in the cache. Traces keep the name it goes by."""
    cached = re.search(r"models--([^/]+)/snapshots/[^/]+/?$", name)
    return cached[1].replace("--", "/") if cached else name
