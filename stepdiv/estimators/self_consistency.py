"""Self-consistency: how often fresh samples agree with a response."""

from collections.abc import Callable, Sequence
from typing import Any

from stepdiv.core.answers import final_answer, final_words
from stepdiv.core.answers.equivalence import same_answer
from stepdiv.core.ops import whole_number
from stepdiv.estimators.estimator import Estimator, as_model
from stepdiv.estimators.models.case import Case, chat, joined
from stepdiv.estimators.models.language_model import CutOff, LanguageModel, Prompt
from stepdiv.hosts.client import Missing


def _answer_in(text: str) -> str | None:
    found = final_answer(text) or final_words(text) or ""
    return found if any(map(str.isalnum, found)) else None


def _same(a: Any, b: Any) -> bool:
    """The caller's own `extract_answer` may give anything."""
    return same_answer(a, b) if isinstance(a, str) and isinstance(b, str) else a == b


class SelfConsistency(Estimator):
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
        self.model = as_model(model)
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

    def _answer_of(self, prefill: str, reply: str) -> Any:
        """A sample that was cut off has only an answer that it states."""
        if isinstance(reply, CutOff) and final_answer(prefill + reply, cut_off=True) is None:
            return None
        return self._extract(prefill + reply)

    def _agreement(self, steps: list[tuple[Case, int]]) -> list[Any]:
        values: list[Any] = [Missing("the response has no answer to compare")] * len(steps)
        asked = {}
        for at, (case, step) in enumerate(steps):
            *before, reply = chat(case.through(step) if case.questions else case)
            prefill = "" if case.questions else joined(case.steps[:step])
            if (answer := self._extract(reply["content"])) is not None:
                asked[at] = Prompt(before, images=case.images, prefill=prefill), answer
        prompts = [p._replace(sample=i) for p, _ in asked.values() for i in range(self._samples)]
        replies = iter(self.model.write(prompts, *self._writing))
        for at, (prompt, answer) in asked.items():
            own = [next(replies) for _ in range(self._samples)]
            said = [x for x in own if isinstance(x, str) and x.strip()]
            agree = [_same(self._answer_of(prompt.prefill, x), answer) for x in said]
            why = own[0] if isinstance(own[0], Missing) else Missing("the samples are empty")
            values[at] = sum(agree) / len(agree) if agree else why
        return values
