"""The options with which `estimate` and `study` choose estimators, and the models that they ask."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import stepdiv
from stepdiv.cli.run_commands import DEVICE_MAP_HELP, json_or_text
from stepdiv.cli.terminal import note, progress
from stepdiv.hosts.client import environment_key, server_at
from stepdiv.hosts.placement import DeviceMap, check_device_map

# Each takes `stepdiv.estimators`, which is slow to import, and an `EstimatorLoader`.
ESTIMATORS: dict[str, Callable[[Any, "EstimatorLoader"], Any]] = {
    "self_certainty": lambda e, x: e.SelfCertainty(x.model),
    "p_true": lambda e, x: e.PTrue(x.model),
    "p_sufficient": lambda e, x: e.PSufficient(x.model),
    "self_consistency": lambda e, x: e.SelfConsistency(x.model, samples=x.options.samples, **x.cap),
    "verbalized": lambda e, x: e.Verbalized(x.model),
    "verbalized_reasoning": lambda e, x: e.Verbalized(x.model, reasoning=True, **x.cap),
    "judge": lambda e, x: e.Judge(x.judge, **x.cap),
    "regression_head": lambda e, x: e.RegressionHead(x.model),
    "activations": lambda e, x: e.ActivationRegressor(x.model),
    "reward": lambda e, x: e.RewardHead(x.model),
    "reward_model": lambda e, x: e.RewardModel(
        x.options.reward_model, device=x.options.device, device_map=x.device_map
    ),
    "tag_logits": lambda e, x: e.TagConfidence(x.model),
    "written_tags": lambda e, x: e.TagConfidence(),
}
TRAINED = ("regression_head", "activations", "reward")
_WHITE_BOX = ("self_certainty", "tag_logits", *TRAINED)

_option = functools.partial(Option, rich_help_panel="Models")


@dataclass(frozen=True)
class EstimatorOptions:
    model: Annotated[
        str, _option(help="The language model to ask: its name or folder, or its name on a server.")
    ]
    estimator: Annotated[
        list[str] | None, Option("--estimator", "-e", help=f"Repeatable: {', '.join(ESTIMATORS)}.")
    ] = None
    samples: Annotated[int, Option(min=1, help="For self_consistency.")] = 20
    max_new_tokens: Annotated[int, Option(min=1, help="The longest that a model may reason.")] = 256
    url: Annotated[
        str | None,
        _option("--base-url", help="The server of --model. Its key: OPENAI_API_KEY."),
    ] = None
    judge: Annotated[
        str | None, _option("--judge-model", help="The judge, if it is not --model.")
    ] = None
    judge_url: Annotated[
        str | None, _option(help="The judge's server. A key of its own: JUDGE_API_KEY.")
    ] = None
    reward_model: Annotated[str | None, _option(help="A trained sequence classifier.")] = None
    batch_size: Annotated[int, _option(help="How many replies are written at once.", min=1)] = 16
    device: Annotated[str | None, _option(help="By default a GPU if there is one.")] = None
    device_map: Annotated[str | None, _option(help=DEVICE_MAP_HELP)] = None
    dtype: Annotated[
        str, _option(help="auto (float32 on a CPU), float32, bfloat16 or float16.")
    ] = "auto"


class EstimatorLoader:
    """Makes the estimators that were asked for, and loads each model when it is first needed."""

    def __init__(self, options: EstimatorOptions, defaults: Sequence[str], cache: Path) -> None:
        self.options: EstimatorOptions = options
        self._cache, self.progress = cache, progress()
        self._task = self.progress.add_task("preparing", total=None)
        self._made: list[Any] = []
        self.cap: dict[str, int] = {"max_new_tokens": options.max_new_tokens}
        self.device_map: DeviceMap | None = options.device_map and json_or_text(options.device_map)
        check_device_map(self.device_map, options.device)
        if options.judge_url and not options.judge:
            raise ValueError("--judge-url needs the model's name there, as --judge-model")
        defaults = [name for name in defaults if not (options.url and name in _WHITE_BOX)]
        defaults += [name for name in ("judge", "reward_model") if getattr(options, name)]
        self.names = list(dict.fromkeys(options.estimator or defaults))
        if unknown := [name for name in self.names if name not in ESTIMATORS]:
            raise ValueError(f"--estimator takes {', '.join(ESTIMATORS)}; got {unknown[0]!r}")
        if options.url:
            self.refuse(_WHITE_BOX, "looks inside the model, so it cannot use --base-url")
        if not options.reward_model:
            self.refuse(["reward_model"], "needs a model's name, as --reward-model")

    def refuse(self, names: Sequence[str], why: str) -> None:
        if wrong := [name for name in self.names if name in names]:
            raise ValueError(f"{wrong[0]} {why}")

    def _load(self, name: str, url: str | None, key: str) -> Any:
        from stepdiv.estimators import Endpoint, LocalModel
        from stepdiv.hosts.loading import load_model

        size = self.options.batch_size
        if url:
            model: Any = Endpoint(name, base_url=url, api_key=key, workers=size, cache=self._cache)
        else:
            note(f"loading {name}")
            loaded = load_model(
                name, self.options.device, self.options.dtype, self.device_map, images=True
            )
            model = LocalModel(*loaded, batch_size=size, cache=self._cache)
        model.on_progress = functools.partial(self.progress.update, self._task)
        return model

    @functools.cached_property
    def model(self) -> Any:
        return self._load(self.options.model, self.options.url, environment_key())

    @property
    def judge(self) -> Any:
        name, url, first_url = self.options.judge, self.options.judge_url, self.options.url
        if not name:
            return self.model
        is_second_server = url and first_url and server_at(url) != server_at(first_url)
        key = os.environ.get("JUDGE_API_KEY") or ("" if is_second_server else environment_key())
        return self._load(name, url, key)

    def estimators(self) -> Iterator[Any]:
        for name in self.names:
            self.progress.update(self._task, description=name)
            self._made.append(ESTIMATORS[name](stepdiv.estimators, self))
            yield self._made[-1]

    def missing(self) -> list[dict[str, Any]]:
        return [
            {"estimator": estimator.name, "values": count, "because": reason}
            for estimator in self._made
            for reason, count in estimator.missing.most_common()
        ]
