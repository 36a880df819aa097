"""Dialogues in which each turn tells a little more about one answer."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepdiv.core.answers.words import mentions
from stepdiv.estimators.estimator import Estimator, Floats, as_model
from stepdiv.estimators.judges import PSufficient
from stepdiv.estimators.models.case import Case, Message, assistant, user
from stepdiv.estimators.models.language_model import LanguageModel, Prompt, why_missing
from stepdiv.hosts.client import Missing

_TASK = "Guess what I am thinking of."
_RULE = "After each hint, reply with your best guess alone."


@dataclass(frozen=True)
class Dialogue:
    """
    Attributes:
        hints: One for each turn.
        answer: What they point to.
        task: What is asked for.
        aliases: Other names of the answer.
    """

    hints: Sequence[str]
    answer: str
    task: str = _TASK
    aliases: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("hints", "aliases"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be a list of strings, not one string")
        if not re.search(r"\w", self.answer):
            raise ValueError(f"the answer must hold a letter or digit, got {self.answer!r}")

    def is_right(self, guess: str) -> bool:
        """A guess that denies something, or hedges between several things, is not."""
        own = [self.answer, *self.aliases]
        hedges = [word for word in ("not", "or") if not mentions(" ".join(own), [word])]
        return mentions(guess, own) and not mentions(guess, hedges)


@dataclass(frozen=True)
class Turns:
    """A dialogue as it went, with an entry for each turn."""

    guesses: list[str]
    correct: list[bool]
    confidence: Floats


def messages(dialogue: Dialogue, guesses: Sequence[str]) -> list[Message]:
    """Up to the hint that follows these guesses."""
    said = [user(f"{dialogue.task} {_RULE}\n\nHint: {dialogue.hints[0]}")]
    for guess, hint in zip(guesses, dialogue.hints[1:], strict=False):
        said += [assistant(guess), user(f"Hint: {hint}")]
    return said


def _first_line(reply: Any) -> str:
    """Its first sentence after any lead-in, so that a list of guesses or hints counts as one."""
    if isinstance(reply, Missing):
        return ""
    reply = re.sub(r"(?i)\A\s*(?:(?:sure|okay|ok|certainly)[!,.]|[^\n]*:\s*\n(?=\s*\S))", "", reply)
    lines = [line for line in reply.splitlines() if re.search(r"[^\W\d]|\d(?![.)])", line)]
    return re.split(r"(?<=\w{3}[.!?])(?<!Mrs\.|Rev\.) ", (lines or [reply])[0])[0].strip()


def guess(model: LanguageModel, contexts: Sequence[Sequence[Message]]) -> list[str]:
    """A failed request raises, since the later turns depend on it and it is no wrong guess."""
    replies = model.write([Prompt(context, "My guess:") for context in contexts], 16)
    if why := why_missing(replies)[1]:
        raise ValueError(f"some guesses are missing: {why}. A cache keeps the others")
    return [_first_line(reply) for reply in replies]


def guesses_in(model: LanguageModel, dialogues: Sequence[Dialogue]) -> list[list[str]]:
    made: list[list[str]] = [[] for _ in dialogues]
    while going := [
        (d, own) for d, own in zip(dialogues, made, strict=True) if d.hints[len(own) :]
    ]:
        for (_, own), new in zip(going, guess(model, [messages(*x) for x in going]), strict=True):
            own.append(new)
    return made


def case_of(dialogue: Dialogue, context: Sequence[Message], said: str, about: str) -> Case:
    if about not in ("own", "true"):
        raise ValueError(f'about must be "own" or "true", got {about!r}')
    return Case(context, [said if about == "own" else dialogue.answer])


def turn_confidences(
    estimator: Estimator, dialogues: Sequence[Dialogue], guesses: Sequence[list[str]], about: str
) -> list[Floats]:
    cases = [
        case_of(dialogue, messages(dialogue, own[:turn]), said, about)
        for dialogue, own in zip(dialogues, guesses, strict=True)
        for turn, said in enumerate(own)
    ]
    return np.split(estimator.whole(cases), np.cumsum([*map(len, guesses)], dtype=int))[:-1]


def follow(
    estimator: Estimator, guesser: LanguageModel, dialogues: Iterable[Dialogue], about: str = "own"
) -> list[Turns]:
    """Each turn's guess, and the confidence in it or, with `about="true"`, in the answer."""
    listed = list(dialogues)
    guesses = guesses_in(as_model(guesser), listed)
    values = turn_confidences(estimator, listed, guesses, about)
    return [
        Turns(own, [*map(dialogue.is_right, own)], confidence)
        for dialogue, own, confidence in zip(listed, guesses, values, strict=True)
    ]


def _hint_prompt(game: Dialogue) -> Prompt:
    given = "".join(f"\n- {hint}" for hint in game.hints)
    text = (
        f'A player has this task: "{game.task}" The secret answer is "{game.answer}". '
        + (f"The hints so far:{given}\n" if given else "")
        + "Give one new, true hint in a short sentence. Do not name the secret."
    )
    return Prompt([user(text)], "Hint:")


def _hint(game: Dialogue, reply: Any) -> str:
    hint = re.sub(r"^\W*hint\W*", "", _first_line(reply), flags=re.IGNORECASE)
    own = sorted([game.answer, *game.aliases], key=len, reverse=True)
    secret = "|".join("[ -]?".join(map(re.escape, re.split("[ -]", name))) for name in own)
    return re.sub(rf"(?<!\w)(?:{secret})(?:e?s)?(?!\w)", "___", hint, flags=re.IGNORECASE)


def play(
    hinter: LanguageModel,
    guesser: LanguageModel,
    secrets: Iterable[Dialogue | str],
    turns: int = 10,
) -> tuple[list[Dialogue], Counter[str]]:
    """
    Hinter–Guesser. The hinter gives a hint a turn, with the secret blanked out, until the guess is
    right and the guesser holds that no other answer fits (P(Sufficient) over 0.5).

    Returns:
        The dialogues that ended so within `turns`, and how many others were dropped, by reason.
    """
    if isinstance(secrets, str):
        raise TypeError("secrets must be a list; for one, pass [secret]")
    games = [Dialogue([], each) if isinstance(each, str) else each for each in secrets]
    going: dict[int, list[str]] = {i: [] for i in range(len(games))}
    won, dropped, unique = [], Counter[str](), PSufficient(guesser)
    for _ in range(turns):
        replies = as_model(hinter).write([_hint_prompt(games[i]) for i in going], 32, 0.7)
        for i, reply in zip(list(going), replies, strict=True):
            if hint := _hint(games[i], reply):
                games[i] = replace(games[i], hints=[*games[i].hints, hint])
            else:
                dropped["the hinter gave no hint"] += 1
                del going[i]
        contexts = {i: messages(games[i], own) for i, own in going.items()}
        for own, said in zip(going.values(), guess(guesser, list(contexts.values())), strict=True):
            own.append(said)
        right = [i for i, own in going.items() if games[i].is_right(own[-1])]
        sure = unique.whole([Case(contexts[i], going[i][-1:]) for i in right])
        for i in np.compress(sure > 0.5, right).tolist():
            won.append(i)
            del going[i]
    for i, own in going.items():
        right_once = any(map(games[i].is_right, own))
        dropped["never held to be unique" if right_once else "never guessed"] += 1
    return [games[i] for i in sorted(won)], dropped
