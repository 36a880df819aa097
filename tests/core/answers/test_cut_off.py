import pytest

from stepdiv import Grade, grade
from stepdiv.core.answers import final_answer
from stepdiv.core.answers.grading import Grader


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("She starts with 12 and then", None),
        ("She starts with 12. Then she", None),
        ("The answer is 12", None),
        ("The answer is 12,", None),
        ("The answer is 12 or", None),
        ("So \\boxed{12", None),
        ("<answer>12", None),
        ('{"answer": 12', None),
        ('{"answer": "12', None),
        ("#### 12", None),
        ("Answer: She starts with 12 apples. Then", None),
        ("Answer:\n12. Count the", None),
        ("<think>The answer is 12. But", None),
        ("The answer is 12.", "12"),
        ("The answer is **12**. To check, 3 + 4", "12"),
        ("The answer is 12, because 3 times", "12"),
        ("The answer is 12. The answer is 12. The answer is 1", "12"),
        ("So \\boxed{12}", "12"),
        ("So \\boxed{12}. Or is it \\boxed{1", "12"),
        ("<answer>12</answer> and 3", "12"),
        ('{"answer": 12, "why": "3 tim', "12"),
        ("#### 12\nNow 5", "12"),
        ("Answer: 12 apples\nShe had 5", "12"),
    ],
)
def test_a_response_that_was_cut_off_must_state_its_answer_completely(text, answer):
    assert final_answer(text, cut_off=True) == answer
    assert grade(text, 12, cut_off=True) == Grade(answer, answer is not None)
    assert Grader("12").given(text, True, cut_off=True) == Grade(answer, True)
    assert grade(text, 12, grader=lambda *_: True, cut_off=True) == Grade(answer, bool(answer))


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [
        ("Option B treats the", "B", False),
        ("The answer is B. It treats the", "B", True),
        ("Paris is a large city, and", "Paris", False),
        ("The answer is Paris. It is", "Paris", True),
    ],
)
def test_letters_and_words_that_were_cut_off(text, reference, right):
    assert grade(text, reference, cut_off=True).correct is right
