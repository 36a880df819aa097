"""
Where the assistant's own words lie in a rendered conversation.

A conversation's beginning need not render to the beginning of the whole, so nothing is found by
length. A message is rendered again with a mark in it, which shows where the template puts it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stepdiv.core.answers.markers import TAG, Markers, find_thinking
from stepdiv.core.scoring.chat import MARK, Messages, content_of, form_of, render_chat
from stepdiv.core.scoring.tree_attention import shared_length
from stepdiv.core.tracking.thinking import markers_of

Render = Callable[..., str]


class Passage(NamedTuple):
    """Text that one forward pass scores."""

    context: str
    text: str
    spans: list[tuple[int, int]]
    """The assistant's turns in `text`."""


def _outside_tags(text: str, at: int, side: int) -> int:
    """`at`, or if it cuts a special token, that token's start (side 0) or end (side 1)."""
    return next((m.span()[side] for m in TAG.finditer(text) if m.start() < at < m.end()), at)


def _last_turn(render: Render, messages: Messages, forms: Sequence[Markers]) -> tuple[str, str]:
    """What comes before the last message, and its words with their thinking and tool calls."""
    text, content = render(messages, reply=False), content_of(messages[-1])
    plain = render([*messages[:-1], {"role": "assistant", "content": MARK}], reply=False)
    head, found, tail = plain.rpartition(MARK)
    if not found or not isinstance(content, str):
        raise ValueError("the chat template does not write the assistant's message as text")
    start = len(head)
    if not text.startswith(head + content.lstrip()[:1]) and not text.startswith(head + content[:1]):
        start = _outside_tags(text, shared_length([text, head, render(messages[:-1])]), 0)
    end = _outside_tags(text, len(text) - shared_length([text[start:][::-1], tail[::-1]]), 1)
    spans = find_thinking(content, forms).spans
    thought = TAG.sub("", "".join(content[a:b] for a, b in spans[:1])).strip()
    if thought not in TAG.sub("", text[start:end]):  # the template drops it even from the last turn
        before = render(messages[:-1])
        opened = (form.opening for form in forms if before.rstrip().endswith(form.opening))
        return before, content.lstrip().removeprefix(next(opened, "")).lstrip()
    # A space that the template puts after its prompt is the start of the model's first token.
    space = len(text[:start]) - len(text[:start].rstrip(" "))
    start -= space if len(render(messages[:-1])) == start - space else 0
    return text[:start], text[start:end]


def _with_mark(render: Render, messages: Messages, turn: int) -> tuple[str, str, str]:
    """The conversation, cut where this turn's content ends."""
    marked = {**messages[turn], "content": content_of(messages[turn]).rstrip() + MARK}
    return render([*messages[:turn], marked, *messages[turn + 1 :]], reply=False).rpartition(MARK)


def _place(render: Render, messages: Messages, turn: int, words: str, whole: str) -> int | None:
    """Where a turn's words start in the whole, unless the template has changed them there."""
    before, found, _ = _with_mark(render, messages, turn)
    at = shared_length([before, whole]) if found else 0
    places = [whole.find(words, max(0, at - len(words)))]
    places += [at - len(words.rstrip())] * whole.startswith(words, max(0, at - len(words.rstrip())))
    return None if places[-1] < 0 or (found and places[-1] > at + len(words)) else places[-1]


def passages(
    tokenizer: Any, prompt: Any, response: Messages, template: Mapping[str, Any]
) -> list[Passage]:
    """
    The conversation from the first turn of the assistant in `response` to its last.

    It is one passage, unless the template drops the thinking of earlier turns. Then each turn is a
    passage, with the context that the model had when it wrote it.
    """
    history = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if form_of(history) != "messages":
        raise TypeError("with messages as the response, the prompt must be text or messages")
    messages, forms = [*history, *response], markers_of(tokenizer)
    turns = [i for i, each in enumerate(response, len(history)) if each.get("role") == "assistant"]
    if not turns:
        raise ValueError("the response has no message whose role is 'assistant'")
    messages = messages[: turns[-1] + 1]
    render = functools.partial(render_chat, tokenizer, template=template)
    own = [_last_turn(render, messages[: turn + 1], forms) for turn in turns]
    whole, words = "".join(own[-1]), [said for _, said in own]
    places = [
        _place(render, messages, *pair, whole) for pair in zip(turns[:-1], words, strict=False)
    ]
    if len(starts := [at for at in places if at is not None]) == len(places):
        first, *_ = starts = [*starts, len(own[-1][0])]
        spans = [(at - first, at - first + len(x)) for at, x in zip(starts, words, strict=True)]
        return [Passage(whole[:first], whole[first:], spans)]
    found = [Passage(*own[0], [(0, len(words[0]))])]
    for earlier, turn, (before, said) in zip(turns, turns[1:], own[1:], strict=False):
        through = _with_mark(render, messages[: turn + 1], earlier)[0]
        at = _outside_tags(before, shared_length([through, before]), 0)
        between = before[at:]
        found.append(Passage(before[:at], between + said, [(len(between), len(between + said))]))
    return found
