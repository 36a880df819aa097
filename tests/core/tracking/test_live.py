"""The `on_step` callback of a tracker."""

import dataclasses
import threading
import warnings

import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from stepping import assert_steps
from tokenizers import Tokenizer, decoders, models
from toy import encode, logits_for, track
from transformers import PreTrainedTokenizerFast

import stepdiv
from stepdiv.core.tracking import counts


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
    toy.assert_same(trace, track(encode("a", *pieces), steps=rule, exclude=exclude))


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


TEXTS = ["a1\nb\n$\nc2\nd\n$", "e\nf<eos>", "g3\nh\ni\nj4\n$<eos>", "k"]
OPTIONS = {
    "token_classes": ["numbers"],
    "extra_divergences": {"tv": lambda p, q: (p - q).abs().sum(-1) / 2},
}


def feed_together(tracker, after_each=lambda: None):
    rows = [encode(text) for text in TEXTS]
    for t in range(max(map(len, rows))):
        tokens = [ids[t] if t < len(ids) else -100 for ids in rows]
        tracker.update(logits_for(tokens, seed=t), tokens)
        after_each()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("options", [{}, {"sfc": False}, {"sfc_memory_mb": 0}])
def test_a_step_has_the_traces_csd_and_changes_no_trace(monkeypatch, late, options):
    if late:
        monkeypatch.setattr(counts, "reader_for", lambda device: counts.LateCounts)
    steps, traces = [], []
    for on_step in (steps.append, None):
        tracker = stepdiv.Tracker(toy.tokenizer(), on_step=on_step, **OPTIONS, **options)
        with warnings.catch_warnings(action="ignore"):
            feed_together(tracker)
            traces.append(tracker.finish())
    assert_steps(steps, traces[0])
    assert {"js", "tv", "numbers/tv"} < steps[0].csd.keys()
    for live, plain in zip(*traces, strict=True):
        toy.assert_same(live, plain)


def test_the_next_to_last_step_does_not_count_against_sfcs_memory():
    assert not track(encode("a\nb\nc"), sfc_memory_mb=0, on_step=id).sfc_missing
    with pytest.warns(RuntimeWarning, match="sfc_memory_mb"):
        assert track(encode("a\nb\nc\nd"), sfc_memory_mb=0, on_step=id).sfc_missing


def test_the_csd_does_not_delay_a_step():
    steps = []
    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=steps.append)
    for text, expected in [("a\nb\n", 1), ("c", 2), ("\n$", 2), ("<eos>", 3)]:
        feed(tracker, text)
        tracker._callback.wait()
        assert len(steps) == expected
    assert_steps(steps, tracker.finish())


@pytest.mark.parametrize("end", ["</think>", "</th"])
def test_a_closing_marker_in_pieces_is_no_letter(end):
    steps, ids = [], encode("a\nb\n$", *end)
    trace = track(ids, on_step=steps.append)
    assert trace.n_steps == (2 if end == "</think>" else 3)
    assert_steps(steps, [trace])


@pytest.mark.parametrize("every", [1, 3, 100])
def test_steps_reach_another_process_with_their_csd(every):
    steps, known, launches = [], dict.fromkeys(range(len(TEXTS)), 0), iter(range(1, 100))
    worker = stepdiv.Tracker(toy.tokenizer(), **OPTIONS)
    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=steps.append, **OPTIONS)

    def peek():
        if next(launches) % every == 0:
            for row, packed in enumerate(worker.peek_packed(known, csd=True)):
                known[row] += len(tracker.follow_packed(row, packed)["entropy"])

    feed_together(worker, peek)
    tracker._callback.wait()
    assert len(steps) == {1: 7, 3: 7, 100: 0}[every]
    tracker.settings.update(worker.settings)
    traces = tracker.unpack(packed := worker.finish_packed())
    for row, own in enumerate(packed):
        known[row] += len(tracker.follow_packed(row, own, last=True)["entropy"])
    tracker._callback.wait()
    assert [*known.values()] == [trace.n_tokens for trace in traces]
    assert_steps(steps, traces)
    feed_together(plain := stepdiv.Tracker(toy.tokenizer(), **OPTIONS))
    for pair in zip(traces, plain.finish(), strict=True):
        toy.assert_same(*pair)


def stop_at_x(step):
    return stepdiv.STOP if "x" in step.text else len(step.text)


def test_a_loop_is_told_which_slots_to_end():
    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=stop_at_x)
    for row, text in enumerate(["a\nb\nc", "a\nx\nx\nb", "x\nb<eos>", "x\nb"]):
        feed(tracker, text, row)
    tracker._callback.wait()
    assert tracker.stopped() == {1: 1, 3: 0}
    feed(tracker, "<eos>", 3)
    traces = tracker.finish()
    assert [trace.finish_reason for trace in traces] == ["length", "criterion", "stop", "stop"]
    assert [trace.meta for trace in traces] == [{}, {"stopped_at_step": 1}, {}, {}]
    assert tracker.stopped() == {}


def test_a_late_stop_does_not_end_the_slots_next_sequence():
    released = threading.Event()
    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=lambda x: released.wait(60) and stop_at_x(x))
    feed(tracker, "a", row=1)
    feed(tracker, "x\na")
    (first,) = tracker.finish(0)
    feed(tracker, "b\nc")
    released.set()
    tracker._callback.wait()
    assert (tracker.stopped(), first.finish_reason) == ({}, "length")


def test_a_stop_that_no_loop_looks_for_is_refused_and_loses_nothing():
    tracker = stepdiv.Tracker(toy.tokenizer(), on_step=stop_at_x)
    feed(tracker, "x\na\n$")
    with pytest.raises(RuntimeError, match=r"never called tracker\.stopped"):
        tracker.finish()
    feed(tracker, "too late")
    (trace,) = tracker.finish()
    assert (trace.text, trace.finish_reason) == ("x\na\n$", "length")
    toy.assert_numbers(trace, logits_for(trace.token_ids))
