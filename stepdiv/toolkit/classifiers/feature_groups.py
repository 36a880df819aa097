"""
The groups of features. Each maps a trace to named numbers, with NaN where one is undefined, and
raises KeyError if the trace lacks its signal. Saved models refer to these names: a feature's
definition never changes, and a new one takes a new name.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.ops import MEASURES
from stepdiv.core.trace import STEP_CONFIDENCE, Trace, has_logits, holds_digit
from stepdiv.toolkit.classifiers.signals import WHOLE_CONFIDENCE, step_column

Features = dict[str, float]

_DIGITS = re.compile(r"\d+")

# Sums and maxima of uncertainty span orders of magnitude, so they enter as logarithms.
_SUMMARIES: dict[str, Callable[[NDArray[Any]], Any]] = {
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "std": np.std,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
    "log_sum": lambda values: np.log(0.02 + abs(values).sum()),
    "log_max": lambda values: np.log(0.02 + abs(values).max()),
    "mean_log": lambda values: np.log(0.001 + abs(values)).mean(),
}


def _summarise(name: str, values: NDArray[Any], *ways: str) -> Features:
    known = values[np.isfinite(values)].astype(np.float64)
    return {f"{name}_{way}": _SUMMARIES[way](known) if len(known) else math.nan for way in ways}


def _of_tokens(trace: Trace, among: Any, prefix: str = "", **ways: tuple[str, ...]) -> Features:
    chosen = trace.tokens["included"] & among
    features: Features = {}
    for name, own in ways.items():
        if name not in trace.tokens and not has_logits(trace):
            continue
        features |= _summarise(prefix + name, trace.tokens[name][chosen], *own)
    return features


def _length(trace: Trace) -> Features:
    return {
        "log_tokens": math.log1p(trace.tokens["included"].sum()),
        "log_steps": math.log1p(trace.n_steps),
        "cut_off": float(trace.finish_reason in ("length", "confidence")),
    }


def _tokens(trace: Trace) -> Features:
    return _of_tokens(
        trace, True, entropy=("mean", "log_sum"), logprob=("mean",), self_certainty=("mean",)
    )


def _surprisal(trace: Trace) -> Features:
    logprob, digits = trace.tokens["logprob"], holds_digit(trace)
    return {
        **_of_tokens(trace, True, logprob=("log_sum", "log_max")),
        **_of_tokens(trace, digits, "digit_", logprob=("log_max", "mean")),
        **_summarise("step", trace.steps["logprob"], "min", "last"),
        "share_unknown": float(np.isnan(logprob).mean()) if len(logprob) else math.nan,
    }


def _top_k(trace: Trace) -> Features:
    features = _summarise("step_entropy", trace.steps["top_k_entropy"], "max", "last")
    ways = {"top_k_entropy": ("mean", "log_sum"), "top_k_confidence": ("mean",)}
    features |= _of_tokens(trace, True, **ways)
    features |= _of_tokens(
        trace, holds_digit(trace), "digit_", top_k_entropy=("log_sum", "log_max")
    )
    return features | _summarise("csd_js", trace.csd["top_k/js"], "mean")


def _steps(trace: Trace) -> Features:
    entropy = _summarise("entropy", trace.steps["entropy"], "max", "last")
    return entropy | _summarise("self_certainty", trace.steps["self_certainty"], "min")


def _numbers(trace: Trace) -> Features:
    digits = holds_digit(trace) & trace.tokens["included"]
    features = _of_tokens(trace, digits, entropy=("log_sum", "log_max"), logprob=("log_sum",))
    return features | {"log_count": math.log1p(digits.sum())}


def _results(trace: Trace) -> Features:
    """The first mention of each number that the prompt lacks, and every mention of the last one."""
    ends = np.cumsum([len(text) for text in trace.tokens["text"]])
    mentions = list(_DIGITS.finditer("".join(trace.tokens["text"])))
    given = set(_DIGITS.findall(trace.prompt))
    seen, (new, final) = set(given), np.zeros((2, trace.n_tokens), bool)
    for mention in mentions:
        first, last = np.searchsorted(ends, [mention.start(), mention.end() - 1], "right")
        new[first : last + 1] |= mention[0] not in seen
        final[first : last + 1] |= mention[0] == mentions[-1][0]
        seen.add(mention[0])
    ways = {"logprob": ("log_sum",), "self_certainty": ("min",)}
    return {
        "log_new": math.log1p(len(seen - given)),
        **_of_tokens(trace, new, "new_", **ways),
        "final_is_given": float(mentions[-1][0] in given) if mentions else math.nan,
        **_of_tokens(trace, final, "final_", **ways),
    }


def _between_steps(table: str, trace: Trace) -> Features:
    columns = getattr(trace, table)
    features = _summarise("js", columns["js"], "mean", "min", "max", "last")
    for name in ("kl", "hellinger", "entropy_diff"):
        features |= _summarise(name, columns[name], "mean")
    return features


def _one_measure(table: str, measure: str, trace: Trace) -> Features:
    values = getattr(trace, table)[measure]
    return _summarise("value", values, "mean", "std", "min", "max", "first", "last")


def _focused(trace: Trace) -> Features:
    return _summarise("csd_js", trace.csd["numbers/js"], "log_sum", "max")


def _answer(trace: Trace) -> Features:
    logprob = trace.steps["answer/logprob"]
    return {
        **_summarise("logprob", logprob, "mean_log"),
        **_summarise("late_logprob", logprob[-2:], "mean_log"),
        **_summarise("logprob_before", trace.steps["answer/logprob_before"], "first"),
        **_summarise("entropy", trace.steps["answer/entropy"], "mean_log"),
    }


def _answer_drift(trace: Trace) -> Features:
    js = _summarise("csd_js", trace.csd["answer/js"], "log_sum")
    return js | _summarise("csd_reverse_kl", trace.csd["answer/reverse_kl"], "log_sum", "log_max")


def _confidence(column: str, trace: Trace) -> Features:
    features = _summarise("step", step_column(trace, column), "min", "mean")
    whole = column.replace(STEP_CONFIDENCE, WHOLE_CONFIDENCE, 1)
    if whole in trace.steps:
        features |= _summarise("whole", step_column(trace, whole), "first")
    return features


def _any_column(column: str, trace: Trace) -> Features:
    return _summarise("step", step_column(trace, column), "mean", "min", "max", "last")


def pooled_hidden_states(trace: Trace) -> NDArray[np.float32]:
    """The mean state of all tokens, of digits and of the steps' last tokens, end to end."""
    step, included = trace.tokens["step"], trace.tokens["included"]
    weights = {
        "hidden": np.bincount(step, included),
        "hidden/digits": np.bincount(step, included & holds_digit(trace)),
        "hidden/last": np.ones(trace.n_steps),
    }
    with np.errstate(invalid="ignore"):
        means = [w[w > 0] @ trace.steps[name][w > 0] / w.sum() for name, w in weights.items()]
    return np.concatenate(means).astype(np.float32)


USUAL: dict[str, Callable[[Trace], Features]] = {
    "length": _length,
    "tokens": _tokens,
    "steps": _steps,
    "numbers": _numbers,
    "results": _results,
    "csd": functools.partial(_between_steps, "csd"),
    "sfc": functools.partial(_between_steps, "sfc"),
    "focused": _focused,
    "answer": _answer,
    "answer_drift": _answer_drift,
}
WITHOUT_LOGITS = {name: USUAL[name] for name in ("length", "tokens", "numbers", "results")}
WITHOUT_LOGITS |= {"surprisal": _surprisal, "top_k": _top_k}
GROUPS = (
    USUAL
    | WITHOUT_LOGITS
    | {
        f"{table}/{measure}": functools.partial(_one_measure, table, measure)
        for table in ("csd", "sfc")
        for measure in MEASURES
    }
)


def group_named(name: str) -> Callable[[Trace], Features]:
    """Any other name is a step column's. "steps/NAME" reaches one that is named like a group."""
    if name.startswith(STEP_CONFIDENCE):
        return functools.partial(_confidence, name)
    return GROUPS.get(name) or functools.partial(_any_column, name.removeprefix("steps/"))
