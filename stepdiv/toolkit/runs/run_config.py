"""How a run's traces are made, and what it needs of the engine that runs the model."""

import importlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from stepdiv import Trace
from stepdiv.core.tracking import rule_settings
from stepdiv.hosts.placement import DeviceMap, check_device_map

BATCH_SIZES = {"transformers": 16, "vllm": 256, "server": 64}
"""The engines, each with its default. vLLM schedules a batch itself, and needs a long queue."""

# These say where and how fast a model runs, so a run may go on with others.
_SPEED_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "gpu_memory_utilization"),
    *("max_num_seqs", "max_num_batched_tokens", "enforce_eager"),
)


@dataclass(frozen=True)
class Sampling:
    """A setting that is None is left to the model's generation config."""

    max_new_tokens: int
    do_sample: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Engine(Protocol):
    """`engine_NAME.py` has a function `load(config: RunConfig) -> Engine`."""

    tokenizer: Any
    """None for a server, whose prompts are messages and not token ids."""
    dtype: str
    """What the model runs in, such as "bfloat16"; never "auto"."""
    model: Any
    """The transformers model, which can score a text once more; None in any other engine."""

    def generate(
        self, prompts: Sequence[Any], sampling: Sampling, seeds: Sequence[int]
    ) -> list[Trace]:
        """
        One trace for each prompt, in order, with its prompt and its finish reason.

        A ValueError means that some prompt cannot be used. The run then finds it and skips it.
        """


@dataclass(frozen=True)
class RunConfig:
    model: str
    engine: str = "transformers"
    device: str | None = None
    device_map: DeviceMap | None = None
    dtype: str = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)
    """The engine's own."""
    tracking: dict[str, Any] = field(default_factory=dict)
    """Options of `Tracker`."""
    probes: dict[str, Any] = field(default_factory=dict)
    """Options that only `score` takes."""
    system: str | None = None
    instruction: str | None = None
    template: dict[str, Any] = field(default_factory=dict)
    """Arguments of the chat template."""
    sampling: Sampling | None = None
    """None if the file holds the responses."""
    seed: int = 0
    grader: str | None = None
    """The name of the user's own."""
    base_url: str | None = None
    top_logprobs: int = 20
    concurrency: int = 8
    retries: int = 3

    def __post_init__(self) -> None:
        if (self.engine == "server") != (self.base_url is not None):
            raise ValueError("--base-url goes with --engine server, which it implies, and no other")
        if self.engine not in BATCH_SIZES:
            raise ValueError(f"--engine takes {' or '.join(BATCH_SIZES)}, got {self.engine!r}")
        if self.engine == "transformers":
            check_device_map(self.device_map, self.device)
            if self.arguments:
                raise ValueError("--engine-arg is for --engine vllm; transformers takes none")
        elif self.device_map is not None:
            raise ValueError(
                "--device-map is for --engine transformers; vLLM spreads a model with "
                "--engine-arg tensor_parallel_size=N, and a server places its own"
            )
        elif asked := [name for name, wanted in self.probes.items() if wanted]:
            raise ValueError(
                f"--engine {self.engine} cannot serve --{asked[0].replace('_', '-')}, which runs "
                "the model over the finished text; leave it out, or use --engine transformers"
            )

    def settings(self) -> dict[str, Any]:
        """All that a trace depends on, but for its row and the model's files."""
        names = ("model", "dtype", "engine", "system", "instruction", "template", "grader")
        found = {"command": "score"} | {name: getattr(self, name) for name in names}
        if self.sampling:
            found |= asdict(self.sampling) | {
                "command": "generate",
                "num_beams": 1,
                "seed": self.seed,
            }
        own = {f"engine_arg {k}": x for k, x in self.arguments.items() if k not in _SPEED_ONLY}
        own |= {"top_logprobs": self.top_logprobs} if self.base_url else {}
        tracking = dict(self.tracking)
        tracking |= rule_settings(tracking["steps"]) if "steps" in tracking else {}
        if self.engine == "transformers":  # which recovers the SFC that passed the limit
            tracking.pop("sfc_memory_mb", None)
        return found | own | tracking | self.probes

    def start_engine(self) -> Engine:
        return importlib.import_module(f"stepdiv.toolkit.runs.engine_{self.engine}").load(self)
