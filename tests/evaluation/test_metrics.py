import numpy as np
import pytest
from solutions import solutions

from stepdiv import metrics
from stepdiv.evaluation.protocol import CrossValidation

CORRECT = [True, True, False, True, False]
CONFIDENCE = [0.9, 0.8, 0.7, 0.3, 0.0]


def test_values_worked_out_by_hand():
    assert metrics.auroc(CORRECT, CONFIDENCE) == pytest.approx(5 / 6)
    assert metrics.fpr_at_recall(CORRECT, CONFIDENCE) == pytest.approx(1 / 3)
    assert metrics.fpr_at_recall(CORRECT, CONFIDENCE, recall=0.5) == 0
    assert metrics.ece(CORRECT, CONFIDENCE, bins=2) == pytest.approx((0.4 + 0.7) / 5)
    assert metrics.coverage_at_risk(CORRECT, CONFIDENCE, 0.1) == 0.4
    assert metrics.coverage_at_risk(CORRECT, CONFIDENCE, 0.25) == 0.8
    assert metrics.first_error_f1([-1, -1, 0, 2], [-1, -1, 0, 1]) == pytest.approx(2 / 3)


def test_bins_are_closed_above_and_ties_stay_together():
    assert metrics.ece([True, False], [0.3, 0.25]) == pytest.approx(0.225)
    assert metrics.coverage_at_risk([True, False], [0.5, 0.5]) == 0


def test_copies_of_a_problem_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    correct = random.random(60) < 0.5
    confidence = correct + random.normal(size=60)
    low, high = metrics.auroc_interval(correct, confidence)
    assert low < metrics.auroc(correct, confidence) < high
    copies = (np.tile(x, 9) for x in (correct, confidence, np.arange(60)))
    assert metrics.auroc_interval(*copies) == pytest.approx((low, high), abs=0.02)


@pytest.mark.parametrize(
    ("metric", "correct", "confidence", "message"),
    [
        (metrics.auroc, [True, True], [0.1, 0.2], "one class"),
        (metrics.auroc, [True], [0.1, 0.2], "length 2"),
        (metrics.auroc, [True, False], [0.1, np.nan], "finite"),
        (metrics.ece, [True, False], [0.1, 1.2], r"in \[0, 1\]"),
    ],
)
def test_wrong_input(metric, correct, confidence, message):
    with pytest.raises(ValueError, match=message):
        metric(correct, confidence)


def test_no_fold_splits_a_problem():
    validation = CrossValidation(solutions()[:30] * 3, repeats=2)
    assert [len(splits) for splits in validation.splits] == [5, 5]
    for train, test in validation.splits[0] + validation.splits[1]:
        assert not set(train % 30) & set(test % 30)
