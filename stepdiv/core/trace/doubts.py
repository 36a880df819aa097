"""The part of a response that its model was least sure of."""

import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from stepdiv.core.answers import NUMBER, answer_span
from stepdiv.core.trace.spans import Span

if TYPE_CHECKING:
    from stepdiv.core.trace.trace import Trace


def doubtful_span(trace: "Trace") -> tuple[Span | None, str | None]:
    """The least likely value of JSON; else of the answer and its numbers; else of its words."""

    def least_likely(spans: Iterable[Span]) -> Span | None:
        chosen = (span for span in spans if span.n_tokens)
        return min(
            chosen, key=lambda x: -math.inf if math.isnan(x.logprob) else x.logprob, default=None
        )

    if not trace.tokens:
        return None, None
    if span := least_likely((fields := trace.fields()).values()):
        return span, next(path for path, each in fields.items() if each is span)
    text = trace.answer_text if trace.answer_text.strip() else trace.text
    start, stated = len(trace.text) - len(text), answer_span(text)
    if stated == (0, len(text)):  # a few words that are all answer point nowhere
        stated = None
    values = [stated, *(match.span() for match in NUMBER.finditer(text))]
    for places in (values, (m.span() for m in re.finditer(r"\w+|\S", text))):
        if span := least_likely(trace.span(start + a, start + b) for a, b in filter(None, places)):
            return span, None
    return None, None
