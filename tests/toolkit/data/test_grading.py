import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from solutions import solutions

import stepdiv
from stepdiv.core.scoring import answers, as_number
from stepdiv.toolkit.data.equivalence import same_answer
from stepdiv.toolkit.data.grading import Grader, reference_from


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
        ("1.5", "The answer is 1 1/2 cups.", True),
        ("1", "The answer is 1 1/2 cups.", False),
        ("2500000", "The answer is 2.5 million.", True),
        ("3:45 PM", "The answer is 3:45 PM.", True),
        ("Apollo 11", "The answer is Apollo 11.", True),
        ("J. K. Rowling", "The answer is J. K. Rowling. She wrote it.", True),
        ("St. Louis", "The answer is St. Louis.", True),
        ("–5", "It falls to -5.", True),
        ("½", "The answer is 0.5", True),
        ("?", "4", None),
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
        ("Jos\xe9", "The answer is Jose\u0301.", True),
        ("दिल्ली", "The answer is दिल्ली.", True),
        ("दिल", "The answer is दाल.", False),
        ("是", "\\boxed{是}", True),
        ("-5", "所以答案是-5。", True),
        ("１８", "18", True),
        ("₹1,800", "It costs ₹1800.", True),
        ("-5", "It falls to -€5.", True),
        ("1500000", "It is 1.5e+06", True),
        ("0.5", "It is 1e999", False),
        ("2024-03-04", "The answer is 2024-03-04.", True),
        ("2024-03-04", "The answer is 2024-04-03.", False),
        ("18 dollars", "The answer is $18.", True),
        ("6", "\\boxed{6 months}", True),
        ("2", "\\boxed{2 million}", False),
        ("3 fifths", "3", False),
        ("x+1", "The answer is x+1\r\nDone", True),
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


PIECES = [
    *("\\boxed{", "{", "}", "\\frac", "\\", "\\(", "\\)", "$", "####", "The answer is ", "A:", "="),
    *("<think>", "</think>", "\n", "\r", " ", ".", ",", "-", "−", "/", "e", "%", "**", "(", ")"),
    *("0", "1", "000", "999", "²", "٣", "A", "B", "I", "é", "字", "\0", "\ud83d"),
]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)
WORDINGS = ["\\boxed{{{}}}", "The answer is {}.", "**Answer:** {}", "#### {}"]


@given(noise)
def test_any_text_gives_an_answer_or_none(text):
    for grader in (Grader("B", tuple("ABCD")), Grader("Paris"), Grader("0.5")):
        answer = grader.extract(text)
        assert answer is None or answer.strip()
        assert grader.extract(f"<think>{text.replace('think>', '')}") is None
    assert Grader("B", tuple("ABCD")).extract(text) in (None, *"ABCD")
    assert as_number(text) is None or any(map(str.isdecimal, text))


@given(noise, st.sampled_from(WORDINGS), st.fractions(-(10**6), 10**6, max_denominator=100))
def test_a_stated_number_wins_over_what_came_before(before, wording, value):
    before = before.replace("think>", "").replace("boxed", "")
    grader = Grader(str(value))
    answer = grader.extract(f"{before}\n{wording.format(value)}")
    assert as_number(answer) == value and grader.is_right(answer)
    assert not Grader(str(value + Fraction(1, 100) + abs(value) / 1000)).is_right(answer)


@given(noise, st.sampled_from(WORDINGS), st.sampled_from("ABCD"))
def test_thinking_never_changes_the_answer(thinking, wording, letter):
    text = f"<think>{thinking}</think>{wording.format(letter)}"
    assert answers.final_option(text, "ABCD") == answers.final_words(text) == letter


@given(st.decimals(-(10**12), 10**12, places=3), st.sampled_from(["{}", "{:,}", "${:,}", "{:E}"]))
def test_a_reference_keeps_its_value_however_written(value, form):
    assert as_number(reference_from(form.format(value))) == Fraction(value)


@pytest.mark.parametrize("loop", ["answer: ", "\n", "$", "\\(", "\\boxed{", "1,", " *"])
def test_a_response_that_loops(loop):
    text = "The answer is " + loop * 30_000 + "\nThe answer is 7"
    assert answers.final_expression(text) == answers.final_words(text) == "7"
    assert answers.final_option(text, "ABCD") is None


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("1,000", "1000.0", True),
        ("\\frac{1}{2}", "0.5", True),
        ("18 dollars", "$18", True),
        ("An owl.", "owl", True),
        ("\\frac{\\sqrt{3}}{2}", "\\sqrt{3}/2", True),
        ("b", "B", True),
        ("A", "B", False),
        ("1 2", "12", False),
        ("xy", "-xy", False),
        ("xy", "\\sqrt{xy}", False),
        ("vitamin A deficiency", "vitamin deficiency", False),
        ("दिल", "दाल", False),
    ],
)
def test_a_vote_has_the_graders_rule_in_either_order(a, b, same):
    assert same_answer(a, b) is same_answer(b, a) is same
    assert (Grader(a).is_right(b) and Grader(b).is_right(a)) is same
    samples = [replace(solutions(1)[0], answer=x) for x in (a, b)]
    assert len(stepdiv.vote(samples).shares) == 2 - same


def test_formulas_are_compared_on_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert [*pool.map(Grader("2x+2").is_right, ["2(x+1)", "2x"])] == [True, False]


def test_without_math_verify_a_formula_is_not_guessed_at(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert Grader("x + 1").is_right("x+1")
    with pytest.warns(UserWarning, match=r"only as text.*\[math\]"):
        assert Grader("x+1").is_right("1+x") is None
