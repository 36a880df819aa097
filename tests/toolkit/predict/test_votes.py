import numpy as np
import pytest
from solutions import solutions

import stepdiv
from stepdiv.toolkit.predict.evaluation.voting_study import study


def sample(answer, certainty=1.0, confidences=(1.0,), **more):
    size = len(confidences)
    tokens = {"included": np.ones(size, bool), "entropy": np.zeros(size)}
    tokens |= {
        "self_certainty": np.full(size, certainty),
        "top_k_confidence": np.array(confidences, float),
    }
    more = {"group": 1, "token_ids": np.zeros(size, int), "steps": {"thinking": [False]}} | more
    return stepdiv.Trace(answer=answer, tokens=tokens, **more)


def test_majority_joins_spellings_and_breaks_ties_by_order():
    found = stepdiv.vote([sample(x) for x in ("7", "1,000", None, "1000.0")])
    assert (found.answer, found.shares) == ("1,000", {"1,000": 2 / 3, "7": 1 / 3})
    assert stepdiv.vote([*map(sample, ("Rome", "Paris", "paris"))]).answer == "Paris"
    assert stepdiv.vote([*map(sample, ("2", "0.5", r"\frac{1}{2}"))]).answer == "0.5"
    assert stepdiv.vote([sample("b"), sample("a")]).answer == "b"
    assert stepdiv.vote([sample(None, text="So it is 12.")]).answer == "12"
    assert stepdiv.vote([sample(None)]).answer is None


def test_borda():
    samples = [sample("a", 1), sample("a", 2), sample("b", 9), sample("c", 3)]
    assert stepdiv.vote(samples, "self_certainty").trace is samples[2]
    assert stepdiv.vote(samples, "borda").shares == pytest.approx({"b": 0.4, "a": 0.3, "c": 0.3})
    assert stepdiv.vote(samples, "borda", power=2).shares["b"] == pytest.approx(16 / 30)
    assert stepdiv.vote(samples, "borda", power=0).shares == stepdiv.vote(samples).shares


def test_deepconf():
    # Windows of two: a has (5, 1, 5), b has (4, 4, 4), and the other a has (2, 2, 2).
    samples = [sample("a", 1, [9, 1, 1, 9]), sample("b", 1, [4] * 4), sample("a", 1, [2] * 4)]

    def shares(**options):
        return stepdiv.vote(samples, "deepconf", window=2, **options).shares

    assert shares() == shares(score="bottom") == pytest.approx({"b": 4 / 7, "a": 3 / 7})
    assert shares(score="tail") == pytest.approx({"a": 7 / 11, "b": 4 / 11})
    assert shares(keep=0.5) == pytest.approx({"b": 4 / 6, "a": 2 / 6})
    samples[1].finish_reason = "confidence"
    assert shares() == {"a": 1}


def test_a_classifier_weighs_the_votes():
    fitted, samples = stepdiv.CorrectnessClassifier(C=1).fit(solutions()[:60]), solutions()[60:66]
    for trace in samples:
        trace.group, trace.answer = 1, str(trace.label)
    p = fitted.predict_proba(samples)[:, 1]
    found = stepdiv.vote(samples, "classifier", estimator=fitted)
    assert found.shares["True"] == pytest.approx(p[[t.label for t in samples]].sum() / p.sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must"),
        ({"keep": 10}, "keep must"),
        ({"method": "classifier"}, "estimator="),
        ({}, "different problems"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        stepdiv.vote([sample("a"), sample("a", group=2)], **options)


def test_the_study_counts_the_tokens_that_a_cut_saves():
    steady, falling = [5] * 6, [5, 5, 1, 1, 1, 1]
    samples = [sample("a", 2, steady, label=True)]
    samples += [sample("b", 1, falling, label=False, sample=i) for i in (1, 2)]
    (table,) = study(samples, window=2, warm_up=1)
    rows = {row["vote"]: (row["accuracy"].value, row["tokens"]) for row in table.rows}
    assert (rows["majority"], rows["online cut, top 90%"]) == ((0, 18), (1, 12))
    assert rows["one sample"] == (pytest.approx(1 / 3), 6)


def test_a_sample_whose_confidence_is_unknown_weighs_least():
    def sample(answer, alternatives):
        entry = {"token": answer, "logprob": -0.1, "top_logprobs": alternatives}
        choice = {"message": {"content": answer}, "logprobs": {"content": [entry]}}
        return stepdiv.from_completion({"choices": [choice | {"finish_reason": "stop"}]})[0]

    listed = [{"token": "4", "logprob": -0.1}, {"token": "7", "logprob": -3.0}]
    unknown, known = sample("5", listed), sample("4", listed)
    unknown.tokens["top_k_confidence"] = unknown.tokens["top_k_confidence"] * float("nan")
    assert stepdiv.vote([unknown, known], "deepconf").answer == "4"
