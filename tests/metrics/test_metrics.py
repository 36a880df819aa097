import numpy as np
import pytest
from solutions import solutions

from stepdiv import metrics
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation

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


def test_info_ece_bins_by_level_and_weighs_bins_alike():
    correct = [[False, True], [False, False, True]]
    confidence = [[0.2, 0.9], [0.4, 0.5, 0.7]]
    # Levels 1/2 and 1/3 are in (0, 1/2], with a gap of 0.3. The other three: 2/3 against 0.7.
    assert metrics.info_ece(correct, confidence, 2) == pytest.approx((0.3 + 0.1 / 3) / 2)
    # With ten bins, four hold turns: 1/3, 1/2, 2/3 and both last turns.
    assert metrics.info_ece(correct, confidence, 10) == pytest.approx((0.4 + 0.2 + 0.5 + 0.2) / 4)
    # 3/10 is on an edge, and 0.3 * 10 is not 3 for every way of rounding.
    assert metrics.info_ece([[True, False] * 5], [[0.5] * 10], 10) == 0.5


def test_monotonicity_is_tau_a():
    # Five pairs rise and one is level: 5/6, where tau-b would give 0.913.
    assert metrics.monotonicity([[0.1, 0.2, 0.2, 0.3]]) == pytest.approx(5 / 6)
    assert metrics.monotonicity([[0.9, 0.1], [0.5, 0.5, 0.5], [0.3]]) == -0.5


def test_flawed_reasoning_recall():
    correct, flawed = [True, True, True, False], [True, True, False, True]
    assert metrics.flawed_reasoning_recall(correct, [0.2, 0.5, 0.1, 0.1], flawed) == 0.5


def test_crs():
    # The confidences move by 0 (0.2 and 0.8 are as confident), exactly 0.01, 0.2 and 0.3.
    found = metrics.crs([0.2, 0.5, 0.9, 0.6], [0.8, 0.51, 0.7, 0.1])
    assert (found.ccr, found.accm, found.sccr) == pytest.approx((0.5, 0.25, 0.25))
    assert float(found) == pytest.approx(0.4 * 0.5 + 0.4 * -0.25 + 0.2 * -0.25)
    assert metrics.crs([0.3], [0.3]).score == 1
    assert metrics.crs([0.9], [0.7], much=0.1, scale=1, weights=(0, 0.5, 0.5)).score == 0.4


def test_css_weighs_error_types_alike():
    correct, p = [True, True, False, False, False], [0.9, 0.7, 0.2, 0.4, 0.7]
    found = metrics.css(correct, p, [None, None, "sum", "sum", "logic"])
    assert found.drops == pytest.approx({"sum": 0.5, "logic": 0.1})
    assert found.score == pytest.approx(0.3)
    assert metrics.css(correct, p).score == pytest.approx(0.8 - 1.3 / 3)


def test_ccs():
    # Verdicts: a hit and a miss at 0.9, a hit at 0.7 on a right step, and one on a wrong step.
    found = metrics.ccs([True, False, True, False], [0.9, 0.9, 0.7, 0.3])
    assert (found.ece, found.ece_right, found.ece_wrong) == pytest.approx((0.35, 0.2, 0.6))
    assert found.score == pytest.approx(0.5 * (1 - 5 * 0.35) + 0.5 * (1 - 0.4))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("info_ece", ([[True]], [[0.5], [0.5]], 2), "1 dialogues and confidence 2"),
        ("info_ece", ([[True]], [[0.5, 0.5]], 2), r"correct\[0\] must have length 2"),
        ("info_ece", ([[True]], [[50]], 2), r"confidence\[0\] must be in \[0, 1\]"),
        ("monotonicity", ([0.1, 0.2],), r"confidence\[0\] must be a flat"),
        ("monotonicity", ([[0.1]],), "at least two turns"),
        ("flawed_reasoning_recall", ([True], [0.1], [False]), "both right and flawed"),
        ("flawed_reasoning_recall", ([True], [0.1], []), "flawed must have length 1"),
        ("crs", ([0.5], [0.5, 0.5]), "length 1, and perturbed 2"),
        ("crs", ([0.5], [1.5]), r"perturbed must be in \[0, 1\]"),
        ("css", ([True, True], [0.5, 0.5]), "one class"),
        ("css", ([True, False], [0.5, 0.5], [None, None]), "no name"),
        ("ccs", ([False], [0.5]), "one class"),
    ],
)
def test_bad_input_to_the_metrics_of_turns_and_judges(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(*arguments)
