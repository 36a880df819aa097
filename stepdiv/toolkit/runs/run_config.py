"""How a run's traces are made, and what it needs of the engine that runs the model."""

import importlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from stepdiv import Trace
from stepdiv.core.tracking import rule_settings
from stepdiv.hosts.placement import DeviceMap, check_device_map
from stepdiv.toolkit.files.credentials import Credentials

BATCH_SIZES = {"transformers": 16, "vllm": 256, "server": 64}
"""The engines, each with its default. vLLM schedules a batch itself, and needs a long queue."""

ENGINE_ARG = "engine_arg "

# These say where and how fast a model runs, so a run may go on with others.
_SPEED_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "gpu_memory_utilization"),
    *("max_num_seqs", "max_num_batched_tokens", "enforce_eager"),
)
# The only values that these fields of a request may have, and what to do instead.
_NOT_FOR_A_SERVER = {
    "n": ((1, None), "each request gives one trace, so use --samples"),
    "stream": ((False, None), "a run reads whole replies"),
    "model": ((), "use --model"),
    "messages": ((), "they come from the file, --system and --instruction"),
}


def engine_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each --engine-arg as a manifest has it, which is without credentials."""
    return {ENGINE_ARG + name: x for name, x in Credentials(arguments).in_fields(arguments).items()}


@dataclass(frozen=True)
class Sampling:
    """A setting that is None is left to the model's generation config."""

    max_new_tokens: int
    do_sample: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Engine(Protocol):
    """
    `engine_NAME.py` has a function `load(config: RunConfig) -> Engine`. A server's engine has
    `replies` in place of `generate`.
    """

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
    base_url: str | None = field(default=None, repr=False)
    top_logprobs: int = 20
    concurrency: int = 8
    retries: int = 3

    def __post_init__(self) -> None:
        if (self.engine == "server") != bool(self.base_url):
            raise ValueError("--base-url goes with --engine server, which it implies, and no other")
        if self.engine not in BATCH_SIZES:
            raise ValueError(f"--engine takes {' or '.join(BATCH_SIZES)}, got {self.engine!r}")
        for name, (allowed, advice) in _NOT_FOR_A_SERVER.items():
            if self.base_url and name in self.arguments and self.arguments[name] not in allowed:
                raise ValueError(f"--engine-arg cannot set {name} for a server; {advice}")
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
        """All that a trace depends on, but for its row and the model's files. It holds no key."""
        names = ("model", "dtype", "engine", "system", "instruction", "template", "grader")
        common = {"command": "score"} | {name: getattr(self, name) for name in names}
        if self.sampling:
            common |= asdict(self.sampling) | {
                "command": "generate",
                "num_beams": 1,
                "seed": self.seed,
            }
        of_engine = engine_settings(
            {name: x for name, x in self.arguments.items() if name not in _SPEED_ONLY}
        )
        if self.base_url:
            of_engine["top_logprobs"] = self.top_logprobs
        tracking = dict(self.tracking)
        tracking |= rule_settings(tracking["steps"]) if "steps" in tracking else {}
        if self.engine == "transformers":  # which recovers the SFC that passed the limit
            tracking.pop("sfc_memory_mb", None)
        return common | of_engine | tracking | self.probes

    def start_engine(self) -> Engine:
        return importlib.import_module(f"stepdiv.toolkit.runs.engine_{self.engine}").load(self)
