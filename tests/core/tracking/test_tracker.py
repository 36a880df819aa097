import random
from math import inf, nan

import numpy as np
import pytest
import torch
import toy
from stepping import assert_steps
from toy import assert_numbers, encode, logits_for, track

import stepdiv
from stepdiv.core.tracking import counts, distributions

TEXT = encode("a 1\nb\n", "12", "c\n$$")


@pytest.fixture(params=["current", "late"])
def reading(request, monkeypatch):
    """Runs a test on the CPU with an accelerator's late counts and batched copies as well."""
    if request.param == "late":
        monkeypatch.setattr(counts, "reader_for", lambda device: counts.LateCounts)
        monkeypatch.setattr(distributions, "CpuPool", distributions.Pool)
    monkeypatch.setattr(distributions, "_LONGEST_CPU_QUEUE", 3)  # so that short texts fill it


def first(logits):
    return logits[:, 0]


def new_tracker(on=None, **options):
    return stepdiv.Tracker(toy.tokenizer(), backend=on.backend if on else "auto", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_matches_float64(on, dtype):
    logits = logits_for(TEXT, width=8300).to(dtype)
    logits[:, 5000:5100] = -inf
    trace = track(TEXT, on, logits, temperature=0.7, confidence_k=3)
    assert trace.steps["text"] == ["a 1\n", "b\n", "12c\n$$"]
    assert_numbers(trace, logits, temperature=0.7, k=3)


def test_widths_of_more_than_one_tile_a_slice(on):
    ids = encode("a\nb")
    logits = logits_for(ids, width=9000 if on.backend == "triton" and on.interpreted else 270_000)
    assert_numbers(track(ids, on, logits), logits)


def test_probabilities_near_the_floor(on):
    ids = encode("ab\ncd")
    logits = torch.full((5, 300), -300.0)
    logits[:3, 0], logits[3:, 1] = 0, 0
    logits[3:, 0] = torch.tensor([-86.0, -87.6])
    assert_numbers(track(ids, on, logits), logits)


def test_token_classes_and_excluded_tokens(on):
    own = np.linspace(0, 2, 300)
    include = [t != 3 for t in range(len(TEXT))]
    classes = {"numbers": "numbers", "own": own, "ac": "[ac]"}
    trace = track(TEXT, on, include=include, token_classes=classes)
    logits = logits_for(TEXT)
    assert_numbers(trace, logits, include)
    assert_numbers(trace, logits, own[TEXT] * include, "own/")
    assert_numbers(trace, logits, [text.isdigit() for text in trace.tokens["text"]], "numbers/")
    assert_numbers(trace, logits, [text in "ac" for text in trace.tokens["text"]], "ac/")
    assert trace.steps["numbers/weight"].tolist() == [1, 0, 1]
    assert np.isfinite(trace.sfc["numbers/js"]).tolist() == [True, False]


@pytest.mark.parametrize("late", [False, True], ids=["update", "deferred"])
def test_shuffled_skipped_and_reused_rows(on, reading, late):
    chance = random.Random(0)
    texts = ["a\nb\nc\nd", "x", "1\n$", "ab\ncd", "q\nr\n"]
    waiting = [(encode(text), logits_for(encode(text), seed)) for seed, text in enumerate(texts)]
    tracker, running, finished = new_tracker(on, max_rows=4, extra_stats={"first": first}), {}, []
    while waiting or running:
        if waiting and (free := {0, 1, 3} - set(running)):
            running[chance.choice(sorted(free))] = [*waiting.pop(0), 0]
        slots = [slot for slot in running if chance.random() < 0.8] + [-1]
        chance.shuffle(slots)
        rows, tokens = [], []
        for slot in slots:
            ids, logits, t = running.get(slot, ([7], torch.full((1, 300), nan), 0))
            rows.append(logits[min(t, len(ids) - 1)])
            tokens.append(ids[t - late])
        if late:
            tracker.observe(on(torch.stack(rows)), on(slots), previous_tokens=on(tokens))
        else:
            tracker.update(on(torch.stack(rows)), on(tokens), on(slots))
        for slot in set(slots) - {-1}:
            running[slot][2] += 1
            ids, logits, t = running[slot]
            if t == len(ids) + late:
                (trace,) = tracker.finish([slot])
                assert trace.token_ids.tolist() == ids
                assert_numbers(trace, logits)
                assert trace.tokens["first"].tolist() == first(logits).tolist()
                finished.append(trace.text)
                del running[slot]
    assert sorted(finished) == sorted(texts)
    assert tracker.finish() == []


@pytest.mark.parametrize("sfc", [True, False])
def test_a_step_on_every_token(on, reading, sfc):
    ids = encode("abcdefghijklmnopqrs$")
    trace = track(ids, on, steps=1, sfc=sfc)
    assert trace.n_steps == 19
    assert bool(trace.sfc) == sfc
    assert_numbers(trace, logits_for(ids))


@pytest.mark.parametrize("options", [{}, {"sfc": False}, {"token_classes": ["numbers"]}])
def test_a_row_has_the_same_bits_in_any_batch(options):
    """The rows' steps share a queue, and torch's threads would split a lone row's sum."""
    texts = [encode(text) for text in ("a\n1\nb\n2\nc\n$", "abc\n12\nde\nf", "1\n2\n3\n4\n56.")]
    logits = torch.stack([logits_for(texts[0], seed, width=40_000) for seed in range(3)])
    tracker, threads = new_tracker(**options), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for t, tokens in enumerate(torch.tensor(texts).T):
            tracker.update(logits[:, t], tokens)
        for trace, ids, own in zip(tracker.finish(), texts, logits, strict=True):
            toy.assert_same(trace, track(ids, logits=own, **options))
    finally:
        torch.set_num_threads(threads)


def test_a_batch_that_grows(on, reading):
    ids, tracker = encode("abcdefghijkl"), new_tracker(on, steps=1)
    logits = torch.stack([logits_for(ids, seed) for seed in range(2)])
    for t, token in enumerate(ids):
        size = 1 if t < 5 else 2
        tracker.update(on(logits)[:size, t], [token] * size)
    for trace, own, start in zip(tracker.finish(), logits, [0, 5], strict=True):
        assert_numbers(trace, own[start:])


def test_rows_end_at_their_own_end_ids(on):
    x, y = encode("xy")
    ids = torch.tensor([encode("axxxxx"), encode("a\nbcyx"), encode("a\nb\ncd")])
    logits = torch.stack([logits_for(ids[0], seed) for seed in range(3)])
    tracker = new_tracker(on, eos_token_id=[x, y])
    for t in range(6):
        tracker.update(on(logits)[:, t], on(ids)[:, t])
    traces = tracker.finish()
    assert [(t.n_tokens, t.finish_reason) for t in traces] == [
        (2, "stop"),
        (5, "stop"),
        (6, "length"),
    ]
    for trace, own in zip(traces, logits, strict=True):
        assert_numbers(trace, own[: trace.n_tokens])


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.int64), ({}, torch.int32), ({"width": 280}, torch.int64)],
)
def test_updates_like_the_one_before_skip_no_conversion(options, dtype):
    tracker, logits = new_tracker(**options), logits_for(TEXT)
    for _ in range(2):
        for row, token in zip(logits, torch.tensor(TEXT, dtype=dtype), strict=True):
            tracker.update(row[None], token[None])
        (trace,) = tracker.finish()
        toy.assert_same(trace, track(TEXT, **options))


