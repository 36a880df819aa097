"""The text of a reply's trace: the thinking that its tokens cover, its content, and its calls."""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from stepdiv.core.answers.markers import Markers, Thinking, find_thinking, opened_by
from stepdiv.hosts.alignment import UNKNOWN, Aligned, align
from stepdiv.hosts.reply_choice import Choice, ToolCall, as_bytes
from stepdiv.hosts.spelling import Spelling, spelling_of

_ENOUGH = 20  # the characters by which a text is recognised


class ReplyText(NamedTuple):
    spelling: Spelling
    """Of the trace's tokens."""
    sources: list[int]
    """Which of the reply's tokens each is, or `UNKNOWN`."""
    thinking: Thinking
    prompt: str
    unscored_calls: list[str]
    unscored_thinking: str


def _without_echo(choice: Choice, spelling: Spelling, prompt: str) -> tuple[int, str, str]:
    """How many tokens echo the prompt, that prompt, and the content after it."""
    if prompt and (at := "".join(spelling.texts).find(prompt)) >= 0:
        size = sum(end <= at + len(prompt) for end in accumulate(map(len, spelling.texts)))
    elif choice.echoed is not None and choice.echoed <= len(spelling.texts):
        size = max(0, choice.echoed)
    else:
        raise ValueError(
            "the reply echoes its prompt, and does not say where that ends; pass prompt="
        )
    rows = align(spelling, choice.content)
    start = max((i + 1 for i, source in enumerate(rows.sources) if 0 <= source < size), default=0)
    return size, prompt or "".join(spelling.texts[:size]), "".join(rows.texts[start:])


