"""What a decoding loop of someone else's is offered, beyond `update` and `finish`."""

import re
import warnings

import numpy as np
import pytest
import torch
import toy
from toy import assert_same, encode, logits_for, track

import stepdiv

TEXT = encode("a 1\nb\nc\n$")
LOGITS = logits_for(TEXT)


@pytest.mark.parametrize("way", ["two calls", "one launch", "mixed"])
def test_update_equals_observe_and_commit(on, way):
    options = {"confidence_k": 3, "extra_stats": {"first": lambda logits: logits[:, 0]}}
    tracker = stepdiv.Tracker(toy.tokenizer(), backend=on.backend, **options)
    for t, row in enumerate(on(LOGITS)):
        if way == "mixed" and t % 3:
            tracker.update(row[None], [TEXT[t]])
        elif way == "one launch":
            tracker.observe(row[None], previous_tokens=[TEXT[t - 1]])
        else:
            tracker.observe(row[None])
            tracker.commit([TEXT[t]])
    if way == "one launch":
        tracker.commit(TEXT[-1:])
    assert_same(tracker.finish()[0], track(TEXT, on, **options))


def test_committed_gives_what_the_trace_will_hold(on):
    options = {"confidence_k": 3, "extra_stats": {"first": lambda logits: logits[:, 0]}}
    tracker = stepdiv.Tracker(toy.tokenizer(), backend=on.backend, **options)
    tracker.observe(on(LOGITS[:2]))
    with pytest.raises(RuntimeError, match="must follow commit"):
        tracker.committed("entropy")
    tracker.commit(TEXT[:2], rows=[1, -1])
    seen = {name: tracker.committed(name).cpu() for name in ("top_k_confidence", "first")}
    with pytest.raises(ValueError, match=r"one of .*'first'.*got 'second'"):
        tracker.committed("second")
    _, trace = tracker.finish()
    for name, values in seen.items():
        np.testing.assert_equal(values.numpy(), [trace.tokens[name][0], np.nan])


def test_a_token_without_logits_is_refused():
    tracker = stepdiv.Tracker(toy.tokenizer())
    with pytest.raises(RuntimeError, match="call observe first"):
        tracker.commit([1])
    tracker.observe(LOGITS[:1])
    with pytest.raises(RuntimeError, match="slot 1 has no logits"):
        tracker.commit([1, 2])
    tracker.commit([1, -100])
    with pytest.raises(RuntimeError, match="slot 0 has no logits"):
        tracker.commit([3])
    assert tracker.finish(0)[0].token_ids.tolist() == [1]


def test_traces_can_be_built_by_another_tracker():
    worker, client = (stepdiv.Tracker(toy.tokenizer(), token_classes=["numbers"]) for _ in "ab")
    for token, row in zip(TEXT, LOGITS, strict=True):
        worker.update(row.expand(2, -1), [token] * 2)
    client.settings.update(worker.settings)
    prompts = [encode("Q<think>")]
    (unpacked,) = client.unpack(worker.finish_packed(0), prompts=prompts)
    with pytest.raises(ValueError, match="2 prompts for 1 traces"):
        worker.finish(prompts=prompts * 2)
    assert_same(unpacked, worker.finish(prompts=prompts)[0])
    assert (unpacked.prompt, unpacked.steps["thinking"].all()) == ("Q<think>", True)


def test_a_discarded_slot_starts_afresh():
    tracker = stepdiv.Tracker(toy.tokenizer())
    for token, row in zip(TEXT, LOGITS.flip(0), strict=True):
        tracker.update(row.expand(2, -1), [token] * 2)
    tracker.discard()
    for token, row in zip(TEXT, LOGITS, strict=True):
        tracker.update(row[None], [token])
    (trace,) = tracker.finish()
    assert_same(trace, track(TEXT))


def test_reserve_needs_a_finite_limit_and_an_unused_tracker():
    tracker = stepdiv.Tracker(toy.tokenizer(), sfc_memory_mb=np.inf)
    with pytest.raises(ValueError, match="must be finite"):
        tracker.reserve(LOGITS)
    for token, row in zip(TEXT, LOGITS, strict=True):
        tracker.update(row[None], [token])
    with pytest.raises(RuntimeError, match="before the first update"):
        tracker.reserve(LOGITS)
    assert_same(tracker.finish()[0], track(TEXT))


@pytest.mark.parametrize("steps", [str.splitlines, re.compile("a"), [";", re.compile("a")]])
def test_steps_that_need_the_whole_text_are_refused(steps):
    with pytest.raises(ValueError, match=r"token by token.*stepdiv\.score"):
        stepdiv.Tracker(toy.tokenizer(), steps=steps)


@pytest.mark.parametrize(
    "delimiter", [r"Step \d+", r"\n\n", "[0-9]", "First|Then", "^#", r"\.", "a.*"]
)
def test_a_delimiter_like_a_pattern_warns_if_it_never_matched(delimiter):
    with pytest.warns(RuntimeWarning, match="looks like a regular expression") as caught:
        track(encode("Step 1 a"), steps=[" ", delimiter])
    assert len(caught) == 1 and repr(delimiter) in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        assert track(encode(f"b{delimiter}c"), steps=[delimiter]).n_steps == 2


def test_other_delimiters_that_never_matched_do_not():
    literal = [
        "$$",
        "**",
        "\\[",
        "<|end|>",
        "[STEP]",
        "\\nabla",
        "\\sum",
        "\n\n",
        ". ",
        "?",
        "|",
        "(a)",
    ]
    with warnings.catch_warnings(action="error"):
        assert track(encode("abc"), steps=literal).n_steps == 1


def test_a_loop_may_change_its_logits_once_they_are_observed(on):
    tracker, buffer = stepdiv.Tracker(toy.tokenizer(), backend=on.backend), on(torch.zeros(1, 300))
    for token, row in zip(TEXT[:3], LOGITS, strict=False):
        tracker.observe(buffer.copy_(row))
        buffer.zero_()
        tracker.commit([token])
    toy.assert_numbers(tracker.finish()[0], LOGITS[:3])
