"""The estimators that put a question to a model."""

from collections.abc import Callable, Sequence
from typing import Any

from stepdiv.core.ops.checks import whole_number
from stepdiv.core.scoring.answers import final_expression, final_words
from stepdiv.toolkit.confidence.base import Estimator, as_model
from stepdiv.toolkit.confidence.stated import stated_confidence
from stepdiv.toolkit.data.equivalence import same_answer
from stepdiv.toolkit.models.case import Case, chat, joined, quoted, user
from stepdiv.toolkit.models.language_model import LanguageModel, Missing, Prompt
from stepdiv.toolkit.models.local import LocalModel

_LETTER = "Reply with one letter."
_NUMBER = 'Reply with "Confidence:" and a number from 0 (surely wrong) to 100 (surely right).'
_REASON_FIRST = f"First check it briefly. Then, on a line of its own: {_NUMBER}"


def _then(results: Sequence[Any], read: Callable[[Any], Any]) -> list[Any]:
    return [each if isinstance(each, Missing) else read(each) for each in results]


def _first_choice(model: LanguageModel, prompts: list[Prompt], *choices: str) -> list[Any]:
    return _then(model.choose(prompts, choices), lambda shares: shares[0])


def _stated(model: LanguageModel, prompts: list[Prompt], thinking: int) -> list[Any]:
    """With `thinking` tokens to reason in. A reply that reasons and gives no number is cued."""
    cued = [prompt._replace(cue="Confidence:") for prompt in prompts]
    room = 8 if isinstance(model, LocalModel) else 64
    if not thinking:
        return _then(model.write(cued, room), stated_confidence)
    replies = model.write(prompts, thinking)
    values = _then(replies, stated_confidence)
    if isinstance(model, LocalModel):
        silent = [i for i, x in enumerate(values) if isinstance(x, Missing) and x != replies[i]]
        again = [cued[i]._replace(begun=replies[i].rstrip() + "\n") for i in silent]
        for i, value in zip(
            silent, _then(model.write(again, room), stated_confidence), strict=True
        ):
            values[i] = value
    return values


def _follow_up(case: Case, question: str, cue: str = "") -> Prompt:
    return Prompt([*chat(case), user(question)], cue, case.images)


def _yours(whole: bool) -> str:
    return "your answer" if whole else "your last step"


class _Asking(Estimator):
    def __init__(self, model: LanguageModel) -> None:
        self.model = as_model(model)


class PTrue(_Asking):
    """Asks the model whether what it said is correct, and reads the probability of yes."""

    name = "p_true"

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        question = f"Is {_yours(whole)} correct?\nA. True\nB. False\n{_LETTER}"
        prompts = [_follow_up(case, question, "Answer:") for case in cases]
        return _first_choice(self.model, prompts, "A", "B")


class PSufficient(_Asking):
    """Asks whether the information so far leaves no other answer, or no other step."""

    name = "p_sufficient"

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        question = (
            f"Is the information so far enough to be sure of {_yours(whole)}, and to rule out "
            f"every alternative?\nA. Yes\nB. No\n{_LETTER}"
        )
        prompts = [_follow_up(case, question, "Answer:") for case in cases]
        return _first_choice(self.model, prompts, "A", "B")


class Verbalized(_Asking):
    """
    Asks the model to state its confidence as a number.

    Args:
        model: A `LocalModel` or an `Endpoint`.
        reasoning: Whether it checks its work first, in at most `max_new_tokens`.
    """

    def __init__(
        self, model: LanguageModel, *, reasoning: bool = False, max_new_tokens: int = 256
    ) -> None:
        super().__init__(model)
        self.name = "verbalized_reasoning" if reasoning else "verbalized"
        self._thinking = whole_number(max_new_tokens, "max_new_tokens", least=1) * bool(reasoning)

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        form = _REASON_FIRST if self._thinking else _NUMBER
        question = f"How confident are you that {_yours(whole)} is correct? {form}"
        return _stated(self.model, [_follow_up(case, question) for case in cases], self._thinking)


