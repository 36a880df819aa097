"""One sequence's text and numbers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from stepdiv._extras import optional
from stepdiv.core.answers.extraction import final_answer
from stepdiv.core.answers.markers import after_thinking
from stepdiv.core.trace import display, notebook
from stepdiv.core.trace.spans import Span, earlier_fields, last_fields, span_of

if TYPE_CHECKING:
    import pandas

    from stepdiv.core.answers.grading import Grade

Columns = dict[str, Any]
"""Columns of equal length by name: numpy arrays of one or more dimensions, or lists of strings."""

Floats = NDArray[np.float64]

_NAN = np.full(1, np.nan, np.float32)
_DIGIT = re.compile(r"\d")

TABLES = ("tokens", "steps", "csd", "sfc")
_CUT_OFF = ("length", "criterion", "confidence", "interrupted")


def _no_ids() -> NDArray[np.int64]:
    return np.zeros(0, np.int64)


@dataclass(kw_only=True, repr=False, eq=False)
class Trace:
    """
    What a model wrote, and how sure it was. `print(trace)` shows its steps, as does a notebook.

    Attributes:
        text: The generated text, without special tokens.
        token_ids: [T], the end-of-sequence token included. −1 where a server's reply has no ids.
        prompt: The text of `prompt_ids`.
        prompt_ids: The prompt without padding; empty where the host does not show it.
        finish_reason: "stop" after an end token or a stop string, "length" at the token limit,
            "confidence" after a `ConfidenceCut`, "criterion" after any other, "interrupted" if the
            reply broke off, and None if unknown.
        tokens: Columns of length T: the fields of `TokenStats`, "text", "offset" (where it
            starts in `text`), "step" and "included".
        steps: Columns of length S: the means of the included tokens' statistics, "text",
            "start" (the first token), "length" (in tokens), "turn" and "thinking".
        csd: Columns of length S − 1, one for each field of `Divergences`: step i against i + 1.
        sfc: The same for step i against the last step. Empty if SFC was turned off.
        sfc_missing: Whether `sfc` is NaN because the tracker's memory limit was reached.
        group: The problem that this answers.
        sample: Which of that problem's samples this is.
        answer: The answer extracted from `answer_text`. If it was cut off, only one that it states.
        answer_start: Where that begins in `text`. None in traces from before it was recorded.
        label: Whether the answer is right, if that is known.
        settings: What the numbers depend on: the model, its adapter, the step rule, the kind of
            logits, the sampling and the prompt around the question.
        meta: Your own data. It is saved with the trace, so it must be JSON-like.
    """

    text: str = ""
    token_ids: NDArray[np.int64] = field(default_factory=_no_ids)
    prompt: str = ""
    prompt_ids: NDArray[np.int64] = field(default_factory=_no_ids)
    finish_reason: str | None = None
    tokens: Columns = field(default_factory=dict)
    steps: Columns = field(default_factory=dict)
    csd: Columns = field(default_factory=dict)
    sfc: Columns = field(default_factory=dict)
    sfc_missing: bool = False
    group: str | int | None = None
    sample: int = 0
    answer: str | None = None
    answer_start: int | None = None
    label: bool | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def n_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def n_steps(self) -> int:
        return len(self.steps.get("text", ()))

    @property
    def answer_text(self) -> str:
        """The last turn's text after its thinking. It is empty if the thinking was cut off."""
        if self.answer_start is not None:
            return self.text[self.answer_start :]
        return "" if np.any(self.steps.get("thinking", [])[-1:]) else after_thinking(self.text)

    @property
    def broken(self) -> bool:
        """Whether some token's logits held a NaN or +inf, or were all masked."""
        marked = "broken" in self.tokens and self.tokens["broken"].any()  # in a server's reply
        return bool(marked or np.isnan(self.tokens.get("entropy", ())).any())

    @property
    def cut_off(self) -> bool:
        """Whether something other than the model or a stop string ended it."""
        return self.finish_reason in _CUT_OFF

    @property
    def unscored_tool_calls(self) -> list[str]:
        """The names of the tool calls for which a server gave no log-probabilities."""
        return list((self.meta or {}).get("unscored_tool_calls") or ())

    def end(
        self, finish_reason: str | None, *, grade: "Callable[..., Grade] | None" = None
    ) -> None:
        """
        Say how the response ended, and find its `answer` accordingly.

        `grade(answer_text, cut_off=...)` finds the answer instead, and gives the label. A reply
        that was interrupted gets no label, since its model is not at fault. Without `grade`, a
        label is also dropped if being cut off, or no longer so, changes what the answer is.
        """
        was_cut_off, answer = self.cut_off, self.answer
        self.finish_reason = finish_reason
        if grade is None:
            self.answer = final_answer(self.answer_text, cut_off=self.cut_off)
            if self.cut_off != was_cut_off and (self.answer is None or self.answer != answer):
                self.label = None
        else:
            result = grade(self.answer_text, cut_off=self.cut_off)
            self.answer, self.label = result.answer, result.correct
        if finish_reason == "interrupted":
            self.label = None

    def summary(self) -> dict[str, str | int | float | bool]:
        """Its facts and its mean statistics, for a logger. What is not known is left out."""
        return display.flat_summary(self)

    def span(self, start: int, end: int) -> Span:
        """How sure the model was of `text[start:end]`."""
        return span_of(self, start, end)

    def fields(self) -> dict[str, Span]:
        """
        The span of each value in a JSON answer or tool call, by a path such as "items[0].name".

        Several documents are numbered like an array's items. With none that is whole, it is empty.
        The paths of a turn before the last begin like "turns[0].".
        """
        return earlier_fields(self) | last_fields(self)

    def to_dict(self, by: Literal["step", "token"] = "step") -> Columns:
        """
        A table, as columns of equal length, with a row for each step or each token.

        A step's "csd/…" compares it with the next step and its "sfc/…" with the last, so the last
        step has NaN there. Columns of more than one dimension are left out.
        """
        if by == "token":
            columns = {"token_id": self.token_ids, **self.tokens}
        elif by == "step":
            columns = {"step": np.arange(size := self.n_steps), **self.steps}
            for table in ("csd", "sfc"):
                for name, values in getattr(self, table).items():
                    if np.ndim(values) == 1:
                        columns[f"{table}/{name}"] = np.concatenate((values, _NAN))[:size]
        else:
            raise ValueError(f'by must be "step" or "token", got {by!r}')
        return {name: values for name, values in columns.items() if getattr(values, "ndim", 1) == 1}

    def to_pandas(self, by: Literal["step", "token"] = "step") -> "pandas.DataFrame":
        """`to_dict` as a DataFrame. This needs pandas, which the `data` extra installs."""
        return optional("pandas", "data").DataFrame(self.to_dict(by))

    def __repr__(self) -> str:
        return display.one_line(self)

    def __str__(self) -> str:
        return display.step_table(self)

    def _repr_html_(self) -> str:
        return notebook.as_html(self)


def usable(trace: Trace) -> bool:
    """Whether it has a token that its model chose, and none that is broken."""
    return bool(np.any(trace.tokens.get("included", ()))) and not trace.broken


def has_logits(trace: Trace) -> bool:
    """False for one that was made from a server's log-probabilities."""
    return trace.settings.get("source") != "logprobs"


def holds_digit(trace: Trace) -> NDArray[np.bool_]:
    """Which of a trace's tokens do."""
    return np.array([*map(bool, map(_DIGIT.search, trace.tokens["text"]))], bool)
