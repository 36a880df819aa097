"""How sure a model was of one stretch of its text, such as a value of a JSON answer."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Trace

_DECODER = json.JSONDecoder(strict=False, parse_int=str)  # `int` refuses a very long number
_BETWEEN = re.compile(r"[\s,:]*")
_OPENING = re.compile(r"""\{(?=\s*")|\[(?=\s*["{\[])""")


@dataclass(frozen=True, kw_only=True)
class Span:
    """
    Of the tokens that overlap some characters, less those that the model did not choose.

    Attributes:
        text: Those characters, from `start` to `end` in the trace's text.
        n_tokens: How many tokens.
        logprob: The sum of their log-probabilities. NaN if one is unknown, or if there is none.
        min_logprob: That of the least likely.
        entropy: The mean of theirs. None in a trace that was made without logits.
    """

    text: str
    start: int
    end: int
    n_tokens: int
    logprob: float
    min_logprob: float
    entropy: float | None

    @property
    def probability(self) -> float:
        """That the model would write these tokens there, which is not that they are right."""
        return math.exp(self.logprob)


def offsets(trace: "Trace") -> NDArray[np.int64]:
    """Where each token starts in the text. Earlier releases did not store it."""
    if "offset" in trace.tokens:
        return trace.tokens["offset"]
    return np.cumsum([0, *map(len, trace.tokens.get("text", ()))])[:-1]


def overlapping(trace: "Trace", start: int, end: int) -> slice:
    """A character's first bytes have no text of their own, and lie at its start."""
    starts, texts = offsets(trace), trace.tokens["text"]
    if start >= end:
        return slice(0, 0)
    first = int(starts.searchsorted(start, "right")) - 1
    while first and not texts[first - 1] and not texts[first][:1].isascii():
        first -= 1
    return slice(first, int(starts.searchsorted(end)))


def span_of(trace: "Trace", start: int, end: int) -> Span:
    if not 0 <= start <= end <= len(trace.text):
        raise ValueError(
            f"a span must lie within the text's {len(trace.text)} characters, got {start} to {end}"
        )
    tokens = overlapping(trace, start, end)
    chosen = trace.tokens["included"][tokens]

    def of_tokens(name: str, summary: Any) -> float:
        values = trace.tokens[name][tokens][chosen].astype(np.float64)
        return float(summary(values)) if len(values) else math.nan

    return Span(
        text=trace.text[start:end],
        start=start,
        end=end,
        n_tokens=int(chosen.sum()),
        logprob=of_tokens("logprob", np.sum),
        min_logprob=of_tokens("logprob", np.min),
        entropy=of_tokens("entropy", np.mean) if "entropy" in trace.tokens else None,
    )


def _values(text: str, at: int, path: str, found: dict[str, tuple[int, int]]) -> int:
    """Add where each value lies in the JSON that begins at `at`, and return where that ends."""
    if text[at] not in "{[":
        end = _DECODER.raw_decode(text, at)[1]
        found[path] = (at + 1, end - 1) if text[at] == '"' and end - at > 2 else (at, end)
        return end
    is_object, at, count = text[at] == "{", _skip(text, at + 1), 0
    while text[at] not in "}]":
        name = f"{path}[{count}]"
        if is_object:
            key, end = _DECODER.raw_decode(text, at)
            plain = key and not re.search(r"[.\[\]]", key)
            name = (f"{path}.{key}" if path else key) if plain else f"{path}[{json.dumps(key)}]"
            at = _skip(text, end)
        at, count = _skip(text, _values(text, at, name, found)), count + 1
    return at + 1


def _skip(text: str, at: int) -> int:
    return next(_BETWEEN.finditer(text, at)).end()


def _document_end(text: str, start: int) -> tuple[int, bool]:
    """
    Where the JSON at `start` ends or breaks, and whether it is whole.

    It is read in a window that grows, since an error counts all the lines before it.
    """
    size = 256
    while True:
        try:
            return start + _DECODER.raw_decode(text[start : start + size])[1], True
        except json.JSONDecodeError as error:
            unterminated = error.msg.startswith("Unterminated")
            if start + size >= len(text) or not (unterminated or error.pos > size - 16):
                # What lies inside a broken one is only a part.
                return len(text) if unterminated else start + max(error.pos, 1), False
        size *= 4


def _documents(text: str, at: int) -> Iterator[int]:
    """Where each whole JSON object or array starts."""
    if re.fullmatch(r"\s*(?:```\w*\s*)?\[.*\](?:\s*```)?\s*", text[at:], re.DOTALL):
        opening = re.compile(r"\[").search(text, at)
    else:
        opening = _OPENING.search(text, at)
    while opening:
        try:
            at, is_whole = _document_end(text, opening.start())
        except RecursionError:
            return
        if is_whole:
            yield opening.start()
        opening = _OPENING.search(text, at)


def _fields_between(trace: "Trace", start: int, end: int, prefix: str = "") -> dict[str, Span]:
    text, places = trace.text[:end], dict[str, tuple[int, int]]()
    starts = list(_documents(text, start))
    for i, at in enumerate(starts):
        _values(text, at, f"{prefix}[{i}]" if len(starts) > 1 else prefix, places)
    return {path: span_of(trace, *place) for path, place in places.items()}


def last_fields(trace: "Trace") -> dict[str, Span]:
    """Those of its `answer_text`."""
    return _fields_between(trace, len(trace.text) - len(trace.answer_text), len(trace.text))


def earlier_fields(trace: "Trace") -> dict[str, Span]:
    """Those that the model wrote in its turns before the last, outside its thinking."""
    turns, fields = np.asarray(trace.steps.get("turn", ())), dict[str, Span]()
    if not turns.any():
        return fields
    bounds = np.cumsum([0, *map(len, trace.steps["text"])]).tolist()
    for turn in np.unique(turns)[:-1].tolist():
        steps = np.flatnonzero(turns == turn)
        thinking = steps[trace.steps["thinking"][steps]]
        # The answer may begin in the step that ends the thinking.
        start, end = bounds[thinking[-1] if len(thinking) else steps[0]], bounds[steps[-1] + 1]
        spans = _fields_between(trace, start, end, f"turns[{turn}]")
        fields |= {path: span for path, span in spans.items() if span.n_tokens}
    return fields
