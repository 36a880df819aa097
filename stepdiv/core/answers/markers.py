"""The markers that reasoning models put around their thinking, and finding them in text."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple


class Markers(NamedTuple):
    """As a model writes them, with special tokens spelled out."""

    opening: str
    closing: str
    header: str = ""
    """What begins an answer that has no thinking before it."""


THINK = Markers("<think>", "</think>")
_FINAL = "<|channel|>final<|message|>"
KNOWN = (
    THINK,
    Markers("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL),
    Markers("<|channel>thought", "<channel|>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<thinking>", "</thinking>"),
    Markers("<thought>", "</thought>"),
    Markers("◁think▷", "◁/think▷"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers(
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        "<|content_text|>",
    ),
    Markers(
        " to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        " to=user<|message|>",
    ),
)

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁/?\w+▷")
"""What looks like a special token."""


class Thinking(NamedTuple):
    spans: list[tuple[int, int]]
    """Each from the start of an opening marker to the end of its closing one, or of the text."""
    answer_start: int
    unfinished: bool
    markers: list[tuple[int, int, str]]
    """Where each starts and ends, and which field of `Markers` it is."""


@functools.lru_cache(32)
def _finder(forms: tuple[Markers, ...]) -> tuple[dict[str, str], re.Pattern[str]]:
    roles = {marker: role for form in forms for role, marker in form._asdict().items() if marker}
    return roles, re.compile("|".join(map(re.escape, sorted(roles, key=len, reverse=True))))


def opened_by(prompt: str, forms: Sequence[Markers] = KNOWN) -> Markers | None:
    """The markers of the thinking that a prompt has begun. It may also only speak of them."""
    if find_thinking(prompt, forms).unfinished:
        for form in sorted(forms, key=lambda form: -prompt.rfind(form.opening))[:1]:
            before, _, after = prompt.rpartition(form.opening)
            if not after.strip() or re.search(r"(?:^|[\n>\]]|assistant:? ?)\Z", before, re.I):
                return form
    return None


def find_thinking(text: str, forms: Sequence[Markers] = KNOWN, opened: bool = False) -> Thinking:
    """`opened` says that the prompt began the thinking. So does a first marker that closes it."""
    roles, pattern = _finder(tuple(forms))
    markers = [(*match.span(), roles[match[0]]) for match in pattern.finditer(text)]
    spans: list[tuple[int, int]] = []
    start, answer_start = 0 if opened else None, 0
    for first, end, role in markers:
        if role == "opening":
            start = first if start is None else start
            continue
        if start is not None or (role == "closing" and not answer_start):
            spans.append((start or 0, end))
        start, answer_start = None, end
    if start is None:
        return Thinking(spans, answer_start, False, markers)
    return Thinking([*spans, (start, len(text))], len(text), True, markers)


def after_thinking(text: str) -> str:
    """Nothing, if the text ends while it is thinking."""
    # This is what decoding leaves of gpt-oss's channels.
    if re.match(r"analysis[A-Z0-9]|analysis.*assistantfinal", text, re.DOTALL):
        return text.partition("assistantfinal")[2]
    return text[find_thinking(text).answer_start :]
