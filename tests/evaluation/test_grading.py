import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepdiv.evaluation.grading import Grader, reference_from


@pytest.mark.parametrize(
    ("reference", "text", "right"),
    [
        ("18", "9 * 2 = 18. She makes $18.", True),
        ("So 9*2=18\n#### 1,018", "It is 1018.0", True),
        ("$18", "The answer is 18 dollars, after 3 days.", True),
        (5.0, "Answer: 2 + 3 = 5", True),
        ("080", "\\boxed{80}", True),
        ("5", "10-5", True),
        ("-5", "It falls to -$5.", True),
        ("5", "It falls to -5.", False),
        ("5", "\\boxed{5\\sqrt{2}}", False),
        ("5", "\\boxed{\\frac{10}{2}}", True),
        ("1000000", "1,000,001", False),
        ("0.75", "about 3/4", True),
        ("5E+02", "500", True),
        ("n/a", "5", None),
        (1e-7, "0.0000001", True),
        ("7", "<think>7</think>I give up.", False),
        ("\\frac{1}{2}", "so \\boxed{0.5}", True),
        ("\\left( 3, \\frac{\\pi}{2} \\right)", "\\boxed{(3, \\pi/2)}", True),
        ("\\frac{\\sqrt{3}}{2}", "The answer is $\\sqrt{3}/2$.", True),
        ("x^2+1", "\\boxed{x^2-1}", False),
        ("90^\\circ", "It is 90 degrees.", True),
        ("Paris", "France's capital.\nThe answer is **Paris**.", True),
        ("Paris", "The answer is not Paris.", False),
        ("3", "", False),
        ("18", "The answer is 18, since 16 - 7 = 9.", True),
        ("9", "The answer is 18. Check: 18 / 2 = 9.", False),
        ("18", "**Final Answer:**\n18 dollars for 9 eggs", True),
        ("18", "<think>The answer is 18, but wait", False),
        ("x+1", "The answer is $x+1$", True),
        ("(1, 2)", "The answer is (1, 2).", True),
        ("5", "The answer is $5, up from $3.", True),
        ("5", "The answer is 5 m.", True),
        ("2", "The answer is 2^10", False),
        ("0.75", "So we get $\\frac{3}{4}$.", True),
        ("2.5", "The answer is 2 1/2", True),
        ("1000", "The answer is 1\\,000", True),
        ("0.001", "It is 1e-3", True),
        ("-xy", "\\boxed{xy}", False),
        ("Paris, France", "The answer is Paris, France. It is big.", True),
        ("yes", "The answer is yes, because.", True),
    ],
)
def test_numbers_formulas_and_words(reference, text, right):
    grader = Grader(reference_from(reference))
    assert grader.is_right(grader.extract(text)) is right


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("A patient like this needs rest. The answer is C.", "C"),
        ("**Answer:** (B) Tell the attending", "B"),
        ("The answer is A because it is safest.", "A"),
        ("\\boxed{\\text{D}}", "D"),
        ("B. Tell the attending", "B"),
        ("I would pick option C here.", "C"),
        ("A. is wrong\nB. is wrong too", None),
        ("A. no\nB. yes\nThe correct answer is:\n\nB. Vitamin D", "B"),
        ("A doctor should decide.", None),
    ],
)
def test_option_letters(text, letter):
    assert Grader("A", tuple("ABCD")).extract(text) == letter


@given(
    st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}", "{}.0", "${:,}", "\\boxed{{{}}}"])
)
def test_any_whole_number_however_written(value, form):
    grader = Grader(str(value))
    assert grader.is_right(grader.extract(f"From 3 and 4 we get {form.format(value)}."))
    assert not grader.is_right(grader.extract(f"We get {form.format(value + 1)}."))
