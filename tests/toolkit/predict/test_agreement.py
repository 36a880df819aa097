"""Fitting with no labels, settling, plain gates and drift."""

import copy
import functools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta
from sklearn.base import clone
from solutions import logged

import stepdiv
from stepdiv import CorrectnessClassifier, Gate, metrics, settled, vote
from stepdiv.core.trace import storage
from stepdiv.toolkit.predict.agreement import agreement


@functools.cache
def traces(problems=200, samples=4, seed=0, labelled=True):
    found = []
    for line in logged(problems, samples, seed):
        (trace,) = stepdiv.from_completion(line)
        label = trace.answer == str(line["answer"]) if labelled else None
        found.append(replace(trace, group=line["id"], sample=line["sample"], label=label))
    return found


@functools.cache
def fitted():
    return CorrectnessClassifier(labels="agreement").fit(traces(labelled=False))


def test_the_share_of_the_others_that_agree():
    answers, problems = ["7", "7.0", "8", None, None, "7"], np.array([0, 0, 0, 0, 0, 1])
    np.testing.assert_equal(agreement(answers, problems), [0.25, 0.25, 0, 0, 0, np.nan])


def test_it_learns_with_no_labels_and_calibrates_on_few(tmp_path):
    new, model = traces(1000, 1, seed=1), copy.deepcopy(fitted())
    right, before = [t.label for t in new], model.predict_proba(new)[:, 1]
    assert metrics.auroc(right, before) > 0.9 and model.predicts_agreement
    with_labels = clone(model).fit(traces())
    np.testing.assert_equal(with_labels.predict_proba(new)[:, 1], before)
    assert model.calibrate(traces(50, 1, seed=2)) is model and not model.predicts_agreement
    stepdiv.save_estimator(model, tmp_path / "a")
    after = stepdiv.load_estimator(tmp_path / "a").predict_proba(new)[:, 1]
    assert metrics.ece(right, after) < metrics.ece(right, before) / 2
    assert metrics.auroc(right, after) == metrics.auroc(right, before)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: traces(30, 1), "every problem here has one"),
        (lambda: [replace(t, answer="7") for t in traces(30)], "every sample agrees"),
        (lambda: [replace(t, answer=str(t.sample)) for t in traces(30)], "pass same="),
    ],
)
def test_agreement_that_teaches_nothing_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        CorrectnessClassifier(labels="agreement").fit(given())


def test_a_run_on_disk_gives_the_same_fit_in_batches(monkeypatch):
    expected, gate = fitted().predict_proba(traces()), Gate(risk=0.3).fit(traces())
    monkeypatch.setattr(storage, "_BATCH", 9000)
    model = clone(fitted()).fit(iter(traces(labelled=False)))
    np.testing.assert_allclose(model.predict_proba(iter(traces())), expected, atol=1e-9)
    assert Gate(risk=0.3).fit(dict(enumerate(traces())).values()).threshold_ == pytest.approx(
        gate.threshold_
    )


class Told:
    def predict_proba(self, samples):
        return np.array([[1 - t.meta["p"], t.meta["p"]] for t in samples])


def samples(*pairs):
    return [replace(traces()[0], answer=answer, meta={"p": p}) for answer, p in pairs]


def test_log_odds_let_one_sure_sample_outvote_several():
    given = samples(("8", 0.2), ("8", 0.2), ("7", 0.5), ("9", 0.05))
    assert vote(given).answer == "8"
    odds = {"7": 8, "8": 2 * 2, "9": 8 / 19}
    found = vote(given, "log_odds", estimator=Told())
    assert found.shares == pytest.approx({k: x / sum(odds.values()) for k, x in odds.items()})
    assert vote(given[3:], "log_odds", estimator=Told()).answer == "9"
    for some, chance in ((given, 8 / 12), (given[2:], 8 / 9), (given[3:], 0.5)):
        assert [settled(some, Told(), chance + x) for x in (-0.01, 0.01)] == [True, False]


@pytest.mark.parametrize(("leader", "runner_up"), [(1, 0), (3, 0), (5, 2)])
def test_the_beta_rule(leader, runner_up):
    given = samples(*[("7", 0)] * leader, *[("8", 0)] * runner_up, (None, 0))
    chance = beta.sf(0.5, leader + 1, runner_up + 1)
    assert [settled(given, confidence=chance + x) for x in (-0.001, 0.001)] == [True, False]
    assert not settled([]) and not settled(given[-1:], confidence=0.1)


def test_free_text_agrees_by_your_own_function():
    given = [
        replace(traces()[0], text=x, answer=None, answer_start=0)
        for x in ("A cat.", "a CAT", "A dog")
    ]
    found = vote(given, same=lambda a, b: a.lower()[:5] == b.lower()[:5])
    assert found.shares == pytest.approx({"A cat.": 2 / 3, "A dog": 1 / 3})
    assert found.entropy == pytest.approx(math.log(3) - 2 / 3 * math.log(2))


@pytest.mark.parametrize("score", ["numbers and answer", "mine", lambda t: t.meta["mine"]])
def test_a_gate_on_a_plain_score(score):
    seen, new = (
        [replace(t, meta={"mine": t.tokens["logprob"][-1]}) for t in traces(500, 1, seed)]
        for seed in (0, 1)
    )
    gate = Gate(score, risk=0.15).fit(seen)
    accepted = gate.predict(new)
    assert gate.threshold_ < 0 and accepted.mean() > 0.3 and not hasattr(gate, "predict_proba")
    assert np.mean([not t.label for t, x in zip(new, accepted, strict=True) if x]) < 0.15


def test_a_gates_bound_needs_real_labels():
    gate = Gate(CorrectnessClassifier(labels="agreement"), risk=0.2)
    with pytest.raises(ValueError, match="needs real labels"):
        gate.fit(traces(labelled=False))
    labelled = [replace(t, group=f"other {t.group}") for t in traces(100, 1, seed=3)]
    gate.fit([*traces(labelled=False), *labelled])
    assert gate.coverage_ == gate.predict(labelled).mean() > 0.3
    np.testing.assert_equal(gate.predict_proba(labelled), fitted().predict_proba(labelled))


def test_the_gate_says_when_all_is_cut_off():
    cut_off = [replace(t, finish_reason="length") for t in traces()]
    with pytest.warns(UserWarning, match="200 of the 200 held-out answers are cut off"):
        Gate("length").fit(cut_off)
    with pytest.raises(ValueError, match="all 800 traces are cut off"):
        Gate().fit(cut_off)


@pytest.mark.filterwarnings("error")
def test_drift_is_warned_of_and_chance_is_not():
    new = traces(60, 1, seed=4)
    moved = [replace(t, tokens=t.tokens | {"logprob": 3 * t.tokens["logprob"]}) for t in new]
    for model in (fitted(), Gate(risk=0.3).fit(traces())):
        model.predict(new)
        with pytest.warns(UserWarning, match="drifted.*mean log-probability"):
            model.predict(moved)


def test_the_answers_own_tokens_and_option_letters_are_features():
    tokens = ["A", " cat", " or", " (", "C", ")?", " The", " answer", " is", " B", "."]
    traces = stepdiv.from_completion({"tokens": tokens, "logprobs": [-(2.0**i) for i in range(11)]})
    table = stepdiv.TraceFeatures().set_output(transform="pandas").fit_transform(traces)
    assert table["answer_span/logprob_log_sum"][0] == pytest.approx(math.log(512.02))
    assert table["options/logprob_log_sum"][0] == pytest.approx(math.log(528.02))
