import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from solutions import solutions

import stepdiv
from stepdiv import grade, same_answer
from stepdiv.core.answers import as_number, formulas
from stepdiv.core.answers import extraction as answers
from stepdiv.core.answers.grading import Grader, reference_from

METALS = ["iron", "tin", "copper", "gold"]
BY_LETTER = dict(zip("ABCD", METALS, strict=True))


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
        ("3 fifths", "3", None),
        ("x+1", "The answer is x+1\r\nDone", True),
        # Where the answer is.
        ("31", "#### Step 1: Sum\n24 + 7 = 31\n#### Step 2: Say it\nHe keeps 31 stamps.", True),
        ("31", "### Answer\nHe keeps 31 stamps.\n\n#### Check\nIt took 2 steps.", True),
        ("31", "The answer is 31.\n\nQuestion: Ann has 6 cups. How many?\nThe answer is 6.", True),
        ("31", "Q: How many first?\nA: 24\nQ: And then?\nA: 31", True),
        ("31", "Final Answer:\nAfter 4 weeks he has **31** stamps.", True),
        ("31", "Answer: After 4 weeks, he has 31 stamps.", True),
        ("31", "So he earns $31 in 4 days.", True),
        ("31", "<answer>31</answer>\nI went over it 3 times.", True),
        ("31", '{"steps": ["24 + 7"], "answer": 31, "confidence": 0.9}', True),
        ("31", "Answer:\n1. Count the albums.\n2. That gives 31.", True),
        ("31", "\\boxed{29}. No, I slipped. The final answer is 31.", True),
        ("31", "\\boxed{31}\nI hope that the answer is correct, after 2 tries.", True),
        ("31", "\\boxed{31}. If the answer is 29, the sum fails.", True),
        ("31", "The final answer is $\\boxed{31}$. I hope it is correct.", True),
        ("31", "The answer is thirty-one.", True),
        ("31", "[THINK]Perhaps \\boxed{29}.[/THINK]It is 31.", True),
        ("29", "<|channel>thought\nPerhaps \\boxed{29}.", False),
        ("31", "analysisPerhaps \\boxed{29}.assistantfinalIt is 31.", True),
        # No single answer.
        ("6", "The answer is 6 or 7.", False),
        ("7", "It is either 6 or 7 apples.", False),
        ("6", "The answer is 6-7.", False),
        ("6", "\\boxed{6} or \\boxed{7}", False),
        ("6", "The answer is $6$ or $7$.", False),
        ("4", "Answer: 4 blue cups and 6 red cups", False),
        ("14", "Answer: $x$ = 14", True),
        ("0.5", "The answer is 1/2 or 0.5.", True),
        ("120", "The answer is 120 minutes or 2 hours.", True),
        ("Paris", "The answer is Paris or Lyon.", False),
        # How numbers are written.
        ("4.25", "So it lasts $4\\frac{1}{4}$ days.", True),
        ("1.4375", "The bolt is 1 7/16 inches long.", True),
        ("36", "The surface comes to $36 \\text{ m}^2$.", True),
        ("36", "The surface is 36 m^2.", True),
        ("0.45", "The answer is 45%.", True),
        ("45%", "The answer is 0.45.", True),
        ("45", "\\boxed{45\\%}", True),
        ("45%", "The answer is 0.45%.", False),
        ("7.5", "Die Antwort lautet 7,5.", True),
        ("1250.5", "Das macht 1.250,50 Euro.", True),
        ("6200", "Il en reste 6 200 litres.", True),
        ("6200", "Die Antwort ist 6.200.", None),
        ("100000", "It costs ₹1,00,000.", True),
        ("300000000", "It is about 3 × 10^8 m/s.", True),
        ("-0.5", "So we get $-\\frac{1}{2}$.", True),
        ("8 (pears)", "He has 8 pears.", True),
        ("5:45", "The answer is 5:45.", True),
        ("6:40", "The answer is 3:20.", False),
        ("3:20 (p.m.)", "The bus comes at 15:20.", True),
        ("05/06/2021", "The answer is May 6, 2021.", True),
        ("05/06/2021", "The answer is 5 June 2021.", False),
        # Formulas.
        ("3x-y=0", "The answer is $3x - y = 0$.", True),
        ("0", "The answer is $3x - y = 0$.", False),
        ("y=2x+1", "\\boxed{y = 1 + 2x}", True),
        ("3, 7", "The roots are \\boxed{7} and \\boxed{3}.", True),
        ("3,7", "\\boxed{3, 7}", True),
        ("2", "The answer is 2 sqrt(7).", False),
        ("2\\sqrt{7}", "The answer is 2√7.", True),
        ("2\\sqrt{7}", "So the side is 2*sqrt(7).", True),
        ("\\frac{\\pi}{6}", "The answer is pi/6.", True),
        ("x^2+1", "The answer is x² + 1.", True),
        ("\\frac{1}{3^{60}}", "\\boxed{\\frac{1}{3^{61}}}", False),
        ("\\frac{1}{3^{60}}", "\\boxed{3^{-60}}", True),
        # Words and symbols.
        ("Rome", "The capital of Italy is Rome.", True),
        ("Rome", "Rome is the capital of Italy.", True),
        ("Rome", "The capital of Italy is Milan.", False),
        ("Rome", "The capital of Italy is not Rome.", False),
        ("Rome", "It is not Milan, but Rome.", True),
        ("Rome", "Many visit Rome. The capital is Milan.", None),
        ("Mary Shelley", "The answer is Shelley.", None),
        (["Los Angeles", "LA"], "The answer is LA.", True),
        (["Los Angeles", "LA"], "The answer is Reno.", False),
        ("no", "No, it cannot fly, as it has 2 short wings.", True),
        ("False", "So the statement is false.", True),
        ("> } ]", "So the answer is > } ].", True),
        ("> } ]", "So the answer is > ] }", False),
    ],
)
def test_numbers_formulas_and_words(reference, text, right):
    assert grade(text, reference).correct is right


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
        ("So \\boxed{x = 3}.\nAnswer: B", "B"),
        ("答案是D", "D"),
        ("Réponse : B", "B"),
        ("The answer is (d).", "D"),
        ("I would go with C.", "C"),
        ("The correct choice is C.", "C"),
        ("Option A is wrong. C is correct.", "C"),
        ('{"answer": "D"}', "D"),
        ("Answer: A given the above.", "A"),
        ("Answer: B, D", "B, D"),
        ("The answer is (B) or (C).", "B, C"),
        ("The answer is B. A is too slow.", "B"),
        ("The answer is copper.", "C"),
    ],
)
def test_option_letters(text, letter):
    assert grade(text, "B", METALS) == stepdiv.Grade(letter, letter == "B")


