"""The text of a reply's trace: the thinking that its tokens cover, its content, and its calls."""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from stepdiv.core.answers.markers import Markers, Thinking, find_thinking, opened_by
from stepdiv.hosts.alignment import UNKNOWN, Aligned, align, skeleton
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


def _in_text(place: int, spelling: Spelling) -> int:
    """A place in the tokens as they are spelled out, as a place in their text."""
    ends = [0, *accumulate(map(len, spelling.spelled))]
    count = bisect_left(ends, place)
    return max(0, len("".join(spelling.texts[:count])) - (ends[count] - place))


def _holds_thinking(content: str, whole: str, end: int) -> bool:
    """Whether the content begins with the tokens' text, whose thinking ends at `end`."""
    said, head = content.strip(), whole[:end].strip()[:_ENOUGH]
    if head and said.startswith(head) and len(said) > end / 2 + len(whole[end:].strip()):
        return True
    stops_inside = whole.lstrip().startswith(said) and said not in whole[end:]
    return stops_inside or bool(find_thinking(content).markers)


def _thinking_before(content: str, choice: Choice, spelling: Spelling, marked: Thinking) -> str:
    """The thinking that the tokens cover and the content leaves out, with its markers."""
    whole, thought, said = "".join(spelling.texts), choice.reasoning.strip(), content.strip()
    openings = [end for _, end, role in marked.markers if role == "opening"]
    start = _in_text(openings[0], spelling) if openings else 0
    start = len(whole) - len(whole[start:].lstrip())
    # The server's own text of the thinking is right too, unless it is only a summary.
    rest, wanted = skeleton(whole[start:]), skeleton(thought)
    is_longer = len(rest) >= len(wanted) + len(skeleton(said)) / 2
    spells_it = bool(wanted) and rest.startswith(wanted) and (is_longer or bool(marked.spans))
    is_exact = bool(thought) and whole.startswith(thought, start) and (spells_it or not wanted)
    if whole.strip() == said or not (marked.spans or spells_it or is_exact):
        return ""
    is_closed = marked.spans and not marked.unfinished
    end = _in_text(marked.answer_start, spelling) if is_closed else len(whole)
    if said and not thought and _holds_thinking(content, whole, end):
        return ""
    if spells_it and not is_exact:
        inside = whole[: _in_text(marked.markers[-1][0], spelling)].rstrip() if is_closed else whole
        return whole[:start] + thought + whole[len(inside) : end]
    if not is_closed and (said or choice.calls):  # so the reply's own division counts
        following = said or next(iter(choice.calls.values())).name
        end = start + len(thought) if is_exact else max(0, whole.rfind(following))
    return whole[: end if content[:1].isspace() else len(whole) - len(whole[end:].lstrip())]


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
    rows, unscored = align(spelling, text := before + content, len(before)), []
    if calls:
        placed = [source for x, source in zip(*rows, strict=True) if x and source != UNKNOWN]
        rest = "".join(spelling.texts[placed[-1] + 1 if placed else 0 :])
        if len(unscored := _unscored(calls, rest)) < len(calls):
            rows = align(spelling, text := text + rest, len(before))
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