def _thinking_before(content: str, choice: Choice, spelling: Spelling, marked: Thinking) -> str:
    """The text of the tokens that come before the content, if they are thinking."""
    whole, thought, said = "".join(spelling.texts), choice.reasoning.strip(), content.strip()
    opens_so = (
        thought[:_ENOUGH] in whole[: 5 * _ENOUGH] and len(whole) > len(said) + len(thought) / 2
    )
    if whole.strip() == said or not (marked.spans or (thought and opens_so)):
        return ""
    end = len(whole)
    if marked.spans and not marked.unfinished:
        last = bisect_left(ends := [*accumulate(map(len, spelling.spelled))], marked.answer_start)
        end = len("".join(spelling.texts[: last + 1])) - (ends[last] - marked.answer_start)
    if not thought and said:
        head = whole[:end].strip()[:_ENOUGH]
        holds_it = head and said.startswith(head) and len(said) > end / 2 + len(whole[end:].strip())
        overruns = whole.lstrip().startswith(said) and said not in whole[end:]
        if holds_it or overruns or find_thinking(content).markers:
            return ""
    start, size = whole.find(thought), len(thought)
    if start < 0 and (start := whole.find(thought[:_ENOUGH], 0, end)) >= 0:
        tail = whole.find(thought[-_ENOUGH:], start + max(0, len(thought) // 2 - _ENOUGH), end)
        start, size = (start, tail + len(thought[-_ENOUGH:]) - start) if tail >= 0 else (-1, 0)
    after = start + size if start >= 0 else 0
    if (marked.unfinished or not marked.spans) and (said or choice.calls):
        # No marker closes the thinking, so the reply's own division counts.
        following = said[:_ENOUGH] or next(iter(choice.calls.values())).name
        end = after or whole.rfind(said or following)
        end = max(end, whole.find(following, end) if said else 0)
    if not content[:1].isspace():
        end = len(whole) - len(whole[end:].lstrip())
    return whole[:start] + thought + whole[after:end] if 0 < after <= end else whole[:end]


def _each_decoded(choice: Choice) -> str:
    """A server that decodes token by token breaks characters that the bytes keep whole."""
    return "".join(as_bytes(token).decode(errors="replace") for token in choice.tokens)


def _as_json(call: ToolCall) -> str:
    try:
        json.loads(arguments := call.arguments or "{}", parse_int=str)
    except (ValueError, RecursionError):
        arguments = json.dumps(call.arguments, ensure_ascii=False)
    return f'{{"name": {json.dumps(call.name)}, "arguments": {arguments}}}'


def _unscored(calls: Sequence[ToolCall], tokens_text: str) -> list[ToolCall]:
    """Each model writes a call in its own way, so one counts as there if most of its words are."""
    left, unscored = Counter(re.findall(r"\w+", tokens_text)), []
    for call in calls:
        words = Counter(re.findall(r"\w+", call.arguments) or re.findall(r"\w+", call.name))
        if 2 * (words & left).total() <= words.total():
            unscored.append(call)
        left -= words
    return unscored


def _check_alike(rows: Aligned, spelling: Spelling, text: str) -> None:
    placed = sum(len(x) for x, source in zip(*rows, strict=True) if source != UNKNOWN)
    whole = "".join(spelling.texts)
    if 2 * placed < min(len(text.strip()), len(whole.strip().replace("\ufffd", ""))):
        raise ValueError(f"its tokens spell {whole[:40]!r}, and its text is {text[:40]!r}")


def _divided(spelling: Spelling, size: int) -> Thinking:
    """The thinking is the first `size` characters of the text, less whitespace at their end."""
    size, last, end = len("".join(spelling.texts)[:size].rstrip()), 0, 0
    while size > 0:
        end += len(spelling.spelled[last]) - max(0, len(spelling.texts[last]) - size)
        size, last = size - len(spelling.texts[last]), last + 1
    return Thinking([(0, end)], end, False, [(end, end, "closing")])


def reply_text(choice: Choice, prompt: str, forms: Sequence[Markers]) -> ReplyText:
    """Where the tokens and the reply's own text differ, the text is right."""
    content, thought, calls = choice.content, choice.reasoning, [*choice.calls.values()]
    spelling, skipped = spelling_of(choice.tokens, thought + content, choice.special), 0
    if choice.may_echo and content and choice.logprobs[0] is None and not choice.tops[0]:
        skipped, prompt, content = _without_echo(choice, spelling, prompt)
        spelling = Spelling(*(column[skipped:] for column in spelling))
    opened = bool(opened_by(prompt, forms))
    if "\ufffd" in content and content == _each_decoded(choice):
        content = "".join(spelling.texts)
    for tag in {x for x, text in zip(spelling.spelled, spelling.texts, strict=True) if not text}:
        content = content.replace(tag, "")
    # A stream's chunks may have an empty text for their shape alone.
    if content or thought or calls or (choice.parts and not choice.streamed):
        marked = find_thinking("".join(spelling.spelled), forms, opened)
        before = _thinking_before(content, choice, spelling, marked)
    else:
        before, content = "", "".join(spelling.texts)
    rows, unscored = align(spelling, text := before + content), []
    if calls:
        placed = [source for x, source in zip(*rows, strict=True) if x and source != UNKNOWN]
        rest = "".join(spelling.texts[placed[-1] + 1 if placed else 0 :])
        if len(unscored := _unscored(calls, rest)) < len(calls):
            rows = align(spelling, text := text + rest)
    _check_alike(rows, spelling, text)
    for call in unscored:
        rows.add_unknown(f"\n{_as_json(call)}" if any(rows.texts) else _as_json(call))

    def column(given: list[str]) -> list[str]:
        return [
            given[source] if source != UNKNOWN and text == spelling.texts[source] else text
            for text, source in zip(*rows, strict=True)
        ]

    if rows.texts != spelling.texts:
        spelling = Spelling(column(spelling.pieces), rows.texts, column(spelling.spelled))
    thinking = find_thinking("".join(spelling.spelled), forms, opened or bool(before and thought))
    if thinking.unfinished and before.strip() and (content.strip() or calls):
        thinking = _divided(spelling, len(before))
    sources = [source if source == UNKNOWN else source + skipped for source in rows.sources]
    names = [call.name for call in unscored]
    return ReplyText(spelling, sources, thinking, prompt, names, "" if before else thought)
