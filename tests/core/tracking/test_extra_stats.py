"""The user's own statistics."""

import pickle

import numpy as np
import pytest
import torch
import toy
from checking import assert_close
from toy import encode, logits_for, track

import stepdiv

TEXT = encode("a 1\nb\n2c\n$")


def spread(logits):
    return logits.amax(-1) - logits.amin(-1)


def test_a_statistic_reaches_tokens_steps_classes_callbacks_files_and_print(on, tmp_path):
    steps, logits = [], logits_for(TEXT)
    include = [t != 1 for t in range(len(TEXT))]
    extra_stats = {"spread": spread, "top": lambda x: x.argmax(-1)}
    options = {
        "token_classes": ["numbers"],
        "width": 280,
        "temperature": 2,
        "on_step": steps.append,
    }
    trace = track(TEXT, on, include=include, extra_stats=extra_stats, **options)

    expected = spread(logits[:, :280]).double().numpy()
    np.testing.assert_equal(trace.tokens["spread"], expected)
    assert trace.tokens["top"].tolist() == logits[:, :280].argmax(-1).tolist()
    means = [expected[some].mean() for some in ([0, 2, 3], [4, 5], [6, 7, 8, 9])]
    assert_close(trace.steps["spread"], means, "spread")
    assert_close(trace.steps["numbers/spread"], [expected[2], np.nan, expected[6]], "numbers")
    assert [step.extra_stats["spread"] for step in steps] == trace.steps["spread"].tolist()
    assert len(set(pickle.loads(pickle.dumps(steps))) | set(steps)) == 3
    assert trace.settings["extra_stats"] == ["spread", "top"]

    stepdiv.save(trace, tmp_path / "traces")
    (loaded,) = stepdiv.load(tmp_path / "traces")
    toy.assert_same(loaded, trace)
    heading, first = (line.split() for line in str(loaded).splitlines()[1:3])
    assert (heading[-3], first[5]) == ("spread", f"{means[0]:.3f}")


def test_without_any_a_trace_is_as_it_was():
    assert "extra_stats" not in track(TEXT, extra_stats={}).settings


def test_a_broken_rows_statistics_are_nan():
    logits = logits_for(TEXT)
    logits[4, 9] = torch.nan
    trace = track(TEXT, logits=logits, extra_stats={"first": lambda x: x[:, 0]})
    assert np.isnan(trace.steps["first"]).tolist() == [False, True, False]


def test_values_wait_for_their_tokens_while_the_batch_grows():
    tracker, logits = stepdiv.Tracker(toy.tokenizer(), extra_stats={"s": spread}), logits_for(TEXT)
    with torch.inference_mode():
        tracker.observe(logits[:1])
    tracker.observe(logits[1:4], rows=[5, -1, 1])
    tracker.commit(TEXT[:3], rows=[1, 0, 5])
    found = [trace.tokens["s"].item() for trace in tracker.finish()]
    assert found == spread(logits[[0, 3, 1]]).tolist()


@pytest.mark.parametrize(
    ("extra_stats", "message"),
    [
        ([spread], "must be a dict"),
        ({"a/b": spread}, "without a slash, got 'a/b'"),
        ({1: spread}, "without a slash, got 1"),
        ({"entropy": spread}, "uses the name 'entropy'"),
        ({"mine": 3}, r"\['mine'\] must be a function"),
        ({"mine": lambda x: 1.0}, r"\['mine'\] must return a tensor of real numbers, got float"),
        ({"mine": lambda x: x}, r"\['mine'\] must return shape \[1\].*got \[1, 300\]"),
        ({"mine": lambda x: x.max()}, r"must return shape \[1\].*got \[\]"),
    ],
)
def test_what_is_refused(extra_stats, message):
    with pytest.raises((TypeError, ValueError), match=message):
        track(TEXT, extra_stats=extra_stats)


def test_no_column_of_a_trace_can_be_overwritten():
    trace = track(TEXT, confidence_k=2)
    for name in {*trace.to_dict("token"), *trace.steps}:
        with pytest.raises(ValueError, match="uses the name"):
            stepdiv.Tracker(toy.tokenizer(), extra_stats={name: spread})


def test_a_function_that_raises_adds_no_token():
    calls = iter([1, 0, 1])
    tracker = stepdiv.Tracker(
        toy.tokenizer(), extra_stats={"s": lambda x: x[:, 0] * (1 / next(calls))}
    )
    logits, tokens = logits_for(TEXT), torch.tensor(encode("abc"))
    tracker.update(logits[:1], tokens[:1])
    with pytest.raises(ZeroDivisionError):
        tracker.update(logits[1:2], tokens[1:2])
    tracker.update(logits[2:3], tokens[2:])
    (trace,) = tracker.finish()
    assert (trace.text, trace.tokens["s"].tolist()) == ("ac", logits[[0, 2], 0].tolist())