def test_a_broken_row_spoils_its_own_step_alone(on):
    ids, tracker = encode("a\nb\nc\nd"), new_tracker(on)
    logits = torch.stack([logits_for(ids, seed) for seed in range(2)])
    logits[0, 1, 9] = nan
    for t, token in enumerate(ids):
        tracker.update(on(logits)[:, t], [token, token])
    traces = tracker.finish()
    assert [trace.broken for trace in traces] == [True, False]
    assert np.isnan(traces[0].csd["js"]).tolist() == [True, False, False]
    for trace, own in zip(traces, logits, strict=True):
        assert_numbers(trace, own)


def test_padding_tokens_and_traces_of_one_token_or_none(on):
    tracker = new_tracker(on)
    logits = logits_for([0, 0])
    tracker.update(on(logits), [-100, *encode("a")])
    empty, one = tracker.finish()
    assert (empty.n_tokens, empty.n_steps, empty.text) == (0, 0, "")
    assert (one.n_steps, len(one.csd["js"]), len(one.sfc["js"])) == (1, 0, 0)
    assert_numbers(one, logits[1:])
    assert empty.to_dict().keys() == one.to_dict().keys()


@pytest.mark.parametrize("width", [100, 1000])
def test_a_head_narrower_or_wider_than_the_tokenizer(width):
    ids = [*encode("a"), width - 1, *encode("b")]
    logits = logits_for(ids, width=width)
    trace = track(ids, logits=logits)
    assert trace.text == toy.tokenizer().decode(ids)
    assert_numbers(trace, logits)


def test_width_leaves_out_the_padding_of_a_head(on):
    logits = logits_for(TEXT[:3])
    assert_numbers(track(TEXT[:3], on, logits, width=280), logits[:, :280])