@given(
    st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}", "{}.0", "${:,}", "\\boxed{{{}}}"])
)
def test_any_whole_number_however_written(value, form):
    assert grade(f"From 3 and 4 we get {form.format(value)}.", value).correct
    assert grade(f"We get {form.format(value + 1)}.", value).correct is False


PIECES = [
    *("\\boxed{", "{", "}", "\\frac", "\\", "\\(", "\\)", "$", "####", "The answer is ", "A:", "="),
    *("<think>", "</think>", "\n", "\r", " ", ".", ",", "-", "−", "/", "e", "%", "**", "(", ")"),
    *("0", "1", "000", "999", "²", "٣", "A", "B", "I", "é", "字", "\0", "\ud83d"),
]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)
WORDINGS = ["\\boxed{{{}}}", "The answer is {}.", "**Answer:** {}", "#### {}"]


@given(noise)
def test_any_text_gives_an_answer_or_none(text):
    for grader in (Grader("B", BY_LETTER), Grader("Paris"), Grader(None), Grader("] )")):
        answer = grader.extract(text)
        assert answer is None or answer.strip()
        assert grader.extract(f"<think>{text.replace('think>', '')}") is None
    assert set((Grader("B", BY_LETTER).extract(text) or "A").split(", ")) <= set("ABCD")
    assert as_number(text) is None or any(map(str.isdecimal, text))


@given(noise, st.sampled_from(WORDINGS), st.fractions(-(10**6), 10**6, max_denominator=100))
def test_a_stated_number_wins_over_what_came_before(before, wording, value):
    before = before.replace("think>", "").replace("boxed", "")
    text = f"{before}\n{wording.format(value)}"
    assert as_number(grade(text, value).answer) == value and grade(text, value).correct
    assert not grade(text, value + Fraction(1, 100) + abs(value) / 1000).correct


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
        ("\\text{B}", "(B)", True),
        ("\\dfrac{\\sqrt3}{2}", "\\frac{\\sqrt{3}}{2}", True),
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
    assert all(grade(f"\\boxed{{{x}}}", y).correct for x, y in ((a, b), (b, a))) is same
    samples = [replace(solutions(1)[0], answer=x) for x in (a, b)]
    assert len(stepdiv.vote(samples).shares) == 2 - same


def test_formulas_are_compared_on_any_thread_and_never_for_ever(monkeypatch):
    monkeypatch.setattr(formulas, "SECONDS", 2.0)
    answers = ["2(x+1)", "9^{9^{9^9}}", "2x"]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda answer: grade(f"\\boxed{{{answer}}}", "2x+2").correct, answers)
    assert [*found] == [True, None, False]


def test_without_math_verify_a_formula_is_not_guessed_at(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert grade("\\boxed{x+1}", "x + 1").correct
    with pytest.warns(UserWarning, match=r"only as text.*\[math\]"):
        assert grade("\\boxed{1+x}", "x+1").correct is None


def test_a_grader_of_your_own_sees_only_what_follows_the_thinking():
    def longer(text, reference):
        return len(text) > reference["least"]

    assert grade("<think>a long while</think>4", {"least": 2}, grader=longer) == stepdiv.Grade(
        "4", False
    )
    assert grade("It is 4.", {"least": 2}, grader=longer).correct
    with pytest.raises(TypeError, match=r"must return True.*0\.5"):
        grade("4", 4, grader=lambda text, reference: 0.5)
