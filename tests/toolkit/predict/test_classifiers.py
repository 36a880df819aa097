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
from stepdiv.toolkit.predict import learners, registry

FILES = Path(__file__).parent / "files"
NAMES = [*registry.RESPONSE_CLASSIFIERS, "steps"]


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
    ours = learners.KINDS["forest"].score(learners.KINDS["forest"].fit(x, y, np.ones(80), 1, 0), x)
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
def test_another_model_is_refused(name):
    traces = solutions()[:12]
    fitted = registry.make_classifier(name).fit(traces)
    traces[2].settings["model"] = "other"
    with pytest.raises(ValueError, match=r"trace 2 .* model is 'other'"):
        fitted.predict(traces)


@pytest.mark.parametrize(
    ("estimator", "changes"),
    [
        (
            CorrectnessClassifier(),
            {"model": "svm", "groups": ["csd/js"], "C": 1e-4, "random_state": 1}
            | {"labels": "agreement"},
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
    for i, trace in enumerate(traces):
        trace.group, trace.answer = i // 2, str(i // 3)
    usual = clone(estimator).fit(traces).decision_function(traces)
    np.testing.assert_array_equal(clone(estimator).fit(traces).decision_function(traces), usual)
    assert changes.keys() | {"check_settings"} == estimator.get_params().keys()
    for name, value in changes.items():
        changed = clone(estimator).set_params(**{name: value}).fit(traces)
        assert not np.array_equal(changed.decision_function(traces), usual), name
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", NAMES)
def test_weights_decide_between_labels_that_disagree(name):
    """Each trace is there twice, once with the wrong label."""
    traces, unseen = solutions()[:40], solutions(seed=1)
    y, weights = [*labels(traces), *~labels(traces)], np.repeat([1, 0.02], 40)
    areas = []
    for own in (weights, weights[::-1]):
        features = ["numbers"] if name in learners.KINDS else ["digits/min_logprob"]
        classifier = registry.make_classifier(name, features)
        if name in ("mlp", "gru", "lstm"):
            classifier.set_params(max_epochs=8, learning_rate=0.05)
        classifier.fit(traces * 2, y, sample_weight=own)
        areas.append(metrics.auroc(labels(unseen), classifier.decision_function(unseen)))
    assert areas[0] > 0.8 and areas[1] < 0.5


@pytest.mark.parametrize(
    "classifier", [CorrectnessClassifier(), StepClassifier(), SequenceClassifier(max_epochs=2)]
)
def test_a_weight_of_zero_leaves_a_trace_out(classifier):
    traces = solutions()[:40]
    weighted = clone(classifier).fit(traces, sample_weight=np.arange(40) >= 10)
    expected = clone(classifier).fit(traces[10:]).decision_function(traces)
    np.testing.assert_array_equal(weighted.decision_function(traces), expected)


def test_a_weight_counts_as_so_many_copies():
    traces, counts = with_hidden_states(solutions()[:40], 0.3), np.arange(40) % 3 + 1
    copies = [trace for trace, count in zip(traces, counts, strict=True) for _ in range(count)]
    classifier = CorrectnessClassifier(groups=["tokens", "hidden"], C=1)
    weighted, copied = clone(classifier).fit(traces, sample_weight=counts), classifier.fit(copies)
    np.testing.assert_allclose(weighted.probe_["weights"], copied.probe_["weights"], atol=1e-9)
    classifier.set_params(groups=["tokens", "numbers"])
    weighted, copied = clone(classifier).fit(traces, sample_weight=counts), classifier.fit(copies)
    slopes = (each.model_["arrays"]["weights"] for each in (weighted, copied))
    np.testing.assert_allclose(*slopes, atol=1e-6)


def test_weights_set_the_base_rate():
    traces, y = solutions(), np.arange(120) % 2 == 0
    fitted = CorrectnessClassifier(groups="length").fit(traces, y, sample_weight=np.where(y, 4, 1))
    assert fitted.predict_proba(traces)[:, 1].mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "must be 4 numbers"),
        ([1, -1, 1, 1], "none negative"),
        ([0] * 4, "not all zero"),
        ([1, np.nan, 1, 1], "sample_weight contains NaN"),
        ([1, 0, 1, 0], "is not 0: all 2 are of one class"),
    ],
)
def test_wrong_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        CorrectnessClassifier().fit(solutions()[:4], [0, 1, 0, 1], sample_weight=weights)


@pytest.mark.parametrize("model", ["xgboost", "logistic"])
def test_a_random_state_object_seeds_and_is_saved(model, tmp_path):
    traces = solutions()[:20]
    one, other = (
        CorrectnessClassifier(model, "numbers", random_state=np.random.RandomState(3)).fit(traces)
        for _ in range(2)
    )
    stepdiv.save_estimator(other, tmp_path / "m")
    loaded = stepdiv.load_estimator(tmp_path / "m")
    np.testing.assert_array_equal(loaded.predict_proba(traces), one.predict_proba(traces))
    assert loaded.random_state.rand() == one.random_state.rand()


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