def test_a_thousand_steps_and_the_memory_limit(reading):
    long, short = encode("a\n" * 1000), encode("a\nb\nc\nd<eos>")
    whole = track(long)
    assert (whole.n_steps, whole.sfc_missing) == (1000, False)

    tracker = new_tracker(sfc_memory_mb=0.1)
    with pytest.warns(RuntimeWarning, match="sfc_memory_mb") as caught:
        for t, row in enumerate(logits_for(long)):
            tracker.update(row.expand(2, -1), [long[t], short[t % len(short)]])
        cut, spared = tracker.finish()
    assert len(caught) == 1
    assert (cut.sfc_missing, spared.sfc_missing) == (True, False)
    assert np.isnan(cut.sfc["js"]).sum() == 999
    np.testing.assert_equal(cut.csd, whole.csd)
    assert_numbers(spared, logits_for(long)[: len(short)])


def test_any_mix_of_autograd_modes(on):
    tracker, ids = new_tracker(on), encode("a\nb\nc")
    logits = on(logits_for(ids)).requires_grad_()
    for t, token in enumerate(ids):
        with torch.inference_mode(t % 4 == 0):
            tracker.update(logits[t : t + 1], [token])
    assert_numbers(tracker.finish()[0], logits.detach())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(2, 1, 300)}, r"\[B, V\], got \[2, 1, 300\]"),
        ({"logits": torch.zeros(2, 301)}, "width 301 .* width 300"),
        ({"logits": torch.zeros(2, 300, dtype=torch.int64)}, "dtype"),
        ({"tokens": [1, 300]}, "id 300 .* width of 300"),
        ({"tokens": [1, -1], "rows": [-1, 0]}, "id -1"),
        ({"tokens": [1]}, r"shape \[2\]"),
        ({"tokens": None}, "needs both"),
        ({"rows": [1, 1]}, "slot 1 twice"),
        ({"rows": [0, -2]}, "got -2"),
        ({"logits": torch.zeros(2, 300).to_sparse()}, "dense"),
        ({"new_step": [True]}, r"new_step must have shape \[2\]"),
        ({"include": [0.5, 1]}, "booleans"),
    ],
)
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_a_wrong_update_says_why_and_changes_nothing(change, message, kind):
    tracker, good = new_tracker(), {"logits": torch.zeros(2, 300), "tokens": kind(encode("ab"))}
    tracker.update(**good)
    if change.get("tokens"):
        change = change | {"tokens": kind(change["tokens"])}
    with pytest.raises((TypeError, ValueError), match=message):
        tracker.update(**good | change)
    assert [trace.text for trace in tracker.finish()] == ["a", "b"]


@pytest.mark.parametrize(
    ("tokens", "rows", "message"),
    [([5, 2**40], [0, 1], "row 1: token id"), ([5, 6], [0, 9], "rows held 9")],
)
def test_what_a_gpu_cannot_check_at_once_raises_in_finish(on, tokens, rows, message):
    if on.backend == "cpu":
        pytest.skip("its arguments are always checked at once")
    tracker, logits = new_tracker(on), on(torch.zeros(2, 300))
    tracker.update(logits, [5, 6])
    tracker._device.launch(2, logits, on(tokens), on(rows))
    with pytest.raises(ValueError, match=message):
        tracker.finish()
    assert tracker.finish()[0].token_ids.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_classes": ["digits"]}, "no built-in token class 'digits'"),
        ({"token_classes": {"a": "("}}, "not a regular expression"),
        ({"token_classes": {"a": [-1.0]}}, "one weight for each token"),
        ({"token_classes": {"a": [1.0]}}, "has 1 weights"),
        ({"eos_token_id": "<eos>"}, "eos_token_id"),
        ({"width": 400}, "width is 400"),
        ({"temperature": 0}, "temperature"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_tracker(**options).update(torch.zeros(1, 300), [0])


@pytest.mark.parametrize(
    ("markers", "text", "chosen"),
    [(("<<", ">>"), "a<<1\n>>b<c", "1110000111"), (("<sep>", ";"), "a<sep>x;b", "11001")],
)
def test_spans_between_markers_are_excluded(on, markers, text, chosen):
    include = [flag == "1" for flag in chosen]
    trace = track(encode(text), on, exclude=markers)
    assert trace.tokens["included"].tolist() == include
    assert_numbers(trace, logits_for(include), include)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_host_can_open_steps(on, deferred):
    steps, ids = [], encode("abcd$")
    tracker, include = new_tracker(on, steps="given", on_step=steps.append), [1, 1, 0, 1, 1]
    for t, row in enumerate(on(logits_for(ids))):
        options = {"include": [include[t]], "new_step": [True] if t != 3 else None}
        if deferred:
            tracker.observe(row[None])
            tracker.commit([ids[t]], **options)
        else:
            tracker.update(row[None], [ids[t]], **options)
    (trace,) = tracker.finish()
    assert trace.steps["text"] == ["a", "b", "cd", "$"]
    assert_numbers(trace, logits_for(ids), include)
    assert_steps(steps, [trace])
