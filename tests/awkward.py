"""Traces that a picture could trip over, and text that would like to be more than text."""

import numpy as np
import toy
from solutions import oddities

import stepdiv

MARKUP = (
    '</script><script>ran = 1</script><img src="x" onerror="ran = 1"><!--<script>'
    "[bold]{{ 7 * 7 }}$\\oops$"
)
ESCAPES = "\x1b[2J\x9b31m\u202e"
FAMILY = "👩‍👩‍👧"
HEBREW = "שלום 12 עולם."


def track(text, **options):
    trace = toy.track(toy.encode(text), token_classes=["numbers"], **options)
    trace.end("stop")
    return trace


def hostile():
    """With markup and escape codes in every place that holds text."""
    text = MARKUP + ESCAPES
    trace = track(f"{text}\n=1+1")
    trace.group = trace.answer = trace.prompt = trace.settings["model"] = text
    trace.meta = {"question": text, "reference": text, "level": text, text: [text], "__proto__": 1}
    trace.steps[f"confidence/{text}"] = np.array([0.25, np.nan], np.float32)
    trace.label = False
    return trace


def broken():
    ids = toy.encode("a\nb\nc")
    logits = toy.logits_for(ids)
    logits[2, 0] = np.nan
    return toy.track(ids, logits=logits, token_classes=["numbers"])


def awkward():
    """By name, which is also each one's group."""
    empty, one_token, one_step = oddities()
    no_sfc = track("a\nb\nc")
    no_sfc.sfc, no_sfc.sfc_missing = {name: x * np.nan for name, x in no_sfc.sfc.items()}, True
    no_sfc.end("length")
    traces = {
        "bare": stepdiv.Trace(),
        "empty": empty,
        "one token": one_token,
        "one step": one_step,
        "broken": broken(),
        "no sfc": no_sfc,
        "scripts": track(f"a {FAMILY} e\u0301\n{HEBREW}<eos>"),
        "tool": track("1+1=<<2>>\nso 2", exclude=["<<", ">>"]),
    }
    for name, trace in traces.items():
        trace.group = name
    return traces
