"""A number that the words around it change is not that number."""

import pytest

from stepdiv import Grade, grade, same_answer
from stepdiv.core.answers import answer_span, final_answer

FORMS = ["{}", "The answer is {}.", "It is {}.", "\\boxed{{{}}}", "**Answer:** {}"]


@pytest.mark.parametrize(
    ("said", "reference"),
    [
        *((said, "2") for said in ("two thirds", "two-thirds", "two and a half", "2 and a half")),
        *((said, "3") for said in ("three point five", "3 dozen", "three quarters")),
        *((said, "10") for said in ("more than 10", "less than ten", "over 10", "not 10")),
        *((said, "1") for said in ("a dozen", "a third", "a hundred", "a cat")),
        ("half a million", "1000000"),
        ("a hundred and five", "5"),
        ("5 squared", "5"),
        ("2 hours 30 minutes", "2 hours"),
        ("2 hours and 30 minutes", "30"),
        ("6 feet 2 inches", "6 feet"),
        ("18 cents", "$18"),
        ("€18", "$18"),
        ("$18", "18 euros"),
        ("1980", "1980s"),
        ("1980s", "1980"),
    ],
)
def test_a_changed_number_is_not_the_number(said, reference):
    for form in FORMS:
        assert not grade(form.format(said), reference).correct, form
    assert not same_answer(said, reference)


@pytest.mark.parametrize(
    ("said", "reference"),
    [
        ("two thirds", "2/3"),
        ("one half", "1/2"),
        ("two and a half", "2.5"),
        ("3 dozen", "36"),
        ("a dozen", "12"),
        ("a baker's dozen", "13"),
        ("a hundred", "100"),
        ("half a million", "500000"),
        ("half", "0.5"),
        ("a quarter", "0.25"),
        ("a half", "1/2"),
        ("2 hours 30 minutes", "150"),
        ("2/3", "two thirds"),
        ("18 cents", "$0.18"),
    ],
)
def test_a_changed_number_is_not_called_wrong(said, reference):
    for form in FORMS:
        assert grade(form.format(said), reference).correct is not False, form


@pytest.mark.parametrize(
    ("said", "reference"),
    [
        ("3rd", "third"),
        ("third", "3rd"),
        ("300 BCE", "300 BC"),
        ("1939–45", "1939-1945"),
        ("1980's", "1980s"),
        ("18 dollars", "$18"),
        ("3 quarters", "3"),
        ("about 13", "13"),
        ("6 half-hour slots", "6"),
        ("20 fifth graders", "20"),
        ("2 hours 30 minutes", "2 hours 30 minutes"),
    ],
)
def test_another_spelling_is_right(said, reference):
    for form in FORMS:
        assert grade(form.format(said), reference).correct, form


@pytest.mark.parametrize(
    "said",
    ["at least 10", "at most ten", "at the very least 10", "10 or more", "10 cats at most"],
)
def test_a_bound_is_undecided(said):
    """It is the answer where the question asks for a minimum, and else a hedge."""
    for form in FORMS:
        assert grade(form.format(said), "10").correct is None, form
        assert grade(form.format(said), said).correct, form
    assert not same_answer(said, "10")


def test_a_bound_in_the_working_leaves_the_answer_alone():
    assert grade("She needs at least 9.5 buses, so the answer is 10.", "10") == Grade("10", True)
    assert grade("She needs at least $\\boxed{10}$ buses.", "10") == Grade("10", True)
    assert grade("It sells for $10 at most shops.", "10") == Grade("10", True)


def test_a_denied_number_is_wrong():
    for text in ("The answer is not 12.", "The answer isn't 12.", "It is 15, not 12."):
        assert grade(text, "12").correct is False
    assert grade("The answer is **not** 12.", "12").correct is False
    assert grade("It is 15, not 12.", "15") == Grade("15", True)


def test_a_currency_beside_a_box_counts():
    assert grade("The answer is $\\boxed{18}$ cents.", "$18").correct is None
    assert grade("The answer is $5.4 \\text{ cents}$.", "5.4 cents").correct


def test_a_stated_measure_may_equal_a_reference_in_two_units():
    assert grade("The answer is 150 minutes.", "2 hours 30 minutes").correct is None


def test_a_vote_tells_changed_numbers_apart():
    assert not same_answer("$5", "€5")
    assert final_answer("The answer is two thirds.") == "two thirds"
    assert answer_span("The answer is two thirds.") == (14, 24)
