"""The grader is right, or says that it cannot tell."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepdiv import Grade, grade, same_answer
from stepdiv.core.answers import answer_span, as_number, final_answer

STEPS = ["Aspirin", "Carotid ultrasound", "Aspirin and heparin", "A dose of vitamin D"]


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [
        # A reference is a number only if it is one.
        ("The answer is 1941-1945.", "1914-1918", False),
        ("The answer is 1914-1919.", "1914-1918", False),
        ("The answer is 1914–1918.", "1914-1918", True),
        ("It lasted from 1914 to 1918.", "1914-1918", None),
        ("The answer is 3-1.", "2-0", False),
        ("The answer is 0-2.", "2-0", False),
        ("They won 3-1 at home.", "2-0", False),
        ("They won 2-0 at home.", "2-0", True),
        ("The answer is 4 July.", "4 March", False),
        ("The answer is March 4th.", "4 March", True),
        ("The answer is 12 Monkeys.", "12 Angry Men", False),
        ("The answer is 44 AD.", "44 BC", False),
        ("He died in 44 BC, in Rome.", "44 BC", True),
        ("The answer is the 18th century.", "19th century", False),
        ("It dates from the 19th century, or so they say.", "19th century", None),
        ("He leaves in season 8.", "season 9", False),
        ("The answer is C.", "C++", False),
        ("The answer is C#.", "C++", False),
        ("The answer is REM.", "R.E.M.", True),
        ("The answer is the 1970s.", "1960s", False),
        ("The answer is H2O2.", "H2O", False),
        ("The answer is 10.0.0.2", "10.0.0.1", False),
        ("The answer is 2.5-3.5", "1.5-2.5", False),
        ("The answer is 6:2", "3:1", False),
        ("The answer is A+.", "A-", False),
        ("The answer is 3rd.", "3", True),
        ("The answer is 4 July.", "4 July 1776", None),
        # Units and signs.
        ("The answer is 18.", "18 USD", True),
        ("The answer is 2 hours.", "2 minutes", None),
        ("The answer is 120 minutes.", "2 hours", None),
        ("It weighs 5 g.", "5 kg", None),
        ("The answer is 2 minutes.", "2 minutes", True),
        ("The answer is 3 minutes.", "2 minutes", False),
        ("The answer is 2.", "2 minutes", True),
        ("The answer is minus 12.", "12", False),
        ("The answer is minus 12.", "-12", True),
        ("The answer is negative twelve.", "-12", True),
        ("It falls to negative 3.5 degrees.", "-3.5", True),
        ("She is left with 20 minus 12, which is 8.", "8", True),
        # Yes or no.
        ("No", "Yes", False),
        ("yes.", "No", False),
        ("True", "false", False),
        ("Yes, it can.", "yes", True),
        ("No one knows.", "no", None),
        ("The answer is yes or no.", "yes", False),
        # Free text.
        ('The song "Don\'t Stop" was sung by Fleetwood Mac.', "Fleetwood Mac", True),
        ("Jupiter is larger than any other planet.", "Jupiter", True),
        ("Jupiter is larger than any other planet.", "Saturn", False),
        ("It isn't Saturn.", "Saturn", False),
        ("It cannot be Saturn.", "Saturn", False),
        ("Let us see. I do not know.", "US", None),
        ("Saturn is not the largest.", "Saturn", None),
        ("It may be Saturn or Jupiter.", "Saturn", None),
        ("Answer: The largest planet of all is Jupiter.", "Jupiter", True),
        ("Saturn has rings. The answer is Jupiter.", "Saturn", False),
        ("The answer is West Virginia.", "Virginia", None),
        ("The answer is John Adams.", "John Smith", False),
        ("It was written by Emile Zola in 1885.", "Émile Zola", True),
        ("中国的首都是北京，位于北方。", "北京", True),
        ("It opened on 5 May 1990 and shut on 6 June 1991.", "May 5, 1990", True),
        # Numbers in prose.
        ("The team won three titles in 2004.", "3", None),
        ("Answer: The team won three titles in 2004.", "3", None),
        ("The team won three titles in 2004.", "4", False),
        ("She ruled for 45 years (from 1558 to 1603).", "45", None),
        ("1603 - 1558 = 45. She ruled for 45 years (from 1558 to 1603).", "45", None),
        ("She has 9 eggs, so 9 * 2 = 18.", "9", False),
        ("\\boxed{2 < x < 9}", "(2, 9)", True),
        ("\\boxed{2 < x < 8}", "(2, 9)", False),
        ("Answer: BD", "B, D", True),
        ("Answer: DB", "B, D", True),
        ("Answer: BC", "B, D", False),
    ],
)
def test_the_reference_decides_the_kind(text, reference, right):
    assert grade(text, reference).correct is right


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The best next step is B, because of the bruit.", "B"),
        ("She should have a carotid ultrasound first.", "B"),
        ("A不对，B也不对，只有选项C是对的。", "C"),
        ("Answer: BD", "B, D"),
        ("The answer is Aspirin and heparin.", "C"),
        ("The answer is A dose of vitamin D.", "D"),
    ],
)
def test_an_option_is_found_whichever_is_right(text, letter):
    for reference in ("A", "B", "C", "D", "B, D"):
        assert grade(text, reference, STEPS) == Grade(letter, letter == reference)
    assert grade("Answer: B, D", "BD", STEPS).correct


@pytest.mark.parametrize(
    "text",
    [
        "Plugging in, P(A, B) = P(D) for some D. Then we can write P(A",
        "Let D be the midpoint. Then we",
        "Option A is tempting, yet the bruit points to B.",
        "Both aspirin and a carotid ultrasound have their place.",
    ],
)
def test_an_option_that_cannot_be_told_is_undecided_whichever_is_right(text):
    assert {grade(text, letter, STEPS) for letter in "ABCD"} == {Grade(None, None)}


def test_the_number_of_an_item_is_no_answer():
    assert final_answer("1. Sift the flour.\n2. Bake for 20 minutes.\n3.") is None
    assert final_answer("1. Sift the flour.\n2. Bake it.\n3. Serve.") is None
    assert final_answer("1. Add 4 and 5.\n2. That gives 9.") == "9"
    assert final_answer("4 and 5 make\n9.") == "9"


REFERENCES = [
    *("44 BC", "19th century", "season 9", "R.E.M.", "C++", "1914-1918", "2-0", "4 March", "U2"),
    *("John F. Kennedy", "Yahoo!", "To Be or Not to Be", "2 minutes", "5 ft 6 in", "No", "-12"),
    *("3/4", "12%", "$1,000", "3:45 PM", "May 6, 2021", "x + 1", "B-52", "AC/DC", "北京", "> ]"),
    *("One Direction", "1, 2, 3", "v1.2.3", "the 1960s", "Dr. No", "twenty-one", "24/7", "30 °C"),
]
PARTS = ["4", "12", "1914", "0.5", "BC", "July", "hours", "not", "or", "the", "Rome", "R.", "é"]
phrases = st.lists(st.sampled_from(PARTS), min_size=1, max_size=4).flatmap(
    lambda parts: st.sampled_from([" ", "-", ", "]).map(lambda joint: joint.join(parts))
)
seeded = settings(derandomize=True, deadline=None, max_examples=300)


@seeded
@given(st.sampled_from(REFERENCES) | phrases)
def test_every_reference_matches_itself(reference):
    for form in ("{}", "The answer is {}.", "\\boxed{{{}}}", "So.\n**Answer:** {}"):
        assert grade(form.format(reference), reference).correct, form
    assert same_answer(reference, f" {reference}")


@seeded
@given(st.sampled_from(REFERENCES) | phrases, st.sampled_from(REFERENCES) | phrases)
def test_same_answer_is_symmetric(a, b):
    assert same_answer(a, b) is same_answer(b, a)
    if a != b and {a, b} <= {*REFERENCES}:
        assert not same_answer(a, b) and not grade(f"The answer is {a}.", b).correct


def test_undecided_does_not_fall_on_the_wrong_answers_alone():
    """Each wording is given a right and a wrong answer, so an unbiased grader finds half right."""
    kinds = [["Yes", "No"], ["Rome", "Milan"], ["7", "19"], ["B", "C"], ["44 BC", "27 BC"]]
    kinds += [["2 hours", "5 hours"], ["1914-1918", "1941-1945"], ["Mary Shelley", "Jane Austen"]]
    wordings = ["{}", "{}.", "The answer is {}.", "It is {}, as I recall.", "\\boxed{{{}}}"]
    wordings += ["{}, if the sources are to be believed.", "Most say {} and so do I."]
    grades = {True: [], False: []}
    for answers in kinds:
        for wording in wordings:
            said, other = random.Random(wording).sample(answers, 2)
            for reference in (said, other):
                grades[reference == said].append(grade(wording.format(said), reference).correct)
    assert False not in grades[True] and True not in grades[False]
    assert grades[False].count(None) == grades[True].count(None) <= len(grades[True]) / 8


@pytest.mark.parametrize("form", ["{}", "The answer is {}.", "\\boxed{{{}}}", '{{"answer": {}}}'])
def test_an_answer_of_thousands_of_digits(form):
    digits = "1" * 4400
    text = form.format(digits)
    assert final_answer(text) and as_number(digits) is None
    final_answer(text, cut_off=True), answer_span(text)
    for reference in ("12", "1.5", "B", "Rome", "2 hours", "3:45", "May 6, 2021"):
        assert not grade(text, reference).correct
    assert grade(text, digits).correct and grade(text, 10**4400 // 9).correct
    assert not same_answer(digits, "1.5") and same_answer(digits, f"0{digits}")
    assert grade("It is one" + " hundred" * 2500, 100).correct is False


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The largest planet is Saturn, which is a gas giant.", "Saturn"),
        ("The author is Dickens. He is a writer who lived in London.", "Dickens"),
        ("It is Rome because the Pope is there.", "Rome"),
        ("Lyon is too small. It is Paris.", "Paris"),
        ("The capital is Lyon. Hope that helps!", "Lyon"),
        ("Canberra. Let me know if you need more.", "Canberra"),
        ("He is a playwright.", "a playwright"),
    ],
)
def test_more_words_about_an_answer_are_not_the_answer(text, answer):
    assert grade(text, "Jupiter") == Grade(answer, False)
