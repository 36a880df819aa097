"""Traces that compare a model of random weights with a rounded copy of it."""

import functools
import pickle

import awkward
import numpy as np
import tiny
import toy

import stepdiv
from stepdiv.core.tracking.assembly import step_means

HOSTILE = awkward.MARKUP + awkward.ESCAPES


@functools.cache
def _made():
    rounded = tiny.model()
    for weight in rounded.parameters():
        weight.data = (weight.data * 16).round() / 16
    responses = [f"Add {i} and {i * i}.\nThat is all,\nso {i + i * i}" for i in range(24)]
    prompts = [toy.encode(f"Text {i}:") for i in range(24)]
    traces = stepdiv.compare(tiny.model(), rounded, toy.tokenizer(), prompts, responses).traces
    for i, trace in enumerate(traces):
        trace.group, trace.meta = 100 + i, {"source": "ab"[i % 2], "size": i}
        trace.settings |= {"model": "whole", "other_model": "rounded"}
    return pickle.dumps(traces)


def traces():
    return pickle.loads(_made())


def plant(trace, at, kl, other=None):
    """Gives a token this KL, and with `other` another top token."""
    tokens = trace.tokens
    tokens["compare/kl"][at] = kl
    if np.isnan(kl):
        tokens["compare/same_top"][at] = tokens["compare/logprob"][at] = np.nan
    if other is not None:
        tokens["compare/same_top"][at], tokens["compare/top_token"][at] = 0, other
    for name in ("compare/kl", "compare/same_top", "compare/logprob"):
        trace.steps[name] = step_means(tokens[name], tokens["included"], tokens["step"])
    return trace


def odd_traces():
    """Trace 3 is broken, 1 is infinite, 2 has markup as a token, and 0 was not compared."""
    some = traces()[:8]
    some[0] = awkward.track("a\nb")
    plant(some[1], 15, np.inf)
    plant(some[2], 0, 50, HOSTILE)
    plant(some[3], 16, np.nan)
    return some


def mean_kl(trace):
    return trace.tokens["compare/kl"].mean(dtype=np.float64)


def by_falling_kl(some):
    return np.argsort([-mean_kl(trace) for trace in some]).tolist()


def alternatives(trace):
    """What the other model would have written in place of the text, by token."""
    columns = (trace.tokens[x] for x in ("text", "compare/top_token", "compare/same_top"))
    return {
        i: other
        for i, (text, other, same) in enumerate(zip(*columns, strict=True))
        if same == 0 and other != text
    }
