"""Turns a response, in any of the forms that `score` takes, into the tokens of its model."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.scoring.chat import Messages, assistant_spans, encode_prompt, form_of
from stepdiv.core.tracking.vocabulary import vocabulary_of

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


def _backend_tokenizer(tokenizer: Any) -> Any:
    """
    A copy of the tokenizer's core, with the checkpoint's rule for splitting off digits, if any.

    transformers 5 drops that rule for SmolLM2 and others. "\\n\\n4" then becomes tokens that the
    model never writes, and a digit that it was sure of gets a log-probability near −10.
    """
    from transformers.utils import cached_file

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError("this tokenizer gives no character offsets, so pass token ids as responses")
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    try:
        path = cached_file(tokenizer.name_or_path, "tokenizer.json", local_files_only=True)
    except (OSError, ValueError):  # it was not loaded from a checkpoint
        return backend
    if path and "Digits(" in repr(own := backend.from_file(path).pre_tokenizer):
        backend.pre_tokenizer = own
    return backend


def _encode(
    tokenizer: Any, text: str, spans: Sequence[tuple[int, int]], exclude: re.Pattern[str] | None
) -> tuple[list[int], NDArray[np.bool_], list[int]]:
    """The tokens, whether each is in `spans` and not excluded, and where the later spans start."""
    kept = vocabulary_of(tokenizer).derived
    if _backend_tokenizer not in kept:
        kept[_backend_tokenizer] = _backend_tokenizer(tokenizer)
    encoded = kept[_backend_tokenizer].encode(text, add_special_tokens=False)
    starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
    # A token belongs where its last character is, since it may begin with the space before.
    in_tokens = np.searchsorted(np.maximum(ends - 1, 0), spans)
    chosen = np.zeros(len(starts), bool)
    for first, stop in in_tokens:
        chosen[first:stop] = True
    for match in exclude.finditer(text) if exclude else ():
        chosen[(starts < match.end()) & (ends > match.start())] = False
    return encoded.ids, chosen, in_tokens[1:, 0].tolist()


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
) -> Tokenized:
    response = response.tolist() if hasattr(response, "tolist") else response
    form = form_of(response)
    if form == "messages":
        text, spans = assistant_spans(tokenizer, prompt, response, template)
        first, last = spans[0][0], spans[-1][1]
        context = tokenizer.encode(text[:first], add_special_tokens=False)
        spans = [(start - first, end - first) for start, end in spans]
        return Tokenized(context, *_encode(tokenizer, text[first:last], spans, exclude))
    context = encode_prompt(tokenizer, prompt, template)
    if form == "text":
        return Tokenized(context, *_encode(tokenizer, response, [(0, len(response))], exclude))
    if form == "steps":
        parted = [
            step if step[-1:].isspace() or following[:1].isspace() else step + "\n"
            for step, following in pairwise([*response, " "])
        ]
        spans = list(pairwise(accumulate(map(len, parted), initial=0)))
        ids, chosen, starts = _encode(tokenizer, "".join(parted), spans, exclude)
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
