"""What an estimator is given: a context and steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepdiv import Trace

Message = Mapping[str, Any]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _are_texts(values: Any) -> bool:
    listed = isinstance(values, list | tuple)
    return listed and all(isinstance(value, str) for value in values)


@dataclass(frozen=True)
class Case:
    """
    A response to be judged.

    Attributes:
        context: The question, or the chat messages before the response.
        steps: The response. An estimator sees each step with all that came before it.
        questions: For a conversation, what the user asked before each step.
        images: PIL images that belong to the context.
    """

    context: str | Sequence[Message]
    steps: Sequence[str]
    questions: Sequence[str] = ()
    images: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for name in ("steps", "questions"):
            if not _are_texts(value := getattr(self, name)):
                raise TypeError(f"{name} must be a list of strings, got {value!r:.80}")
        if self.questions and len(self.questions) != len(self.steps):
            raise ValueError(
                f"there are {len(self.questions)} questions for {len(self.steps)} steps"
            )
        if not isinstance(self.context, str) and not (
            self.context
            and all(isinstance(m, Mapping) and "role" in m for m in self.context)
            and _are_texts([message.get("content") for message in self.context])
        ):
            raise TypeError("context must be text, or messages that each have a role and text")
        if not isinstance(self.images, list | tuple) or not all(
            hasattr(image, "convert") for image in self.images
        ):
            raise TypeError("images must be a list of PIL images; open a file with Image.open")

    @classmethod
    def from_trace(cls, trace: Trace) -> "Case":
        """The context is `meta["question"]`, as the commands store it, or else the prompt."""
        return cls(trace.meta.get("question") or trace.prompt, list(trace.steps.get("text", ())))

    def through(self, step: int) -> "Case":
        """The case as it stood when this step, counted from 0, had been written."""
        return replace(self, steps=self.steps[: step + 1], questions=self.questions[: step + 1])


def joined(steps: Sequence[str]) -> str:
    """Steps as one text, with a line break after each that no whitespace ends."""
    return "".join(step if step[-1:].isspace() else step + "\n" for step in steps)


def chat(case: Case) -> list[Message]:
    """The context and the response, which is the last message."""
    messages = [user(case.context)] if isinstance(case.context, str) else list(case.context)
    if not case.questions:
        return [*messages, assistant(joined(case.steps).strip())]
    for question, step in zip(case.questions, case.steps, strict=True):
        if messages[-1]["role"] == "user":  # many templates refuse two of these in a row
            question = f"{messages.pop()['content']}\n\n{question}"
        messages += [user(question), assistant(step.strip())]
    return messages


def quoted(case: Case) -> str:
    """The case as it is shown to someone else."""
    context = case.context
    if not isinstance(context, str):
        context = "\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in context)
    asked = [f"{question}\nAnswer: " for question in case.questions] or [""] * len(case.steps)
    steps = (f"Step {i + 1}: {asked[i]}{step.strip()}\n" for i, step in enumerate(case.steps))
    return f"Task:\n{context}\n\nResponse:\n{''.join(steps)}"
