from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from solutions import labels, oddities, solutions, with_hidden_states

import stepdiv
from stepdiv import CorrectnessClassifier, SequenceClassifier, StepClassifier, metrics
from stepdiv.toolkit.classifiers import learners, registry

FILES = Path(__file__).parent / "files"
NAMES = [*registry.OF_RESPONSES, "steps"]


@pytest.mark.parametrize("name", NAMES)
def test_learns_is_calibrated_and_survives_saving(name, tmp_path):
    seen, unseen = solutions(), solutions(seed=1)
    fitted = registry.make_classifier(name).fit(seen, labels(seen))
    probabilities = fitted.predict_proba(unseen + oddities())
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert metrics.auroc(labels(unseen), probabilities[:-3, 1]) > 0.9
    assert metrics.ece(labels(unseen), probabilities[:-3, 1]) < 0.15
    assert fitted.predict(unseen).tolist() == (probabilities[:-3, 1] > 0.5).tolist()
    assert fitted.predict_proba([]).shape == (0, 2)

    stepdiv.save_estimator(fitted, tmp_path / "model")
    loaded = stepdiv.load_estimator(tmp_path / "model")
    assert loaded.get_params() == fitted.get_params()
    np.testing.assert_array_equal(loaded.predict_proba(unseen + oddities()), probabilities)


@pytest.mark.parametrize("name", ["logistic", "forest", "svm", "xgboost", "gru", "steps", "gate"])
def test_format_version_1_opens(name):
    traces = stepdiv.load(FILES / "judged-v1.safetensors")
    estimator = stepdiv.load_estimator(FILES / f"{name}-v1.safetensors")
    expected = [trace.meta[name] for trace in traces]
    assert estimator.predict_proba(traces)[:, 1] == pytest.approx(expected, abs=1e-5)


def test_the_stored_forest_is_scikit_learns():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(80, 4)), random.random(80) < 0.5
    ours = learners.KINDS["forest"].score(learners.KINDS["forest"].fit(x, y, 1, 0), x)
    theirs = RandomForestClassifier(100, min_samples_leaf=5, random_state=0).fit(x, y)
    np.testing.assert_allclose(1 / (1 + np.exp(-ours)), theirs.predict_proba(x)[:, 1])


def test_labels_that_mean_nothing_give_the_base_rate():
    seen, unseen = (with_hidden_states(solutions(seed=seed), 0) for seed in (0, 1))
    y = np.random.default_rng(5).random(len(seen)) < 0.3
    probabilities = CorrectnessClassifier().fit(seen, y).predict_proba(unseen)[:, 1]
    assert np.abs(probabilities - y.mean()).mean() < 0.08


def test_hidden_states_are_used_and_then_required():
    seen, unseen = (with_hidden_states(solutions(n, seed), 1) for n, seed in ((120, 0), (60, 1)))
    fitted = CorrectnessClassifier(groups=["hidden"]).fit(seen)
    assert metrics.auroc(labels(unseen), fitted.decision_function(unseen)) > 0.95
    assert "hidden" in CorrectnessClassifier().fit(seen).groups_
    with pytest.raises(ValueError, match="--hidden-states"):
        fitted.predict(solutions())


@pytest.mark.parametrize("name", ["logistic", "mlp", "steps"])
def test_another_model_is_warned_of(name):
    traces = solutions()[:12]
    fitted = registry.make_classifier(name).fit(traces)
    traces[2].settings["model"] = "other"
    with pytest.warns(UserWarning, match="trace 2 .* model is 'other'") as caught:
        fitted.predict(traces)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("estimator", "changes"),
    [
        (
            CorrectnessClassifier(),
            {"model": "svm", "groups": ["csd/js"], "C": 1e-4, "random_state": 1},
        ),
        (StepClassifier(), {"model": "svm", "features": ["entropy"], "random_state": 1}),
        (
            SequenceClassifier(max_epochs=2),
            {"cell": "lstm", "features": ["csd/js"], "hidden_size": 3, "max_epochs": 4}
            | {"learning_rate": 0.1, "random_state": 1},
        ),
    ],
)
def test_every_parameter_takes_effect(estimator, changes):
    traces, state = solutions()[:40], torch.get_rng_state()
    usual = clone(estimator).fit(traces).decision_function(traces)
    np.testing.assert_array_equal(clone(estimator).fit(traces).decision_function(traces), usual)
    assert changes.keys() == estimator.get_params().keys()
    for name, value in changes.items():
        changed = clone(estimator).set_params(**{name: value}).fit(traces)
        assert not np.array_equal(changed.decision_function(traces), usual), name
    assert torch.equal(torch.get_rng_state(), state)


def test_a_grid_search():
    traces = solutions()
    grid = {"groups": [["length"], ["numbers"]]}
    search = GridSearchCV(
        CorrectnessClassifier(), grid, scoring="roc_auc", cv=3, error_score="raise"
    )
    assert search.fit(traces, labels(traces).astype(int)).best_params_ == {"groups": ["numbers"]}


@pytest.mark.parametrize(
    "name",
    ["TraceFeatures", "CorrectnessClassifier", "StepClassifier", "SequenceClassifier", "Gate"],
)
def test_scikit_learns_checks_that_need_no_matrix(name):
    estimator = getattr(stepdiv, name)()
    for check in (
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_mixin_order,
    ):
        check(name, estimator)
    with pytest.raises(NotFittedError):
        (getattr(estimator, "predict", None) or estimator.transform)(solutions())


def test_the_first_wrong_step():
    seen, unseen = solutions(), solutions(seed=1)
    fitted = StepClassifier().fit(seen)
    truth = [trace.meta["first_error"] for trace in unseen]
    assert metrics.first_error_f1(truth, fitted.first_error(unseen)) > 0.85
    worst = [steps.min() for steps in fitted.predict_steps(unseen)]
    assert np.argsort(worst).tolist() == np.argsort(fitted.decision_function(unseen)).tolist()

    each = [np.arange(t.n_steps) != t.meta["first_error"] for t in seen]
    guesses = StepClassifier().fit(seen, step_labels=each).first_error(unseen)
    assert metrics.first_error_f1(truth, guesses) > 0.85


@pytest.mark.parametrize(
    ("y", "message"),
    [([True] * 120, "one class"), ([True, None] * 60, r"y\[1\] is None"), ([0, 1], "length 120")],
)
@pytest.mark.parametrize("name", ["logistic", "gru", "steps"])
def test_wrong_labels(name, y, message):
    with pytest.raises(ValueError, match=message):
        registry.make_classifier(name).fit(solutions(), y)


@pytest.mark.parametrize("name", NAMES)
def test_two_traces_are_enough_to_fit(name):
    traces = solutions()[:2]
    assert np.isfinite(
        registry.make_classifier(name).fit(traces, [0, 1]).predict_proba(traces)
    ).all()


def test_what_is_not_ours_is_not_saved_or_loaded(tmp_path):
    traces = solutions()
    with pytest.raises(TypeError, match="Pipeline cannot be saved"):
        stepdiv.save_estimator(make_pipeline(stepdiv.TraceFeatures()).fit(traces), tmp_path / "m")
    with pytest.raises(ValueError, match=r"it is a stepdiv\.traces file"):
        stepdiv.load_estimator(FILES / "judged-v1.safetensors")
