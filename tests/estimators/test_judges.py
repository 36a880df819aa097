import sqlite3
from pathlib import Path
from shutil import copy

import numpy as np
import pytest
import tiny
import torch
from solutions import solutions
from tiny import Scripted, said

import stepdiv
from stepdiv import estimators as e
from stepdiv.estimators import Case, Missing
from stepdiv.estimators.models.case import user
from stepdiv.estimators.models.language_model import CutOff, Prompt
from stepdiv.estimators.verbalized import parse_confidence

CASE = Case("What is 2 + 3 + 4?", ["2 + 3 = 5", "5 + 4 = 10", "The answer is 10."])
TALK = Case("A story.", ["Ann", "in Rome"], questions=["Who?", "Where?"])


@pytest.mark.parametrize("kind", [e.PTrue, e.PSufficient, lambda m: e.Judge(m, verdict="choice")])
def test_a_step_is_seen_with_all_before_it_and_nothing_after(kind):
    model = Scripted(choose=lambda prompt: 0.25 if "= 10" in said(prompt) else 0.75)
    steps, talk = kind(model).by_step([CASE, TALK])
    assert (steps.tolist(), talk.tolist()) == ([0.75, 0.25, 0.25], [0.75, 0.75])
    seen = [[step in said(prompt) for step in CASE.steps] for prompt in model.asked[:3]]
    assert seen == np.tri(3, dtype=bool).tolist()
    assert ["Where?" in said(prompt) for prompt in model.asked[3:]] == [False, True]
    assert kind(model).whole([CASE, TALK]).tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        *[(" 85", 0.85), ("85%.", 0.85), ("**Confidence:** 0.9", 0.9), ("100\nBecause…", 1)],
        *[("confidence is about 70 percent", 0.7), ("Confidence: 8/10", 0.8), ("0", 0)],
        *[('{"confidence": 0.25}', 0.25), ("Confidence: 1.0", 1), ("Confidence: 1%", 0.01)],
        *[
            ("I am 95% sure.", 0.95),
            ("Confidence: 8 (out of 10)", 0.8),
            ("Confidence: 85\n- 2 is even", 0.85),
            ("Confidence: 0\nI am 100% certain that it is wrong.", 0),
            ("I am 100% sure that it is wrong.", None),
            ("I can't be 100% sure.", None),
            ("Confidence: 4 on a scale of 1 to 5", None),
            ("2. The step is wrong", None),
            ("Confidence (0-100): \\boxed{40}", 0.4),
        ],
        ("<think>Confidence: 10</think>Confidence: 20. No, my confidence level is 30.", 0.3),
        *[(text, None) for text in ("", "Yes", "The answer is 42.", "Confidence: 150", "1")],
        *[(text, None) for text in ("12 + 5 = 17", "Confidence: 70-80%", "Confidence: -5")],
        *[(text, None) for text in ("Confidence: 0,8", "Confidence: 1000", "1. First, add.")],
        *[(text, None) for text in ("<think>Confidence: 10", "Confidence: 3/4", "25 apples")],
        ("The probability is 0.25, so the step is right.", None),
    ],
)
def test_stated_confidences(reply, value):
    found = parse_confidence(reply)
    assert isinstance(found, Missing) if value is None else found == pytest.approx(value)


def test_an_unreadable_reply_is_counted_and_never_made_up():
    replies = iter(["Confidence: 80", "No idea", Missing("the request timed out")])
    estimator = e.Verbalized(Scripted(lambda prompt: next(replies)), reasoning=True)
    with pytest.warns(UserWarning, match="1 because the reply states no confidence"):
        np.testing.assert_equal(estimator.by_step([CASE]), [[0.8, np.nan, np.nan]])
    with pytest.warns(UserWarning, match="empty"):
        assert np.isnan(estimator.whole([Case("Hi", [])]))
    assert list(estimator.missing.values()) == [1, 1, 1]


def test_a_local_model_that_reasons_to_no_number_is_cued():
    local, asked = tiny.local(), []

    def write(prompts, *options):
        asked.extend(prompts)
        yield {i: " 60" if p.cue else "It adds up." for i, p in enumerate(prompts)}

    local._write = write
    assert e.Verbalized(local, reasoning=True).whole([CASE]).tolist() == [0.6]
    assert [prompt.prefill for prompt in asked] == ["", "It adds up.\n"]


def test_self_consistency_starts_before_each_step():
    def write(prompt):
        if "Who?" in said(prompt):
            return "Paris" if "Where?" in said(prompt) and prompt.sample else "ann."
        return "The answer is 10.0" if prompt.sample <= prompt.prefill.count("\n") else "So, 9"

    estimator = e.SelfConsistency(Scripted(write), samples=4)
    steps, talk = estimator.by_step([CASE, TALK])
    assert (steps.tolist(), talk.tolist()) == ([0.25, 0.5, 0.75], [1, 0])
    assert estimator.whole([CASE, TALK]).tolist() == [0.25, 0.5]


