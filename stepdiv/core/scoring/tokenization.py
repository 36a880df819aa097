"""Turns a response, in any of the forms that `score` takes, into the tokens of its model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.scoring.chat import (
    MARK,
    Messages,
    encode_chat,
    encode_prompt,
    form_of,
    render_chat,
)
from stepdiv.core.scoring.encoding import encode
from stepdiv.core.scoring.turns import passages

Response = str | Sequence[str] | Sequence[int] | Messages


@dataclass
class Tokenized:
    prompt: list[int]
    response: list[int]
    chosen: NDArray[np.bool_]
    """For each token of the response, whether the model chose it."""
    turns: Sequence[int] = ()
    """The tokens at which the assistant's turns start, after the first."""
    steps: Sequence[int] | None = None
    """The same for steps, or None to leave them to the tracker's rule."""
    rule: str = "given"
    """What chose those steps, for the trace's settings."""

    contexts: dict[int, list[int]] = field(default_factory=dict)
    """Where a template rewrote earlier turns: from which token on the model saw which others."""

    def rows(self) -> list[tuple[list[int], list[int]]]:
        """The prompts and responses to force, whose responses join to `response`."""
        contexts = {0: self.prompt} | self.contexts
        bounds = pairwise([*contexts, len(self.response)])
        return [(contexts[start], self.response[start:stop]) for start, stop in bounds]

    def through(self, length: int) -> tuple[list[int], list[int]]:
        """The prompt and response that the model had seen after this many tokens."""
        start = max((at for at in self.contexts if at < length), default=0)
        return self.contexts.get(start, self.prompt), self.response[start:length]


class _Tokens(NamedTuple):
    ids: list[int]
    chosen: NDArray[np.bool_]
    starts: list[int]
    """Of each span."""


def _encode(
    tokenizer: Any,
    text: str,
    spans: Sequence[tuple[int, int]],
    exclude: re.Pattern[str] | None,
    continues: bool,
) -> _Tokens:
    """A token is chosen if it is in `spans` and not excluded."""
    encoded = encode(tokenizer, text, continues)
    starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
    # A token belongs where its last character is, since it may begin with the space before.
    in_tokens = np.searchsorted(np.maximum(ends - 1, 0), spans)
    chosen = np.zeros(len(starts), bool)
    for first, stop in in_tokens:
        chosen[first:stop] = True
    for match in exclude.finditer(text) if exclude else ():
        chosen[(starts < match.end()) & (ends > match.start())] = False
    return _Tokens(encoded.ids, chosen, in_tokens[:, 0].tolist())


def _conversation(
    tokenizer: Any,
    prompt: Any,
    response: Messages,
    template: Mapping[str, Any],
    exclude: re.Pattern[str] | None,
    continues: bool,
) -> Tokenized:
    ids, chosen, turns, contexts = list[int](), [], list[int](), {}
    for context, text, spans in passages(tokenizer, prompt, response, template):
        own = _encode(tokenizer, text, spans, exclude, continues)
        contexts[len(ids)] = encode_chat(tokenizer, context)
        turns += [len(ids) + start for start in own.starts]
        ids += own.ids
        chosen.append(own.chosen)
    return Tokenized(contexts.pop(0), ids, np.concatenate(chosen), turns[1:], contexts=contexts)


def _space_before_reply(tokenizer: Any, prompt: Messages, template: Mapping[str, Any]) -> bool:
    """Llama 2's template has one, and decoding drops it from the model's first token."""
    try:
        reply = {"role": "assistant", "content": MARK}
        answered = render_chat(tokenizer, [*prompt, reply], template, reply=False)
    except ValueError:
        return False
    return answered.startswith(f"{render_chat(tokenizer, prompt, template)} {MARK}")


def _unpadded(ids: list[int], pad_id: int | None, end_ids: Sequence[int | None]) -> list[int]:
    """`generate` fills a finished row with padding, which may be the end token again."""
    length = len(ids)
    while length and ids[length - 1] in (pad_id, *end_ids):
        length -= 1
    ends = (at for at in range(length, len(ids)) if ids[at] in end_ids)
    return ids[: next(ends, len(ids)) + 1]


def tokenize(
    tokenizer: Any,
    prompt: Any,
    response: Any,
    template: Mapping[str, Any],
    exclude: re.Pattern[str] | None = None,
    end_ids: Sequence[int | None] = (),
    *,
    continues: bool = True,
) -> Tokenized:
    """`continues` is False for an encoder-decoder, whose response is a sequence of its own."""
    if isinstance(response, Tokenized) and not exclude:
        return response
    response = getattr(response, "response", response)
    response = response.tolist() if hasattr(response, "tolist") else response
    form = form_of(response)
    if form == "messages":
        return _conversation(tokenizer, prompt, response, template, exclude, continues)
    context = encode_prompt(tokenizer, prompt, template)
    if form != "ids" and form_of(prompt) == "messages" and response[:1] != " ":
        continues = continues and not _space_before_reply(tokenizer, prompt, template)
    if form == "text":
        ids, chosen, _ = _encode(tokenizer, response, [(0, len(response))], exclude, continues)
        return Tokenized(context, ids, chosen)
    if form == "steps":
        parted = [
            step if step[-1:].isspace() or following[:1].isspace() else step + "\n"
            for step, following in pairwise([*response, " "])
        ]
        spans = list(pairwise(accumulate(map(len, parted), initial=0)))
        ids, chosen, (_, *starts) = _encode(tokenizer, "".join(parted), spans, exclude, continues)
        for i, (step, size) in enumerate(
            zip(response, np.diff([0, *starts, len(ids)]), strict=True)
        ):
            if not step or not size:
                raise ValueError(f"step {i} of the response has no token of its own: {step!r}")
        return Tokenized(context, ids, chosen, steps=starts)
    if form != "ids":
        raise TypeError(
            f"a response must be a string, a list of steps, token ids or messages, got {form}"
        )
    if exclude:
        raise ValueError("a pattern can be excluded only from text; for token ids pass markers")
    ids = _unpadded(list(response), tokenizer.pad_token_id, end_ids)
    return Tokenized(context, ids, np.ones(len(ids), bool))
