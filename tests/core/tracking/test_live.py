"""The `on_step` callback of a tracker."""

import dataclasses
import threading

import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from stepping import assert_steps
from tokenizers import Tokenizer, decoders, models
from toy import encode, logits_for, track
from transformers import PreTrainedTokenizerFast

import stepdiv


def feed(tracker, text, row=0):
    ids = encode(text)
    for token, logits in zip(ids, logits_for(ids), strict=True):
        tracker.update(logits[None], [token], [row])


def test_every_backend_reports_the_traces_steps(on):
    steps = []
    trace = track(encode("a\nb\n$"), on, confidence_k=2, on_step=steps.append)
    assert [step.text for step in steps] == ["a\n", "b\n$"]
    assert_steps(steps, [trace])
    with pytest.raises(dataclasses.FrozenInstanceError):
        steps[0].text = ""


@given(
    st.lists(
        st.sampled_from([*toy.WORDS, *"a.\n $é😀→<>", "</think>", "<sep>", "<eos>"]), max_size=20
    ),
    st.sampled_from(["line", "sentence", 1, 2, ["→"]]),
    st.sampled_from([None, ("<", ">")]),
)
def test_any_text_is_reported_as_its_trace_has_it(pieces, rule, exclude):
    steps = []
    trace = track(encode("a", *pieces), steps=rule, exclude=exclude, on_step=steps.append)
    assert_steps(steps, [trace])


@given(st.lists(st.integers(0, 299), min_size=1, max_size=30), st.sampled_from(["line", 1, 3]))
def test_so_are_stray_bytes(ids, rule):
    steps = []
    assert_steps(steps, [track(ids, steps=rule, on_step=steps.append)])


def test_so_are_a_decoders_byte_tokens_and_leading_spaces():
    names = ["▁a", "<0x0A>", "<0xC3>", "<0xA9>", "a"]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*parts, decoders.Strip(" ", 1, 0)])
    steps, ids = [], [0, 1, 2, 3, 1, 0, 1, 0]
    tracker = stepdiv.Tracker(PreTrainedTokenizerFast(tokenizer_object=core), on_step=steps.append)
    for token, logits in zip(ids, logits_for(ids), strict=True):
        tracker.update(logits[None], [token])
    assert_steps(steps, tracker.finish())
    assert [step.text for step in steps] == ["a\n", "é\n", " a\n", " a"]


def test_a_step_comes_as_soon_as_nothing_can_join_it():
    steps = []
    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=steps.append)
    for text, expected in [("a\n$$\n", []), ("b", ["a\n"]), ("<eos>", ["a\n", "$$\nb"])]:
        feed(tracker, text)
        tracker._callback.wait()
        assert [step.text for step in steps] == expected


def test_a_slow_callback_holds_up_only_the_last_finish():
    steps, released = [], threading.Event()

    def slow(step):
        assert released.wait(60)
        steps.append(step)

    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=slow)
    feed(tracker, "a\nb\nc", row=0)
    feed(tracker, "d\ne", row=1)
    (first,) = tracker.finish(0)
    feed(tracker, "f\ng", row=0)
    assert steps == []
    threading.Timer(0.05, released.set).start()
    traces = tracker.finish()
    assert_steps([step for step in steps if step.text[0] in "abc"], [first])
    assert_steps([step for step in steps if step.text[0] not in "abc"], traces)


def test_an_exception_is_raised_once_and_loses_nothing():
    steps = []

    def failing(step):
        steps.append(step)
        raise KeyError(step.index)

    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=failing)
    feed(tracker, "a\nb")
    with pytest.raises(KeyError, match=r"^0\n.*again"):
        tracker.finish()
    traces = tracker.finish()
    assert_steps(steps, traces)
    toy.assert_numbers(traces[0], logits_for(encode("a\nb")))


def test_what_cannot_be_called_is_refused():
    with pytest.raises(TypeError, match="on_step must be a plain function"):
        stepdiv.Tracker(toy.tokenizer(), on_step=[])
