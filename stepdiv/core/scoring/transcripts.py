"""Turns a prompt and a response, in any of the forms that `score` takes, into tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.scoring.spelling import speller_of

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]
Response = str | Sequence[str] | Sequence[int] | Messages


@dataclass
class Transcript:
    prompt: list[int]
    response: list[int]
    chosen: NDArray[np.bool_]
    """For each token of the response, whether the model chose it."""
    openings: Sequence[int] = ()
    """The tokens at which a given step, or a turn, opens; the first token is not among them."""
    steps_given: bool = False


def _form(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, Sequence):
        for form, kind in (("ids", int | np.integer), ("steps", str), ("messages", Mapping)):
            if all(isinstance(item, kind) for item in value):
                return form
    return type(value).__name__


class Transcriber:
    def __init__(
        self,
        tokenizer: Any,
        template: Mapping[str, Any],
        exclude: re.Pattern[str] | None = None,
        end_ids: Sequence[int | None] = (),
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._exclude, self._end_ids = exclude, end_ids

    def __call__(self, prompt: Any, response: Any) -> Transcript:
        prompt, response = (x.tolist() if hasattr(x, "tolist") else x for x in (prompt, response))
        form = _form(response)
        if form == "messages":
            return self._conversation(prompt, response)
        context = self.prompt_ids(prompt)
        if form == "text":
            return self._text(context, response, [(0, len(response))])
        if form == "steps":
            return self._steps(context, response)
        if form != "ids":
            raise TypeError(
                f"a response must be a string, a list of steps, token ids or messages, got {form}"
            )
        if self._exclude:
            raise ValueError("a pattern can be excluded only from text; for token ids pass markers")
        ids = self._unpadded(list(response))
        return Transcript(context, ids, np.ones(len(ids), bool))

    def _unpadded(self, ids: list[int]) -> list[int]:
        """`generate` fills a finished row with padding, which may be the end token again."""
        filler, length = (self._tokenizer.pad_token_id, *self._end_ids), len(ids)
        while length and ids[length - 1] in filler:
            length -= 1
        ends = (at for at in range(length, len(ids)) if ids[at] in self._end_ids)
        return ids[: next(ends, len(ids)) + 1]

    def prompt_ids(self, prompt: Any) -> list[int]:
        form = _form(prompt)
        if form == "messages":
            return self._tokenizer.encode(self.render(prompt, True), add_special_tokens=False)
        if form not in ("text", "ids"):
            raise TypeError(f"a prompt must be a string, chat messages or token ids, got {form}")
        ids = self._tokenizer.encode(prompt) if form == "text" else list(prompt)
        if not ids and self._tokenizer.bos_token_id is None:
            raise ValueError("the prompt is empty, so nothing predicts the first token")
        return ids or [self._tokenizer.bos_token_id]

    def render(self, messages: Messages, generation_prompt: bool) -> str:
        import jinja2

        if not self._tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template, so give text instead of messages")
        for message in messages:
            if "role" not in message or not {"content", "tool_calls"} & message.keys():
                raise ValueError(
                    f"a message needs a role and content, got the keys {list(message)}"
                )
        filled = [{**message, "content": message.get("content") or ""} for message in messages]
        options = {"tokenize": False, "add_generation_prompt": generation_prompt, **self._template}
        try:
            return self._tokenizer.apply_chat_template(filled, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses the messages: {error}") from None

    def _text(self, prompt: list[int], text: str, parts: list[tuple[int, int]]) -> Transcript:
        """The model chose the characters in `parts`, and each part opens a step."""
        encoded = speller_of(self._tokenizer).encode(text, add_special_tokens=False)
        ids = encoded.ids
        starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
        # A token belongs where its last character is, since it may begin with the space before.
        last = np.maximum(ends - 1, 0)
        chosen = np.zeros(len(ids), bool)
        firsts = []
        for start, end in parts:
            first, stop = np.searchsorted(last, [start, end])
            chosen[first:stop] = True
            firsts.append(int(first))
        for match in self._exclude.finditer(text) if self._exclude else ():
            chosen[(starts < match.end()) & (ends > match.start())] = False
        return Transcript(prompt, ids, chosen, firsts[1:])

    def _steps(self, prompt: list[int], steps: Sequence[str]) -> Transcript:
        text, parts = "", []
        for step, following in pairwise([*steps, " "]):
            apart = step[-1:].isspace() or following[:1].isspace()
            parts.append((len(text), len(text := text + step + ("" if apart else "\n"))))
        transcript = self._text(prompt, text, parts)
        sizes = np.diff([0, *transcript.openings, len(transcript.response)])
        for i, step in enumerate(steps):
            if not step or not sizes[i]:
                raise ValueError(f"step {i} of the response has no token of its own: {step!r}")
        transcript.steps_given = True
        return transcript

    def _conversation(self, prompt: Any, response: Messages) -> Transcript:
        history = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if _form(history) != "messages":
            raise TypeError("with messages as the response, the prompt must be text or messages")
        messages = [*history, *response]
        turns = [
            i for i in range(len(history), len(messages)) if messages[i].get("role") == "assistant"
        ]
        if not turns:
            raise ValueError("the response has no message whose role is 'assistant'")
        whole = self.render(messages, False)
        # What the template writes after an assistant's words.
        mark = "\0words\0"
        marked = [*messages[: turns[0]], {"role": "assistant", "content": mark}]
        closing = self.render(marked, False).partition(mark)[2]
        spans = []
        for turn in turns:
            before, through = (self.render(messages[: turn + n], n == 0) for n in (0, 1))
            end = len(through.removesuffix(closing))
            if not whole.startswith(through):  # some templates write the latest turn differently
                end = whole.find(closing, len(before)) if closing else -1
            if not whole.startswith(before) or end < len(before):
                raise ValueError(
                    "the chat template rewrites earlier turns, so the assistant's tokens cannot be "
                    "found; score each turn by itself, and use stepdiv.join"
                )
            spans.append((len(before), end))
        first, last = spans[0][0], spans[-1][1]
        context = self._tokenizer.encode(whole[:first], add_special_tokens=False)
        return self._text(context, whole[first:last], [(a - first, b - first) for a, b in spans])
