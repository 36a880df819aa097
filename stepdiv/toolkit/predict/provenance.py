"""Whether traces were made the way that those a model was fitted on were."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from stepdiv.core.trace import STEP_CONFIDENCE, Trace
from stepdiv.core.trace.signals import IS_PROBABILITY

Provenance = dict[str, list[Any]]
"""The values that each setting had."""

# These add a signal and change no other, so they matter only to a model that uses the signal.
_OF_ONE_SIGNAL = {"answer_probe": "answer", "hidden_layer": "hidden", "token_classes": "focused"}
_OF_NO_FEATURE = ("confidence_k", "extra_stats", IS_PROBABILITY)


def _distinct(traces: Sequence[Trace], before: int = 0) -> Iterator[tuple[int, Trace]]:
    """Those whose settings are not the last one's, with their places."""
    for i, trace in enumerate(traces):
        if not i or trace.settings != traces[i - 1].settings:
            yield before + i, trace


def with_distinct_settings(traces: Sequence[Trace]) -> list[Trace]:
    """Empty traces that have the same provenance as these."""
    settings = {repr(trace.settings): trace.settings for _, trace in _distinct(traces)}
    return [Trace(settings=each) for each in settings.values()]


def kind_of(trace: Trace) -> Provenance:
    """What its numbers come from: all the logits, or a server's top k log-probabilities."""
    return {name: [trace.settings[name]] for name in ("source", "top_k") if name in trace.settings}


def _in_words(provenance: Provenance) -> str:
    if provenance.get("source") != ["logprobs"]:
        return "exact, from the logits"
    (k,) = provenance.get("top_k", [0])
    return (
        f"from the top {k} log-probabilities" if k else "from its tokens' log-probabilities alone"
    )


def check_kind(
    fitted: Provenance,
    traces: Sequence[Trace],
    whose: str = "each trace of the fit",
    before: int = 0,
) -> None:
    wanted = _in_words(fitted)
    for i, trace in _distinct(traces, before):
        if (own := _in_words(kind_of(trace))) != wanted:
            raise ValueError(
                f"trace {i} is {own}, and {whose} is {wanted}; their numbers do not mean the same, "
                "so fit a classifier for each kind"
            )


def provenance_of(traces: Sequence[Trace], signals: Sequence[str]) -> Provenance:
    check_kind(kind_of(traces[0]) if traces else {}, traces, "trace 0")
    names = {
        name for trace in traces for name in trace.settings if not name.startswith(_OF_NO_FEATURE)
    }
    seen: Provenance = {}
    for name in sorted(names):
        signal = name if name.startswith(STEP_CONFIDENCE) else _OF_ONE_SIGNAL.get(name)
        if signal is None or signal in signals:
            seen[name] = []
            for trace in traces:
                if trace.settings.get(name) not in seen[name]:
                    seen[name].append(trace.settings.get(name))
    return seen


def difference(fitted: Provenance, traces: Sequence[Trace]) -> str | None:
    check_kind(fitted, traces)
    unversioned = (
        {"steps_version": fitted.get("steps_version", [None])} if "steps" in fitted else {}
    )
    for i, trace in _distinct(traces):
        for name, values in (fitted | unversioned).items():
            if (value := trace.settings.get(name)) not in values:
                return (
                    f"trace {i} was made with other settings: its {name} is {value!r}, and in fit "
                    f"it was {' or '.join(map(repr, values))}"
                )
    return None


def warn_of_difference(fitted: Provenance, traces: Sequence[Trace]) -> None:
    if found := difference(fitted, traces):
        warnings.warn(f"{found}; its probability may be far off", UserWarning, stacklevel=3)
