"""Black-box estimators that ask a model for a verdict, on its own work or as a judge."""

from collections.abc import Sequence
from typing import Any

from stepdiv.core.ops import whole_number
from stepdiv.estimators.estimator import Estimator, as_model
from stepdiv.estimators.models.case import Case, chat, quoted, user
from stepdiv.estimators.models.endpoint import Endpoint
from stepdiv.estimators.models.language_model import LanguageModel, Prompt, map_results
from stepdiv.estimators.models.local import LocalModel
from stepdiv.estimators.verbalized import UNREADABLE, parse_confidence
from stepdiv.hosts.client import Missing

_NUMBER = 'Reply with "Confidence:" and a number from 0 (surely wrong) to 100 (surely right).'
_REASON_FIRST = f"First check it briefly. Then, on a line of its own: {_NUMBER}"


def _first_choice(model: LanguageModel, prompts: list[Prompt], *choices: str) -> list[Any]:
    return map_results(lambda shares: shares[0], model.choose(prompts, choices))


def _verbalized(model: LanguageModel, prompts: list[Prompt], reasoning_tokens: int) -> list[Any]:
    """A reply that reasons and gives no number is cued."""
    cued = [prompt._replace(cue="Confidence:") for prompt in prompts]
    if isinstance(model, Endpoint):
        replies = model.write_whole(prompts if reasoning_tokens else cued, reasoning_tokens or 64)
        return map_results(parse_confidence, replies)
    room = 8 if isinstance(model, LocalModel) else 64
    if not reasoning_tokens:
        return map_results(parse_confidence, model.write(cued, room))
    replies = model.write(prompts, reasoning_tokens)
    values = map_results(parse_confidence, replies)
    if isinstance(model, LocalModel):
        silent = [i for i, x in enumerate(values) if x is UNREADABLE]
        again = [cued[i]._replace(prefill=replies[i].rstrip() + "\n") for i in silent]
        for i, reply in zip(silent, model.write(again, room), strict=True):
            values[i] = reply if isinstance(reply, Missing) else parse_confidence(reply)
    return values


def _follow_up(case: Case, whole: bool, question: str, cue: str = "") -> Prompt:
    """The model is asked about its own reply, which `question` refers to as {}."""
    asked = question.format("your answer" if whole else "your last step")
    return Prompt([*chat(case), user(asked)], cue, case.images)


class _SelfEvaluation(Estimator):
    _question: str

    def __init__(self, model: LanguageModel) -> None:
        self.model = as_model(model)

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        question = f"{self._question}\nReply with one letter."
        prompts = [_follow_up(case, whole, question, "Answer:") for case in cases]
        return _first_choice(self.model, prompts, "A", "B")


class PTrue(_SelfEvaluation):
    """Asks the model whether what it said is correct, and reads the probability of yes."""

    name = "p_true"
    _question = "Is {} correct?\nA. True\nB. False"


class PSufficient(_SelfEvaluation):
    """Asks whether the information so far leaves no other answer, or no other step."""

    name = "p_sufficient"
    _question = (
        "Is the information so far enough to be sure of {}, and to rule out every alternative?\n"
        "A. Yes\nB. No"
    )


class Verbalized(Estimator):
    """
    Asks the model to state its confidence as a number.

    The number is on a scale of 100, unless it is a decimal up to 1.0 or names its scale. A bare 1,
    a range, or a reply that an endpoint cut off before it had answered gives a missing value.

    Args:
        model: A `LocalModel` or an `Endpoint`.
        reasoning: Whether it checks its work first, in at most `max_new_tokens`.
    """

    def __init__(
        self, model: LanguageModel, *, reasoning: bool = False, max_new_tokens: int = 256
    ) -> None:
        self.model = as_model(model)
        self.name = "verbalized_reasoning" if reasoning else "verbalized"
        self._reasoning_tokens = whole_number(max_new_tokens, "max_new_tokens", least=1) * bool(
            reasoning
        )

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        form = _REASON_FIRST if self._reasoning_tokens else _NUMBER
        question = "How confident are you that {} is correct? " + form
        prompts = [_follow_up(case, whole, question) for case in cases]
        return _verbalized(self.model, prompts, self._reasoning_tokens)


class Judge(Estimator):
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
        self.model = as_model(model)
        self.verdict = verdict or ("choice" if isinstance(model, LocalModel) else "number")
        if self.verdict not in ("choice", "number"):
            raise ValueError(f'verdict must be "choice" or "number", got {verdict!r}')
        self._reasoning_tokens = whole_number(max_new_tokens, "max_new_tokens", least=1)

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        form = "Reply Yes or No." if self.verdict == "choice" else _REASON_FIRST
        prompts = []
        for case in cases:
            what = "the response" if whole else f"step {len(case.steps)}"
            text = f"{quoted(case)}\nIs {what} correct? {form}"
            prompts.append(Prompt([user(text)], images=case.images))
        if self.verdict == "choice":
            return _first_choice(self.model, prompts, "Yes", "No")
        return _verbalized(self.model, prompts, self._reasoning_tokens)