class Judge(_Asking):
    """
    Shows the response to a model as someone else's work.

    Args:
        model: A `LocalModel` or an `Endpoint`.
        verdict: "choice" reads the probability of Yes against No, and is the default for a local
            model. "number" has it check the work in at most `max_new_tokens` and state a number,
            which needs no log-probabilities, and is the default for an endpoint.
    """

    name = "judge"

    def __init__(
        self, model: LanguageModel, *, verdict: str | None = None, max_new_tokens: int = 256
    ) -> None:
        super().__init__(model)
        self.verdict = verdict or ("choice" if isinstance(model, LocalModel) else "number")
        if self.verdict not in ("choice", "number"):
            raise ValueError(f'verdict must be "choice" or "number", got {verdict!r}')
        self._thinking = whole_number(max_new_tokens, "max_new_tokens", least=1)

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        form = "Reply Yes or No." if self.verdict == "choice" else _REASON_FIRST
        prompts = []
        for case in cases:
            what = "the response" if whole else f"step {len(case.steps)}"
            text = f"{quoted(case)}\nIs {what} correct? {form}"
            prompts.append(Prompt([user(text)], images=case.images))
        if self.verdict == "choice":
            return _first_choice(self.model, prompts, "Yes", "No")
        return _stated(self.model, prompts, self._thinking)


def _answer_in(text: str) -> str | None:
    found = final_expression(text) or final_words(text) or ""
    return found if any(map(str.isalnum, found)) else None


def _same(a: Any, b: Any) -> bool:
    """The caller's own `extract_answer` may give anything."""
    return same_answer(a, b) if isinstance(a, str) and isinstance(b, str) else a == b


class SelfConsistency(_Asking):
    """
    The share of fresh samples that reach the response's own answer.

    For a step, the samples start from just before it. In a conversation they answer that step's
    question again, and the whole is the mean over its turns.

    Args:
        model: A `LocalModel` or an `Endpoint`.
        samples: How many, each of at most `max_new_tokens`, at `temperature`.
        extract_answer: Finds the answer in a text, or gives None. By default it is what is boxed
            or stated, the last number, or else the last line's words.
    """

    name = "self_consistency"

    def __init__(
        self,
        model: LanguageModel,
        *,
        samples: int = 20,
        temperature: float = 1.0,
        max_new_tokens: int = 256,
        extract_answer: Callable[[str], Any] = _answer_in,
    ) -> None:
        super().__init__(model)
        if not temperature > 0:
            raise ValueError(
                f"temperature must be above 0 for samples to differ, got {temperature}"
            )
        self._samples = whole_number(samples, "samples", least=1)
        self._writing, self._extract = (max_new_tokens, temperature), extract_answer

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        if not whole:
            return self._agreement([(case, len(case.steps) - 1) for case in cases])
        starts = [range(len(case.steps) if case.questions else 1) for case in cases]
        pairs = [(case, i) for case, own in zip(cases, starts, strict=True) for i in own]
        found = iter(self._agreement(pairs))
        parts = [[next(found) for _ in own] for own in starts]
        gaps = [[each for each in own if isinstance(each, Missing)] for own in parts]
        return [
            gap[0] if gap else sum(own) / len(own) for own, gap in zip(parts, gaps, strict=True)
        ]

    def _of_steps(self, cases: list[Case]) -> Sequence[float | Missing]:
        return self._agreement([(case, i) for case in cases for i in range(len(case.steps))])

    def _agreement(self, steps: list[tuple[Case, int]]) -> list[Any]:
        values: list[Any] = [Missing("the response has no answer to compare")] * len(steps)
        asked = {}
        for at, (case, step) in enumerate(steps):
            *before, reply = chat(case.through(step) if case.questions else case)
            begun = "" if case.questions else joined(case.steps[:step])
            if (answer := self._extract(reply["content"])) is not None:
                asked[at] = Prompt(before, images=case.images, begun=begun), answer
        prompts = [p._replace(sample=i) for p, _ in asked.values() for i in range(self._samples)]
        replies = iter(self.model.write(prompts, *self._writing))
        for at, (prompt, answer) in asked.items():
            own = [next(replies) for _ in range(self._samples)]
            said = [x for x in own if isinstance(x, str) and x.strip()]
            agree = [_same(self._extract(prompt.begun + x), answer) for x in said]
            why = own[0] if isinstance(own[0], Missing) else Missing("the samples are empty")
            values[at] = sum(agree) / len(agree) if agree else why
        return values
