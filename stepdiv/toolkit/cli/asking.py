"""The models and estimators that `estimate` and `study` are told of."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from rich.progress import Progress
from typer import Option

from stepdiv.toolkit.cli.terminal import note, progress

NAMES = (
    *("self_certainty", "p_true", "p_sufficient", "self_consistency", "verbalized"),
    *("verbalized_reasoning", "judge", "regression_head", "activations", "reward"),
    *("reward_model", "tag_logits", "written_tags"),
)
TRAINED = ("regression_head", "activations", "reward")
OF_LOGITS = ("self_certainty", "tag_logits", *TRAINED)


def _models(text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Models", **more)


Names = Annotated[
    list[str] | None, Option("--estimator", "-e", help=f"Repeatable: {', '.join(NAMES)}.")
]
Samples = Annotated[int, Option(min=1, help="For self_consistency.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest that a model may reason.")]
Model = Annotated[str, _models("A transformers model's name or folder, or a name at --url.")]
Url = Annotated[
    str | None, _models("An OpenAI-compatible server that runs --model. Its key: OPENAI_API_KEY.")
]
JudgeName = Annotated[str | None, _models("The model of the judge, if it is not --model.")]
JudgeUrl = Annotated[str | None, _models("A server that runs the judge.")]
RewardName = Annotated[str | None, _models("For reward_model: a sequence classifier.")]
BatchSize = Annotated[int, _models("How many replies are written at once.", min=1)]
Device = Annotated[str | None, _models("By default a GPU if there is one.")]
Dtype = Annotated[str, _models("auto (float32 on a CPU), float32, bfloat16 or float16.")]


class Cast:
    """Each model is loaded when it is first needed. `given` are the command's parameters."""

    def __init__(self, given: Mapping[str, Any], usual: Sequence[str], cache: Path) -> None:
        self._given, self._cache = given, cache
        self._bar: Progress | None = None
        self.made: list[Any] = []
        if given["judge_url"] and not given["judge"]:
            raise ValueError("--judge-url needs the model's name there, as --judge")
        usual = [name for name in usual if not (given["url"] and name in OF_LOGITS)]
        usual += ["judge"] * bool(given["judge"]) + ["reward_model"] * bool(
            given.get("reward_model")
        )
        self.names = list(dict.fromkeys(given["estimator"] or usual))
        for name in self.names:
            if name not in NAMES:
                raise ValueError(f"--estimator takes {', '.join(NAMES)}; got {name!r}")
            if name in OF_LOGITS and given["url"]:
                raise ValueError(f"{name} looks inside the model, so it cannot use --url")
            if name == "reward_model" and not given.get("reward_model"):
                raise ValueError("reward_model needs a model's name, as --reward-model")

    def refuse(self, names: Sequence[str], why: str) -> None:
        if wrong := [name for name in self.names if name in names]:
            raise ValueError(f"{wrong[0]} {why}")

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        with progress() as self._bar:
            self._task = self._bar.add_task("preparing", total=None)
            yield

    def _advance(self, done: int, total: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=done, total=total)

    def _load(self, name: str, url: str | None) -> Any:
        from stepdiv.estimators import Endpoint, LocalModel
        from stepdiv.toolkit.models.loading import load_model

        if url:
            model: Any = Endpoint(
                name, base_url=url, workers=self._given["batch_size"], cache=self._cache
            )
        else:
            note(f"loading {name}")
            loaded = load_model(name, self._given["device"], self._given["dtype"], images=True)
            model = LocalModel(*loaded, batch_size=self._given["batch_size"], cache=self._cache)
        model._on_progress = self._advance
        return model

    @functools.cached_property
    def model(self) -> Any:
        return self._load(self._given["model"], self._given["url"])

    def _make(self, name: str) -> Any:
        from stepdiv import estimators as e

        given = self._given
        length = {"max_new_tokens": given["max_new_tokens"]}
        if name == "judge":
            model = self._load(given["judge"], given["judge_url"]) if given["judge"] else self.model
            return e.Judge(model, **length)
        if name == "reward_model":
            return e.RewardModel(given["reward_model"], device=given["device"])
        if name == "written_tags":
            return e.TagConfidence()
        if name == "self_consistency":
            return e.SelfConsistency(self.model, samples=given["samples"], **length)
        if name.startswith("verbalized"):
            return e.Verbalized(self.model, reasoning=name != "verbalized", **length)
        plain = (e.SelfCertainty, e.PTrue, e.PSufficient, e.RegressionHead, e.ActivationRegressor)
        kinds = {kind.name: kind for kind in (*plain, e.RewardHead)}
        return kinds.get(name, e.TagConfidence)(self.model)

    def estimators(self) -> Iterator[Any]:
        for name in self.names:
            if self._bar:
                self._bar.update(self._task, description=name)
            self.made.append(self._make(name))
            yield self.made[-1]

    def missing(self) -> list[dict[str, Any]]:
        return [
            {"estimator": estimator.name, "values": count, "because": reason}
            for estimator in self.made
            for reason, count in estimator.missing.most_common()
        ]
