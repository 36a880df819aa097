"""
The groups of features. Each maps a batch of traces to named columns, with NaN where a value is
undefined, and raises `LacksColumn` if a trace lacks its signal. Saved models refer to these names:
a feature's definition never changes, and a new one takes a new name.
"""

import functools
import math
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.ops import MEASURES
from stepdiv.core.trace import STEP_CONFIDENCE, Trace, holds_digit
from stepdiv.core.trace.signals import WHOLE_CONFIDENCE
from stepdiv.core.trace.trace_batch import Features, TraceBatch

Group = Callable[[TraceBatch], Features]

BETWEEN_STEPS = ("csd/", "sfc/")
_DIGITS = re.compile(r"\d\d*")  # which is searched for faster than \d+


def _length(batch: TraceBatch) -> Features:
    return {
        "log_tokens": np.log1p(batch.count()),
        "log_steps": np.log1p([trace.n_steps for trace in batch.traces]),
        "cut_off": np.array([trace.cut_off for trace in batch.traces], float),
    }


def _tokens(batch: TraceBatch) -> Features:
    return batch.of_tokens(
        True, entropy=("mean", "log_sum"), logprob=("mean",), self_certainty=("mean",)
    )


def _surprisal(batch: TraceBatch) -> Features:
    return {
        **batch.of_tokens(True, logprob=("log_sum", "log_max")),
        **batch.of_tokens(batch.digits, "digit_", logprob=("log_max", "mean")),
        **batch.of_steps("step", "logprob", "min", "last"),
        "share_unknown": batch.count(np.isnan(batch.tokens("logprob"))) / batch.count().clip(1),
    }


def _top_k(batch: TraceBatch) -> Features:
    return {
        **batch.of_steps("step_entropy", "top_k_entropy", "max", "last"),
        **batch.of_tokens(True, top_k_entropy=("mean", "log_sum"), top_k_confidence=("mean",)),
        **batch.of_tokens(batch.digits, "digit_", top_k_entropy=("log_sum", "log_max")),
        **batch.of_steps("csd_js", "csd/top_k/js", "mean"),
    }


def _steps(batch: TraceBatch) -> Features:
    entropy = batch.of_steps("entropy", "entropy", "max", "last")
    return entropy | batch.of_steps("self_certainty", "self_certainty", "min")


def _numbers(batch: TraceBatch) -> Features:
    features = batch.of_tokens(batch.digits, entropy=("log_sum", "log_max"), logprob=("log_sum",))
    return features | {"log_count": np.log1p(batch.count(batch.digits))}


def _of_class(name: str, batch: TraceBatch) -> Features:
    columns = ("logprob", "entropy" if batch.has_logits else "top_k_entropy")
    ways = dict.fromkeys(columns, ("log_sum", "log_max"))
    return batch.of_tokens(getattr(batch, name), "", **ways)


def _results(batch: TraceBatch) -> Features:
    """The first mention of each number that the prompt lacks, and every mention of the last one."""
    new, final, counts, final_is_given = [], [], [], []
    for i, (trace, text) in enumerate(zip(batch.traces, batch.texts, strict=True)):
        mentions = [(match[0], (i, *match.span())) for match in _DIGITS.finditer(text)]
        given, first = set(_DIGITS.findall(trace.prompt)), dict(reversed(mentions))
        own = [span for number, span in first.items() if number not in given]
        new += own
        final += [span for number, span in mentions if number == mentions[-1][0]]
        counts.append(len(own))
        final_is_given.append(mentions[-1][0] in given if mentions else math.nan)
    ways = {"logprob": ("log_sum",), "self_certainty": ("min",)}
    return {
        "log_new": np.log1p(counts),
        **batch.of_tokens(batch.within(new), "new_", **ways),
        "final_is_given": np.array(final_is_given, float),
        **batch.of_tokens(batch.within(final), "final_", **ways),
    }


def _between_steps(table: str, batch: TraceBatch) -> Features:
    features = batch.of_steps("js", f"{table}/js", "mean", "min", "max", "last")
    for name in ("kl", "hellinger", "entropy_diff"):
        features |= batch.of_steps(name, f"{table}/{name}", "mean")
    return features


def _one_measure(column: str, batch: TraceBatch) -> Features:
    return batch.of_steps("value", column, "mean", "std", "min", "max", "first", "last")


def _focused(batch: TraceBatch) -> Features:
    return batch.of_steps("csd_js", "csd/numbers/js", "log_sum", "max")


def _answer(batch: TraceBatch) -> Features:
    return {
        **batch.of_steps("logprob", "answer/logprob", "mean_log"),
        **batch.of_parts("late_logprob", lambda t: t.steps["answer/logprob"][-2:], "mean_log"),
        **batch.of_steps("logprob_before", "answer/logprob_before", "first"),
        **batch.of_steps("entropy", "answer/entropy", "mean_log"),
    }


def _answer_drift(batch: TraceBatch) -> Features:
    js = batch.of_steps("csd_js", "csd/answer/js", "log_sum")
    return js | batch.of_steps("csd_reverse_kl", "csd/answer/reverse_kl", "log_sum", "log_max")


def _confidence(column: str, batch: TraceBatch) -> Features:
    features = batch.of_own_column("step", column, "min", "mean")
    whole = column.replace(STEP_CONFIDENCE, WHOLE_CONFIDENCE, 1)
    if all(whole in trace.steps for trace in batch.traces):
        features |= batch.of_own_column("whole", whole, "first")
    return features


def _any_column(column: str, batch: TraceBatch) -> Features:
    return batch.of_own_column("step", column, "mean", "min", "max", "last")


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


USUAL: dict[str, Group] = {
    "length": _length,
    "tokens": _tokens,
    "steps": _steps,
    "numbers": _numbers,
    "results": _results,
    "answer_span": functools.partial(_of_class, "answer"),
    "options": functools.partial(_of_class, "options"),
    "csd": functools.partial(_between_steps, "csd"),
    "sfc": functools.partial(_between_steps, "sfc"),
    "answer": _answer,
    "answer_drift": _answer_drift,
}
WITHOUT_LOGITS = {
    name: USUAL[name]
    for name in ("length", "tokens", "numbers", "results", "answer_span", "options")
} | {"surprisal": _surprisal, "top_k": _top_k}
_DIVERGENCES = (f"{table}/{measure}" for table in ("csd", "sfc") for measure in MEASURES)
# Only the commands track the class that "focused" needs, so a fit takes it only by name.
GROUPS = USUAL | WITHOUT_LOGITS | {"focused": _focused}
GROUPS |= {x: functools.partial(_one_measure, x) for x in _DIVERGENCES}


def group_named(name: str) -> Group:
    """Any other name is a step column's. "steps/NAME" reaches one that is named like a group."""
    if name.startswith(STEP_CONFIDENCE):
        return functools.partial(_confidence, name)
    if name.startswith(BETWEEN_STEPS):
        return functools.partial(_one_measure, name)
    return GROUPS.get(name) or functools.partial(_any_column, name.removeprefix("steps/"))
