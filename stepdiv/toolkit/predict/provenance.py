"""Whether traces were made the way that those a model was fitted on were."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stepdiv.core.trace import STEP_CONFIDENCE, Trace
from stepdiv.core.trace.request_settings import OF_THE_REQUEST, QUESTION_START
from stepdiv.core.trace.signals import IS_PROBABILITY

Provenance = dict[str, list[Any]]
"""The values that each setting had."""

# These add a signal and change no other, so they matter only to a model that uses the signal.
_OF_ONE_SIGNAL = {"answer_probe": "answer", "hidden_layer": "hidden", "token_classes": "focused"}
_OF_ONE_SIGNAL |= {"other_model": "compare", "other_adapter": "compare"}
_VARYING = "varying_options"
"""In a provenance, the options of the request that were parts of the problems."""
_OF_NO_FEATURE = ("confidence_k", "extra_stats", IS_PROBABILITY, QUESTION_START, _VARYING)
# Not every host can see these, and release 0.1.0 did not record them.
_WHERE_KNOWN = ("adapter", *OF_THE_REQUEST)
_MAY_VARY = ("prompt", "earlier_turns", "options")
"""These may be parts of the problems, as retrieved text or a conversation's history is."""
_USUAL_VALUES, _MOST_OTHERS = 10, 0.2
_IN_WORDS = {"prompt": "system prompt or template", "earlier_turns": "text of earlier turns"}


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


def _to_lift(bound: bool) -> str:
    option = "the Gate's own check_settings=False" if bound else "check_settings=False"
    return f"{option} (--no-check-settings)"


def _varies(counts: Counter[str]) -> bool:
    """A few odd values among many that are alike are a mixture, and no part of the problems."""
    usual = sum(count for _, count in counts.most_common(_USUAL_VALUES))
    return counts.total() - usual > _MOST_OTHERS * counts.total()


def _without(options: dict[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: options[name] for name in sorted(options.keys() - names)}


def _varying_options(counts: Counter[str]) -> list[str]:
    """`counts` are of whole sets of options, as JSON."""
    by_name: dict[str, Counter[str]] = defaultdict(Counter)
    for options, count in counts.items():
        for name, value in json.loads(options).items():
            by_name[name][value] += count
    for values in by_name.values():
        values[""] = counts.total() - values.total()
    return sorted(name for name, values in by_name.items() if _varies(values))


class SeenSettings:
    """Notes the settings of a fit's traces as they go by."""

    def __init__(self, traces: Sequence[Trace] = ()) -> None:
        self._values: Provenance = {}
        self._tallies: dict[str, Counter[str]] = defaultdict(Counter)
        self._count = 0
        self.add(traces)

    def add(self, traces: Sequence[Trace]) -> None:
        for name in _MAY_VARY:
            for value in (trace.settings[name] for trace in traces if name in trace.settings):
                self._tallies[name][json.dumps(value)] += 1
        for i, trace in _distinct(traces):
            for name in trace.settings.keys() - self._values.keys() - {*_MAY_VARY, QUESTION_START}:
                lacked = (self._count or i) and name not in _WHERE_KNOWN
                self._values[name] = [None] if lacked else []
            for name, values in self._values.items():
                known = name in trace.settings or name not in _WHERE_KNOWN
                if known and trace.settings.get(name) not in values:
                    values.append(trace.settings.get(name))
        check_kind(self._values, traces, self._count)
        self._count += len(traces)

    def _tallied(self) -> Provenance:
        """Those that may vary and do not, each with its commonest value first."""
        seen: Provenance = {}
        for name, counts in self._tallies.items():
            if name == "options":
                seen[_VARYING] = varying = _varying_options(counts)
                every, counts = counts, Counter()
                for options, count in every.items():
                    counts[json.dumps(_without(json.loads(options), varying))] += count
            if not _varies(counts):
                seen[name] = [json.loads(value) for value, _ in counts.most_common()]
        return seen

    def provenance(self, signals: Sequence[str], check: bool, bound: bool = False) -> Provenance:
        """With `check` they must be alike, and for a `bound` also in how they were asked for."""
        seen = {name: x for name, x in sorted(self._values.items()) if _bears_on(name, signals)}
        seen |= self._tallied()
        for name, values in seen.items():
            matters = name != _VARYING and (bound or name not in OF_THE_REQUEST)
            if check and matters and len(values) > 1:
                raise MixedSettings(
                    "the traces were made with different settings: their "
                    f"{_IN_WORDS.get(name, name)} is {values[0]!r} and {values[1]!r}. Fit on each "
                    f"kind apart, or pool them with {_to_lift(bound)}"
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
            value = trace.settings.get(name)
            if name == "options" and value:
                value = _without(value, fitted.get(_VARYING, ()))
            if known and value not in values:
                what = _IN_WORDS.get(name, name)
                return i, (
                    f"was made with other settings: its {what} is {value!r}, and in fit it was "
                    f"{' or '.join(map(repr, values[:_USUAL_VALUES]))}"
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
        raise UnfitTrace(place, f"{how}, so {harm}. Fit on such traces, or use {_to_lift(bound)}")
