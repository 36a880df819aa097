"""Whether traces were made the way that those a model was fitted on were."""

import warnings
from collections.abc import Sequence
from typing import Any

from stepdiv.core.trace import STEP_CONFIDENCE, Trace
from stepdiv.toolkit.classifiers.signals import IS_PROBABILITY

Provenance = dict[str, list[Any]]
"""The values that each setting had."""

# These add a signal and change no other, so they matter only to a model that uses the signal.
_OF_ONE_SIGNAL = {"answer_probe": "answer", "hidden_layer": "hidden", "token_classes": "focused"}
_OF_NO_FEATURE = ("confidence_k", "extra_stats", IS_PROBABILITY)


def provenance_of(traces: Sequence[Trace], signals: Sequence[str]) -> Provenance:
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
    unversioned = {"steps_version": fitted.get("steps_version", [None])} if fitted else {}
    for i, trace in enumerate(traces):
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