def test_sampling_is_seeded_and_leaves_torchs_generator_alone():
    local, state = tiny.local(), torch.get_rng_state()
    prompts = [Prompt([user("Hi")], sample=i) for i in range(3)]
    first = local.write(prompts, 6, 1.0)
    assert torch.equal(state, torch.get_rng_state())
    assert len(set(first)) == 3
    assert first == tiny.local().write(prompts, 6, 1.0)
    assert local.write(["Hi", "A much longer one"], 6)[0] == local.write(["Hi"], 6)[0]


def test_finished_work_outlives_an_interruption_and_failures_are_tried_again(tmp_path):
    replies = [KeyboardInterrupt, Missing("busy"), "kept"]

    def write(prompt):
        if (reply := replies.pop()) is KeyboardInterrupt:
            raise reply
        return reply

    with pytest.raises(KeyboardInterrupt):
        Scripted(write, cache=tmp_path / "c").write(["a", "b", "c"])
    assert Scripted(said, cache=tmp_path / "c").write(["a", "b", "c"]) == ["kept", "b", "c"]


def test_the_cache_remembers_which_replies_were_cut_off(tmp_path):
    replies = [CutOff("It is"), "It is 2."]
    Scripted(lambda prompt: replies.pop(), cache=tmp_path / "c").write(["a", "b"])
    found = Scripted(cache=tmp_path / "c").write(["a", "b"])
    assert [(x, type(x)) for x in found] == [("It is 2.", str), ("It is", CutOff)]


def test_a_cache_never_answers_for_other_weights(tmp_path):
    one, other = (
        tiny.local(seed=i, cache=tmp_path / "c").choose(["Hi"], ["A", "B"]) for i in (0, 1)
    )
    assert one != other


def test_stored_caches(tmp_path):
    path = copy(Path(__file__).parent / "files" / "cache-v1.sqlite", tmp_path)
    assert Scripted(cache=path).write(["a"]) == ["kept"]
    sqlite3.connect(path).execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="upgrade stepdiv"):
        Scripted(cache=path)
    (tmp_path / "notes").write_text("Something else, and long enough to be looked at. " * 4)
    with pytest.raises(OSError, match=r"cannot use .*notes as a cache"):
        Scripted(cache=tmp_path / "notes")


class Oracle(e.Estimator):
    """Knows the labels, but of every tenth trace nothing."""

    name = "oracle"

    def estimate(self, cases, whole):
        return [
            Missing("shy") if c.context == "?" else 0.2 + 0.6 * (c.context == "True") for c in cases
        ]


def judged(count):
    traces = solutions(120)[:count]
    for i, trace in enumerate(traces):
        trace.prompt = str(trace.label) if i % 10 else "?"
    with pytest.warns(UserWarning, match="shy"):
        Oracle().add_to(traces)
    for trace in traces:
        trace.prompt = ""  # or those that share one would be one problem
    return traces


def test_estimators_feed_features_classifiers_and_evaluate(tmp_path):
    stepdiv.save(judged(40), tmp_path / "t")
    traces = stepdiv.load(tmp_path / "t")
    assert "confidence/oracle" in stepdiv.TraceFeatures().fit(traces).groups_
    features = stepdiv.TraceFeatures(["confidence/oracle"])
    np.testing.assert_allclose(features.fit_transform(traces)[1], 0.2 + 0.6 * traces[1].label)
    assert "confidence/oracle" in stepdiv.StepClassifier().fit(traces).features_
    with pytest.raises(ValueError, match="stepdiv estimate"):
        features.transform(solutions(120))
    traces[0].settings["confidence/oracle"] = "another judge"
    with pytest.raises(ValueError, match="another judge"):
        features.transform(traces)
    row = stepdiv.evaluate(traces, classifiers={}).scores["oracle, worst step"]
    assert (row.auroc, row.missing) == (1, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Case("Hi", "one string"), "steps must be a list"),
        (lambda: Case("Hi", ["a"], questions=["x", "y"]), "2 questions for 1 steps"),
        (lambda: Case([{"role": "user"}], ["a"]), "role and text"),
        (lambda: Case("Hi", ["a"], images=["cat.png"]), "Image.open"),
        (lambda: e.PTrue(tiny.model()), r"LocalModel\(model, tokenizer\) or an Endpoint"),
        (lambda: e.SelfCertainty(Scripted()), "reads the logits"),
        (lambda: e.PTrue(Scripted()).whole(CASE), "cases must be a list"),
        (lambda: e.SelfConsistency(Scripted(), temperature=0), "above 0"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_sample_that_was_cut_off_agrees_only_if_it_states_the_answer():
    replies = [CutOff("She starts with 12 and"), CutOff("The answer is 12. So"), "12", "13"]
    model = tiny.Scripted(write=lambda prompt: replies[prompt.sample])
    estimator = stepdiv.estimators.SelfConsistency(model, samples=4)
    assert estimator.whole([stepdiv.estimators.Case("How many?", ["12"])]).tolist() == [0.5]
