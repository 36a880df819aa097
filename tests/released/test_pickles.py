"""What release 0.1.0 pickled, under the module names of that release."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import stepdiv


@pytest.fixture(scope="module")
def kept():
    return pickle.loads(Path(__file__).with_name("objects.pickle").read_bytes())


@pytest.mark.parametrize("name", ["logistic", "svm", "xgboost", "gru", "steps", "gate"])
def test_a_classifier_judges_its_traces_as_it_did(kept, name):
    probabilities = kept["classifiers"][name].predict_proba(kept["traces"])[:, 1]
    assert probabilities == pytest.approx(kept["probabilities"][name], abs=1e-5)


def test_features_are_what_they_were(kept):
    np.testing.assert_allclose(kept["features"].transform(kept["traces"]), kept["table"], 1e-6)


def test_results_are_of_the_public_classes(kept):
    assert type(kept["traces"][0]) is stepdiv.Trace
    assert [(type(step), step.text) for step in kept["steps"]] == [
        (stepdiv.Step, "a\n"),
        (stepdiv.Step, "b"),
    ]
    assert type(kept["stats"]) is stepdiv.TokenStats
    assert kept["stats"].self_certainty.item() == pytest.approx(0.143841, abs=1e-6)
    assert kept["divergences"].kl.item() == pytest.approx(0.549306, abs=1e-6)
    assert repr(kept["cut"]) == "ConfidenceCut(2.5, window=8)"
