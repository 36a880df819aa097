"""Whether traces were made the way that those a model was fitted on were."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stepdiv.core.trace import STEP_CONFIDENCE, Trace
from stepdiv.core.trace.request_settings import OF_THE_REQUEST
from stepdiv.core.trace.signals import IS_PROBABILITY

Provenance = dict[str, list[Any]]
"""The values that each setting had."""

# These add a signal and change no other, so they matter only to a model that uses the signal.
_OF_ONE_SIGNAL = {"answer_probe": "answer", "hidden_layer": "hidden", "token_classes": "focused"}
_OF_NO_FEATURE = ("confidence_k", "extra_stats", IS_PROBABILITY)
# Not every host can see these, and release 0.1.0 did not record them.
_WHERE_KNOWN = ("adapter", *OF_THE_REQUEST)
_MOST_PROMPTS = 10
"""With more, the system prompt is a part of each problem, as when it holds retrieved text."""

_TO_LIFT = "check_settings=False (--no-check-settings)"


class UnfitTrace(ValueError):
    """A trace that a classifier cannot take. Its arguments are its place, and what is wrong."""

    def __str__(self) -> str:
        return f"trace {self.args[0]} {self.args[1]}"


class MixedSettings(ValueError):
    """The traces of a fit were not all made alike."""


def _distinct(traces: Sequence[Trace]) -> Iterator[tuple[int, Trace]]:
    """Those whose settings are not the last one's, with their places."""
    for i, trace in enumerate(traces):
        if not i or trace.settings != traces[i - 1].settings:
            yield i, trace


def _kind(source: object, top_k: object) -> str:
    if source != "logprobs":
        return "exact, from the logits"
    if top_k:
        return f"from the top {top_k} log-probabilities"
    return "from its tokens' log-probabilities alone"


def check_kind(fitted: Provenance, traces: Sequence[Trace], before: int = 0) -> None:
    """Numbers from all the logits and from a server's top k never mean the same."""
    wanted = _kind(*(fitted.get(name, [None])[0] for name in ("source", "top_k")))
    for i, trace in _distinct(traces):
        if (kind := _kind(trace.settings.get("source"), trace.settings.get("top_k"))) != wanted:
            raise UnfitTrace(
                before + i,
                f"is {kind}, and the first trace of the fit is {wanted}; their numbers do not mean "
                "the same, so fit a classifier for each kind",
            )


def _bears_on(name: str, signals: Iterable[str]) -> bool:
    signal = name if name.startswith(STEP_CONFIDENCE) else _OF_ONE_SIGNAL.get(name)
    return not name.startswith(_OF_NO_FEATURE) and (signal is None or signal in signals)


class SeenSettings:
    """Notes the settings of a fit's traces as they go by."""

    def __init__(self, traces: Sequence[Trace] = ()) -> None:
        self._values: Provenance = {}
        self._count = 0
        self.add(traces)

    def add(self, traces: Sequence[Trace]) -> None:
        for i, trace in _distinct(traces):
            for name in trace.settings.keys() - self._values.keys():
                lacked = (self._count or i) and name not in _WHERE_KNOWN
                self._values[name] = [None] if lacked else []
            for name, values in self._values.items():
                known = name in trace.settings or name not in _WHERE_KNOWN
                is_full = name == "prompt" and len(values) > _MOST_PROMPTS
                if known and not is_full and trace.settings.get(name) not in values:
                    values.append(trace.settings.get(name))
        check_kind(self._values, traces, self._count)
        self._count += len(traces)

    def provenance(self, signals: Sequence[str], check: bool, bound: bool = False) -> Provenance:
        """With `check` they must be alike, and for a `bound` also in how they were asked for."""
        seen = {name: x for name, x in sorted(self._values.items()) if _bears_on(name, signals)}
        if len(seen.get("prompt", ())) > _MOST_PROMPTS:
            del seen["prompt"]
        for name, values in seen.items():
            if check and len(values) > 1 and (bound or name not in OF_THE_REQUEST):
                raise MixedSettings(
                    f"the traces were made with different settings: their {name} is {values[0]!r} "
                    f"and {values[1]!r}. Fit on each kind apart, or pool them with {_TO_LIFT}"
                )
        return seen


def first_difference(
    fitted: Provenance, traces: Sequence[Trace], names: Iterable[str]
) -> tuple[int, str] | None:
    """The place of the first trace that differs in one of these settings, and how it does."""
    wanted = {name: fitted.get(name, [None]) for name in names}
    for i, trace in _distinct(traces):
        for name, values in wanted.items():
            known = name in trace.settings or name not in _WHERE_KNOWN
            if known and (value := trace.settings.get(name)) not in values:
                what = "system prompt or template" if name == "prompt" else name
                return i, (
                    f"was made with other settings: its {what} is {value!r}, and in fit it was "
                    f"{' or '.join(map(repr, values))}"
                )
    return None


def check_settings(
    fitted: Provenance, signals: Sequence[str], traces: Sequence[Trace], bound: bool = False
) -> None:
    """A `bound` also rests on the sampling and the prompt."""
    names = [x for x in fitted if _bears_on(x, signals) and (bound or x not in OF_THE_REQUEST)]
    if "steps" in fitted:
        names.append("steps_version")  # which the first version of a rule does not have
    if difference := first_difference(fitted, traces, names):
        place, how = difference
        harm = "the gate's bound does not hold for it" if bound else "its probability would be off"
        raise UnfitTrace(place, f"{how}, so {harm}. Fit on such traces, or use {_TO_LIFT}")
