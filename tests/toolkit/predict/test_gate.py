import numpy as np
import pytest
import toy
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from solutions import labels, oddities, solutions

import stepdiv
from stepdiv import Gate
from stepdiv.toolkit.predict.gate import choose_threshold, error_bound


def test_the_bound_by_hand():
    assert error_bound(0, 29, 0.05) == pytest.approx(1 - 0.05 ** (1 / 29))
    assert choose_threshold(np.ones(29), np.ones(29, bool), 0.1, 0.95)[0] == 0
    assert choose_threshold(np.ones(28), np.ones(28, bool), 0.1, 0.95)[0] == np.inf


def test_the_promise_holds_over_many_data_sets():
    """Scores are uniform and calibrated, so above t the true error rate is (1 − t)/2."""
    random, risks = np.random.default_rng(0), []
    for _ in range(400):
        scores = random.random(600)
        threshold, _ = choose_threshold(scores, random.random(600) < scores, 0.2, 0.9)
        risks.append((1 - min(threshold, 1)) / 2)
    assert np.mean(np.array(risks) > 0.2) <= 0.1
    assert np.median(risks) > 0.1  # and not by accepting next to nothing


@pytest.fixture(scope="module")
def gate():
    return Gate(risk=0.2).fit(solutions(240))


def test_it_accepts_right_answers(gate):
    unseen = solutions(seed=1)
    accepted = gate.predict(unseen)
    assert accepted.mean() > 0.3
    assert 1 - labels(unseen)[accepted].mean() <= 0.2
    assert gate.bound_ <= 0.2


def test_broken_cut_off_and_empty_traces_are_never_accepted(gate):
    unseen = solutions(seed=1)
    broken, cut = [t for t, yes in zip(unseen, gate.predict(unseen), strict=True) if yes][:2]
    broken.tokens["entropy"][0], cut.finish_reason = np.nan, "length"
    empty = oddities()[0]
    empty.finish_reason = "stop"
    assert not gate.predict([broken, cut, empty]).any()


def test_other_settings_raise(gate):
    (trace,) = solutions(1)
    trace.settings["temperature"] = 0.5
    with pytest.raises(ValueError, match=r"temperature is 0\.5"):
        gate.predict([trace])


def test_weights_would_void_the_bound():
    with pytest.raises(ValueError, match="takes no sample_weight"):
        Gate().fit(solutions(), sample_weight=np.ones(120))


@pytest.mark.parametrize("count", [3, 20])
def test_too_little_data_accepts_nothing(count):
    traces = solutions()[:count]
    with pytest.warns(UserWarning, match="accepts nothing.* At least 29"):
        gate = Gate().fit(traces, np.arange(count) > 0)
    assert not gate.predict(solutions()).any()


def test_each_held_out_problem_counts_once_and_is_never_trained_on():
    shown = {}

    class Spy(BaseEstimator):
        def fit(self, traces, y):
            shown["trained"] = {trace.group for trace in traces}
            return self

        def predict_proba(self, traces):
            shown["held"] = [trace.group for trace in traces]
            return np.ones((len(traces), 2))

    with pytest.warns(UserWarning, match="10 held-out problems"):
        Gate(Spy()).fit(solutions()[:20] * 30)
    assert len(shown["held"]) == len(set(shown["held"]) - shown["trained"]) == 10


def test_a_frozen_estimator_can_have_every_problem_held_out(tmp_path):
    frozen = FrozenEstimator(stepdiv.CorrectnessClassifier().fit(solutions()))
    gate = Gate(frozen, risk=0.2, held_out=1).fit(solutions(seed=1))
    stepdiv.save_estimator(gate, tmp_path / "gate")
    accepted = stepdiv.load_estimator(tmp_path / "gate").predict(solutions(240))
    assert accepted.any()
    assert accepted.tolist() == gate.predict(solutions(240)).tolist()


def test_a_changed_step_rule_is_noticed():
    old, new = solutions(120), solutions(2)
    for trace in old + new:
        trace.settings["steps"] = "sentence"
    classifier = stepdiv.CorrectnessClassifier().fit(old)
    for trace in new:
        trace.settings |= stepdiv.Tracker(toy.tokenizer(), steps="sentence").settings
        trace.settings |= old[0].settings
    with pytest.raises(ValueError, match="steps_version is 2"):
        classifier.predict_proba(new)
