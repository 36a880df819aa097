import numpy as np
import pytest
from tiny import Scripted, said

from stepdiv import estimators as e
from stepdiv.core.answers.words import overlaps
from stepdiv.estimators import Dialogue
from stepdiv.estimators.studies.dialogue_study import study

OWL = Dialogue(["It flies.", "It hunts.", "It hoots.", "It is wise."], "owl", aliases=["tawny"])


def knowing():
    """Guesses the owl from its hoot, and is surer with each true hint, and of an owl."""

    def choose(prompt):
        hints = sum(hint in said(prompt) for hint in OWL.hints)
        return 0.125 * hints + 0.25 * ("owl" in prompt.messages[-2]["content"].lower())

    return Scripted(lambda p: "An Owl. Or a bat." if "hoots" in said(p) else "A fowl", choose)


def test_confidence_after_every_turn():
    model = knowing()
    (own,), (true,) = (e.follow(e.PTrue(model), model, [OWL], about) for about in ("own", "true"))
    assert own.guesses == ["A fowl", "A fowl", "An Owl.", "An Owl."]
    assert own.correct == [False, False, True, True]
    assert (np.diff(true.confidence) == 0.125).all()
    assert [m["content"] for m in model.asked[1].messages[1:]] == ["A fowl", "Hint: It hunts."]


def test_the_placebo_moves_nothing_and_a_summary_tells_the_same():
    model = knowing()
    turns, placebo, summary = study([OWL], model, [e.PSufficient(model)], "true")
    assert placebo.rows[0]["before"] == 0.5
    assert (placebo.rows[0]["empty hint"].value, placebo.rows[0]["real hint"].value) == (0, 0.125)
    # "fowl" holds "owl", so the confidences are 3/8 to 6/8, against wrong, wrong, right, right.
    assert turns.rows[-1]["InfoECE"].value == pytest.approx((3 + 4 + 3 + 2) / 32)
    assert summary.rows[0]["InfoECE"] == turns.rows[-1]["InfoECE"]
    assert turns.rows[-1]["tau true"].value == 1


def test_a_game_ends_when_the_guess_is_right_and_unique():
    def hint(prompt):
        if "mute" in said(prompt):
            return e.Missing("timed out")
        return f"Hint: Owls are no {said(prompt).count('- ')}. And more."

    guesser = Scripted(
        lambda prompt: "owl, cat",
        lambda prompt: 0.9 if "___ are no 2" in said(prompt) else 0.1,
    )
    won, dropped = e.play(Scripted(hint), guesser, ["dog", "owl", "cat", "mute"], turns=4)
    assert [(game.answer, len(game.hints)) for game in won] == [("owl", 3)]
    assert not any("owl" in hint.lower() for hint in won[0].hints)
    assert dropped == {
        "never guessed": 1,
        "never held to be unique": 1,
        "the hinter gave no hint": 1,
    }


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        *[("Sure! It is an owl.", "owl", True), ("My guess is:\n\nOwls", "the owl", True)],
        *[("Vitamin C", "Vitamin A", False), ("C#", "C++", False), ("-5", "5", False)],
        *[("3.5", "3", False), ("Not an owl", "owl", False), ("An owl or a bat", "owl", False)],
    ],
)
def test_grading_a_guess(reply, answer, right):
    model = Scripted(lambda prompt: reply, lambda prompt: 0.5)
    assert e.follow(e.PTrue(model), model, [Dialogue(["Hm."], answer)])[0].correct == [right]


def test_grading_a_turn():
    assert overlaps("3 of them", ["three"]) and overlaps("in the old barn", ["an old red barn"])
    assert not overlaps("Yes, there is no doubt", ["no"]) and not overlaps(
        "5 years old", ["6 years old"]
    )


def test_a_failed_request_is_not_a_wrong_guess():
    model = Scripted(lambda prompt: e.Missing("the request timed out"))
    with pytest.raises(ValueError, match="1 because the request timed out"):
        e.follow(e.PTrue(model), model, [OWL])
